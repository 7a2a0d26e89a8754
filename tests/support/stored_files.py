"""What users can store with a release: exported programs, pickles and the C header, each with its results.

`vectors/release-0.1` holds those of commit d6ed1dc. Make a release's under the oldest supported PyTorch:

    python -m tests.support.stored_files tests/vectors/release-VERSION

A release's files are never made again. A new release gets a new folder.
"""

import contextlib
import functools
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

import foveal
from foveal import (
    Alibi,
    Blocks,
    Causal,
    Lengths,
    Mask,
    Neighborhood,
    Packed,
    Predicate,
    Prefix,
    RelativeBias,
    Window,
    attention,
    sparse,
)
from foveal import _cli as cli
from tests.support.replacing import replaced


def results(call, inputs):
    """The call's outputs, then the gradients of its floating-point inputs."""
    inputs = [x.detach().requires_grad_() if is_float(x) else x for x in inputs]
    outs = pytree.tree_leaves(call(*inputs))
    tracked = [out for out in outs if out.requires_grad]
    weights = [torch.arange(out.numel()).cos().view(out.shape).to(out.dtype) for out in tracked]
    return [each.detach() for each in (*outs, *torch.autograd.grad(tracked, list(filter(is_float, inputs)), weights))]


def seeded_results(call, inputs):
    torch.manual_seed(0)
    return results(call, inputs)


def is_float(x):
    return torch.is_tensor(x) and x.is_floating_point()


def checkered(b, h, i, j):
    return (i + j + h) % 3 == 0


class Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def operands(batch, *tokens, dtype=torch.float32):
    return [torch.randn(batch, *tokens, *sizes).to(dtype) for sizes in ((2, 4), (1, 4), (1, 3))]


def geometry():
    def call(q, k, v):
        window = Neighborhood((2, 3), stride=(1, 2), dilation=(2, 1), causal=(True, False))
        patterns = None, Causal("end") & Window(3, None) | Prefix(2), window
        outs, lses = zip(*[attention(q, k, v, pattern, return_lse=True) for pattern in patterns], strict=True)
        return outs, foveal.merge(outs, lses), attention(q, k, v, Causal(), scale=-0.3, backend="eager")

    return call, [operands(2, 4, 3), operands(3, 4, 5)], [(0, 2)] * 3


def half_precision():
    def call(q, k, v, sink):
        return attention(q, k, v, Causal()), attention(q, k, v, bias=Alibi(sink), sink=sink)

    return call, [[*operands(2, 12, dtype=torch.bfloat16), torch.rand(2)]], None


def held_tensors():
    x, numbers = torch.zeros(1, 12, 2, 1), torch.arange(12)
    prepared = foveal.prepare(Predicate(checkered) & Causal(), x, x)
    constants = prepared, Blocks(numbers.view(4, 3) % 2 == 0, 3, key_block_shape=4)

    def call(q, k, v, offsets, lengths, indices, visible):
        built = Packed(offsets) & Causal(), Lengths(lengths) | Window(1, 0), Blocks.from_indices(indices, 4)
        return [attention(q, k, v, pattern) for pattern in (*built, Mask(visible), *constants)]

    def inputs(cut):
        tensors = [0, cut, 12], [cut], [[1], [-1], [cut % 3]]
        return [*operands(1, 12), *map(torch.tensor, tensors), torch.rand(12, 12) < 0.5]

    return call, [inputs(5), inputs(9)], None


def passed_patterns():
    """Patterns and biases as arguments, whose pytree forms the program stores."""

    def call(q, k, v, first, second, bias):
        return attention(q, k, v, first, bias=bias), attention(q, k, v, second)

    def inputs(cut):
        x, numbers = torch.zeros(1, 12, 2, 1), torch.arange(12)
        first = Lengths(torch.tensor([cut])) & Neighborhood(3) & (Causal() | Prefix(2))
        blocks = Blocks(numbers.view(4, 3) % cut == 0, 3, key_block_shape=4)
        either = Window(4, 2) | Mask(torch.rand(12, 12) < 0.2) | blocks | foveal.prepare(Predicate(checkered), x, x)
        second = Packed(torch.tensor([0, cut, 12])) & either
        return [*operands(1, 12), first, second, (RelativeBias(torch.randn(2, 5)), Alibi(torch.rand(2), "end"))]

    return call, [inputs(5), inputs(9)], None


def scores():
    def call(q, k, v, extra_key, extra_value, extra_mask, bias, table, slopes, sink):
        biases = bias, RelativeBias(table), Alibi(slopes), Alibi(slopes / 2, "end")
        extras = {"extra_key": extra_key, "extra_value": extra_value, "extra_mask": extra_mask}
        return (
            attention(q, k, v, Neighborhood(3), bias=biases, softcap=2.0, sink=sink, return_lse=True, **extras),
            attention(q, k, v, Causal(), softcap=1.5),
            attention(q, k, v, Mask(bias > -0.5), bias=bias),
        )

    def inputs(batch, tokens):
        extras = *operands(batch, 5)[1:], torch.rand(batch, 5) < 0.7
        return [*operands(batch, tokens), *extras, torch.randn(tokens, tokens), torch.randn(2, 5), *torch.rand(2, 2)]

    return call, [inputs(2, 7), inputs(3, 10)], [*[(0, 1)] * 3, *[(0,)] * 3, (0, 1), (), (), ()]


def dropout():
    return lambda q, k, v: attention(q, k, v, Causal(), dropout_p=0.25), [operands(2, 12)], None


def halves():
    def call(q, k, v, table):
        window = Neighborhood((2, 3), dilation=(2, 1))
        weights = foveal.neighborhood_scores(q, k, window, bias=RelativeBias(table)).softmax(-1)
        return foveal.neighborhood_apply(weights, v, window), foveal.neighborhood_scores(q, k, Neighborhood(2))

    inputs = [[*operands(*sizes), torch.randn(2, 3, 5)] for sizes in ((2, 4, 3), (3, 4, 5))]
    return call, inputs, [*[(0, 2)] * 3, ()]


def morphology():
    def call(x, lengths, tau, *weights):
        return (
            foveal.morphological_attention(x, *weights),
            foveal.morphological_attention(x, *weights, Causal(), aggregate="dilation", tau=tau, projection="hardtanh"),
            foveal.morphological_attention(x, *weights, Lengths(lengths), aggregate="erosion", projection="identity"),
        )

    def inputs(batch, tokens):
        weights = torch.randn(6, 8) / 4, *torch.rand(2, 2, 4), torch.randn(6, 6) / 2
        return [torch.randn(batch, tokens, 6), torch.randint(1, tokens, (batch,)), torch.tensor([0.05, 1.0]), *weights]

    return call, [inputs(2, 7), inputs(3, 9)], [(0, 1), (0,), *[()] * 5]


def morphottention():
    """The drop-in's own operator, which a program stores by that name."""

    def call(*tensors):
        return torch.ops.morphottention.forward(*tensors, 2, 4, 0.5, True)

    return call, [[torch.randn(2, 7, 6), torch.randn(6, 8), *torch.rand(2, 2, 4), torch.randn(6, 6)]], None


def block_sparse():
    lower = sparse.Layout(torch.tensor([[[True, False], [True, True]]]))

    def call(dense, thin, indices, mask):
        upper = sparse.Layout(mask)
        x, index = (sparse.BlockSparse.from_dense(each, lower, 16) for each in (dense, indices))
        weights = (sparse.matmul(thin, thin.mT, at=lower) + x).softmax()
        moved = x.gather(-1, index), x.scatter_sum(-1, index, lower), x.scatter(-1, index, lower), x.repeat(1, 1, 2)
        return (
            weights.mT @ thin,
            (x - x.amax(-1, keepdim=True)).sum(-2),
            sparse.matmul(x, sparse.BlockSparse.from_dense(dense, upper, 16), dense=True) @ thin,
            [each.to_dense(0.5)[..., ::4, ::4] for each in moved],
            sparse.reached_layout(index, -1, (1, 32, 32)).mask,
            sparse.attention(thin, thin, thin, lower, bias=x, mask=x > 1),
        )

    mask = torch.tensor([[[True, True], [False, True]]])
    return call, [[torch.randn(1, 32, 32), torch.randn(1, 32, 3), torch.randint(16, (1, 32, 32)), mask]], None


def sparse_softmax():
    lower = sparse.Layout(torch.tensor([[True, False], [True, True]]))
    return lambda x: sparse.matmul(x, x.mT, at=lower).softmax() @ x, [[torch.randn(32, 3)]], None


JOINT = geometry, half_precision, held_tensors, scores, dropout, halves, morphology, sparse_softmax
"""The programs that are also stored with their backward pass."""
PROGRAMS = *JOINT, passed_patterns, block_sparse, morphottention
"""Each gives a function, some inputs for it, and the axes of each input that are dynamic."""


def natten(**options):
    def maker(rank):
        return lambda package: getattr(package, f"NeighborhoodAttention{rank}D")(8, 2, 3, **options)

    return {f"{rank}D": (maker(rank), (1, *[4] * rank, 8)) for rank in (1, 2, 3)}


def morphological(*pattern, **options):
    return lambda package: package.nn.MorphologicalAttention(8, 2, 3, *pattern, **options), (2, 6, 8)


MODULES = {
    "foveal": {
        "plain": (lambda package: package.nn.Attention(8, 2, dropout=0.25), (2, 6, 8)),
        "window": (lambda package: package.nn.Attention(8, 2, Neighborhood((3, 2)), relative_bias=True), (1, 4, 3, 8)),
        "grouped": (
            lambda package: package.nn.Attention(8, 2, Lengths(torch.tensor([4])) & Causal(), kv_heads=1, scale=0.4),
            (1, 6, 8),
        ),
        "softmax": morphological(),
        "dilation": morphological(Window(2, 1), aggregate="dilation", tau=0.5, projection="hardtanh"),
        "erosion": morphological(aggregate="erosion", scale=0.3),
    },
    "natten-0.14": {name: case for name, case in natten().items() if name != "3D"},
    "natten-0.17": natten(rel_pos_bias=True),
    "natten-0.21": natten(stride=2),
    "morphottention": {
        "causal": (lambda package: package.MorphoAttention(8, 2, 3, causal=True, dtype=torch.float32), (2, 6, 8))
    },
}
"""By package and version, what makes each module, and the shape of its input."""


def package_named(name):
    """A context that has the package, or the drop-in for it."""
    return contextlib.nullcontext(foveal) if name == "foveal" else replaced(*name.split("-"))


def options():
    """Keyword arguments of `attention` over 3×4 tokens, with every kind of pattern and bias."""
    x, numbers = torch.zeros(1, 3, 4, 2, 1), torch.arange(12)
    window = Neighborhood((2, 2), stride=(1, 2), dilation=(1, 2), causal=(True, False))
    patterns = {
        "neighborhood": window,
        "sequence": Causal("end") & Window(3, None) | Prefix(2),
        "packed": Packed(torch.tensor([0, 5, 11]), torch.tensor([0, 7, 12])),
        "lengths": Lengths(torch.tensor([9]), torch.tensor([7])),
        "blocks": Blocks(numbers.view(4, 3) % 2 == 0, (2, 2), key_block_shape=5),
        "indices": Blocks.from_indices(torch.tensor([[1], [-1], [0]]), 4),
        "mask": Mask(numbers[:, None] % 3 == numbers % 4),
        "everything": None | Causal(),
        "predicate": Predicate(checkered),
        "prepared": foveal.prepare(Predicate(checkered) & Causal(), x, x),
        "prepared window": foveal.prepare(window, x, x),
    }
    biases = RelativeBias(torch.randn(2, 3, 3)), Alibi(torch.rand(2)), Alibi(torch.rand(1, 2), "end")
    return {name: {"pattern": each} for name, each in patterns.items()} | {
        "biases": {"pattern": window, "bias": biases}
    }


def exported(function, inputs, axes=None):
    shapes = axes and (tuple(dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in axes),)
    return torch.export.export(Program(function), tuple(inputs), dynamic_shapes=shapes)


def save_program(path, program):
    for node in program.graph.nodes:  # These hold the paths of the machine.
        node.meta.pop("stack_trace", None)
        node.meta.pop("from_node", None)
    torch.export.save(program, path)


def save_programs(folder):
    calls = {}
    for case in PROGRAMS:
        function, inputs, axes = case()
        save_program(folder / f"{case.__name__}.pt2", exported(function, inputs[0], axes))
        calls[case.__name__] = [(each, seeded_results(function, each)) for each in inputs]
        if case in JOINT:
            graph = make_fx(lambda *given, function=function: results(function, given))(*inputs[0])
            save_program(folder / f"{case.__name__}-joint.pt2", exported(graph, inputs[0]))
    torch.save(calls, folder / "calls.pt")


def save_pickles(folder):
    inputs = operands(1, 3, 4)
    cases = {name: (each, results(functools.partial(attention, **each), inputs)) for name, each in options().items()}
    torch.save((inputs, cases), folder / "options.pt")

    x = sparse.BlockSparse.from_dense(torch.randn(2, 16, 32), torch.tensor([[[1, 0]], [[1, 1]]]), 16)
    torch.save(
        {"tensor": x, "layout": x.layout, "transposed": x.layout.mT, "dense": x.to_dense()}, folder / "sparse.pt"
    )
    with replaced("blksprs") as blksprs:
        torch.save(blksprs.ops.to_sparse(x.to_dense(), x.layout.mask, 16), folder / "blksprs.pt")

    for name, modules in MODULES.items():
        with package_named(name) as package:
            stored = {}
            for kind, (make, shape) in modules.items():
                module, x = make(package), torch.randn(shape)
                for parameter in module.parameters():
                    torch.nn.init.normal_(parameter, std=0.5)
                stored[kind] = module, module.state_dict(), x, seeded_results(module, [x])
            torch.save(stored, folder / f"{name}.pt")


def save_interfaces(folder):
    schemas = (each for each in torch._C._jit_get_all_schemas() if each.name.startswith("foveal::"))
    (folder / "schemas.txt").write_text("".join(sorted(f"{schema}\n" for schema in schemas)))
    with tempfile.TemporaryDirectory() as made:
        flags = "--pattern=Causal()", "--tokens=1000", "--heads=4", "--kv-heads=2", "--dim=128", "--arch=sm_90"
        assert cli.main(["export", "causal", f"--output-dir={made}", *flags]) == 0
        shutil.copyfile(Path(made, "causal.h"), folder / "causal.h")


def main(folder):
    folder.mkdir()
    torch.manual_seed(0)
    with replaced("morphottention"):
        save_programs(folder)
    save_pickles(folder)
    save_interfaces(folder)


if __name__ == "__main__":
    from tests.support import stored_files  # A pickled `Predicate` names the module of its function.

    stored_files.main(Path(sys.argv[1]))
