"""Block-sparse operations under PyTorch's compiler, transforms and conventions, and at their largest sizes."""

import contextlib
import io
import operator

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from foveal import sparse
from foveal.sparse import BlockSparse
from foveal.sparse import _operators as sparse_operators
from tests.support.graphs import captured
from tests.support.replacing import replaced
from tests.support.sparse_cases import Maker

CPU = Maker("eager", "cpu", torch.float32)
STEPS = {
    "products": lambda x, y, d, i: (x @ d, d @ y, torch.matmul(x, y.mT), sparse.matmul(x, y, dense=True)),
    "products at": lambda x, y, d, i: (sparse.matmul(d, d.mT, at=x.layout), sparse.matmul(x, d, at=y.layout)),
    "rows": lambda x, y, d, i: (x.softmax(), y.softmax(-2), x.sum(-1), y.amax(-2).clamp_min(-9), x - d[..., :1]),
    "arithmetic": lambda x, y, d, i: (
        x + y,
        (x * y).exp(),
        2 - x / 3,
        d * x,
        x * d[0],
        functional.gelu(x),
        torch.sin(y),
    ),
    "moves": lambda x, y, d, i: (x.to_dense(1.5), BlockSparse.from_dense(d, y.layout, 16), x.reblock(32).reblock(16)),
    "blocks": lambda x, y, d, i: (
        x.repeat(1, 2, 1),
        x.repeat_interleave(2),
        x.split(2).merge(4),
        x.reshape(1, -1, 32, 32),
    ),
    "indexing": lambda x, y, d, i: (x.gather(-1, i), x.scatter_sum(1, i, y.layout), x.scatter(2, i, y.layout)),
    "layers": lambda x, y, d, i: (
        functional.linear(x, d[0], d[1, 0]),
        sparse.linear(x, d[0]),
        functional.layer_norm(y, (32,)),
        sparse.broadcast_sub(d[:, 0], d[:, 1], x.layout),
    ),
    "attention": lambda x, y, d, i: (sparse.attention(x, d, y, x.layout, mask=i > 20, bias=y),),
}
steps = pytest.mark.parametrize("name", STEPS)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def operands(make, batch=2):
    x, y = (make.sparse(batch, 2, 2).requires_grad_() for _ in range(2))
    return x, y, make.dense(batch, 32, 32).requires_grad_(), make.indices(batch, 2, 2, high=32)


def data(results):
    return [result.values if isinstance(result, BlockSparse) else result for result in results]


def with_gradients(step, given):
    outs = data(step(*given))
    return outs, torch.autograd.grad(outs, data(given[:3]), [out.detach().cos() for out in outs], allow_unused=True)


def assert_same(got, want, dtype):
    tolerance = {"rtol": 3e-2, "atol": 1e-1} if dtype == torch.bfloat16 else {"rtol": 1e-4, "atol": 1e-4}
    torch.testing.assert_close(got, want, **tolerance)


@steps
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_compile(make_native, name, dynamic):
    compiled = torch.compile(STEPS[name], fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for batch in (2, 4)[: 1 + dynamic]:
        given = operands(make_native, batch)
        want = with_gradients(STEPS[name], given)
        assert_same(with_gradients(compiled, given), want, make_native.dtype)


@steps
def test_compile_before_any_layout_is_derived(name):
    given = operands(CPU)
    got = with_gradients(torch.compile(STEPS[name], fullgraph=True, backend="aot_eager"), given)
    assert_same(got, with_gradients(STEPS[name], given), CPU.dtype)


@pytest.mark.parametrize("mode", [contextlib.nullcontext(), torch.device("cpu")], ids=["alone", "under a mode"])
def test_compiled_operators_keep_their_operands_in_order(mode):
    names = "matmul add sub mul truediv pow lt le gt ge eq ne"
    functions = [getattr(operator, name) for name in names.split()]
    in_place = [getattr(operator, f"i{name}") for name in names.split()[:6]]

    def step(x, dense):
        results = [function(*pair) for pair in ((x, dense), (dense, x)) for function in functions]
        results += [function(x, other) for other in (x.mT, 2.0) for function in functions[1:]]
        results += [function(2.0, x) for function in functions[1:6]]
        for function in in_place:
            changed = x.clone()
            results += [function(changed, dense), changed]
        mask = dense[:2, :2] > 0.5
        layouts = x.layout & mask, x.layout | mask, x.layout @ mask
        return data([*results, dense.matmul(x), *[layout.mask for layout in layouts]])

    given = CPU.sparse(2, 2, kind="all").abs(), CPU.dense(32, 32).abs()
    want = step(*given)
    with mode:
        assert_same(torch.compile(step, fullgraph=True, backend="eager")(*given), want, CPU.dtype)


def test_compiled_operators_without_a_tensor():
    """PyTorch 2.11 has no rule for these, and runs them eagerly."""

    def step(x, y):
        return data([x @ y, (x.layout @ y.layout).mask, 0.5 < x, 0.5 <= x, 0.5 > x, 0.5 >= x])  # noqa: SIM300

    given = CPU.sparse(2, 2), CPU.sparse(2, 2)
    want = step(*given)
    assert_same(torch.compile(step, fullgraph=torch.__version__ >= "2.14", backend="eager")(*given), want, CPU.dtype)


COMPARISONS = {
    "argument": lambda x, t: (x == t, x != t, x < t, x <= t, x > t, x >= t),
    "on the left": lambda x, t: (t == x, t != x.abs()),
    "computed": lambda x, t: (x == 2 * t - 1,),
    "in a callee": lambda x, t: (COMPARISONS["argument"](x, [t][0])[0],),
    "a size": lambda x, t: (x == t.shape[0],),
}


@pytest.mark.parametrize("name", COMPARISONS)
def test_compiled_comparisons_with_a_number_that_changes(name):
    x = CPU.sparse(2, 2).map(lambda values: (values * 3).round())
    compiled = torch.compile(COMPARISONS[name], fullgraph=True, backend="eager")
    for number in [torch.empty(n) for n in (2, 3, 4)] if name == "a size" else (2, 3, 4, 2.0, 3.0):
        torch.testing.assert_close(data(compiled(x, number)), data(COMPARISONS[name](x, number)))


def test_a_comparison_after_a_graph_break_and_in_a_checkpoint():
    def step(x, t):
        x = x.abs()
        torch._dynamo.graph_break()
        return checkpoint(lambda values: (BlockSparse(values, x.layout) == t).values, x.values, use_reentrant=False)

    x = CPU.sparse(2, 2).map(lambda values: (values * 3).round())
    compiled, method = torch.compile(step, backend="eager"), torch.compile(BlockSparse.__eq__, backend="eager")
    for number in range(2, 14):
        torch.testing.assert_close([compiled(x, number), method(x.abs(), number).values], [step(x, number)] * 2)


def test_comparisons_leave_other_numbers_and_sizes_dynamic():
    def step(x, dense, factor, least):
        return dense * factor, x.abs() == 0, x > least

    x, compiled = CPU.sparse(2, 2), torch.compile(step, fullgraph=True, backend="eager")
    for size in range(2, 6):
        with torch.compiler.set_stance("fail_on_recompile" if size > 3 else "default"):
            assert compiled(x, torch.ones(size), size, 0.5)[0].sum() == size**2


def test_dynamo_is_left_as_it_is():
    CPU.sparse(2, 2)
    for member in vars(torch._dynamo.variables.BuiltinVariable).values():
        assert not getattr(member, "__globals__", {}).get("__name__", "").startswith("foveal")


@pytest.mark.thorough
def test_inductor(make_native):
    def step(x, y, d, i):
        return ((sparse.matmul(d, d.mT, at=x.layout) * 0.2 + y).softmax().mT @ d,)

    given = operands(make_native)
    want = with_gradients(step, given)
    assert_same(with_gradients(torch.compile(step, fullgraph=True), given), want, make_native.dtype)


def test_new_layouts_do_not_compile_again():
    def step(x, y, d, i):
        return ((x.mT + y).softmax() @ d,)

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for number in range(4):
        x, y = (CPU.sparse(5, 7, 7) for _ in range(2))
        given = x, y, CPU.dense(5, 112, 9), None
        want = step(*given)
        with torch.compiler.set_stance("fail_on_recompile" if number > 1 else "default"):
            assert_same(compiled(*given), want, CPU.dtype)


def test_a_mask_may_become_a_layout_in_compiled_code():
    def step(dense, mask):
        return BlockSparse.from_dense(dense, mask, 16).softmax() @ dense.mT

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for kind in "random", "none", "all":
        given = CPU.dense(32, 48), CPU.layout(2, 3, kind=kind).mask
        assert_same(compiled(*given), step(*given), CPU.dtype)


def test_export_with_a_layout_as_a_constant():
    layout = CPU.layout(2, 2)

    class Model(torch.nn.Module):
        def forward(self, dense):
            return sparse.matmul(dense, dense.mT, at=layout).softmax().mT @ dense

    buffer, dense = io.BytesIO(), CPU.dense(32, 8)
    torch.export.save(torch.export.export(Model(), (dense,)), buffer)
    buffer.seek(0)
    assert_same(torch.export.load(buffer).module()(2 * dense), Model()(2 * dense), CPU.dtype)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen, self.largest = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.setdefault(function, args)
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.untyped_storage().nbytes())
        return result


def test_opcheck(make_native):
    with Calls() as calls:
        for step in STEPS.values():
            with_gradients(step, operands(make_native))
    for function in [
        *sparse_operators.OPERATORS.values(),
        sparse_operators.sparse_index,
        sparse_operators.sparse_route,
    ]:
        arguments = [
            each.detach().requires_grad_(each.is_floating_point()) if isinstance(each, torch.Tensor) else each
            for each in calls.seen[function]
        ]
        torch.library.opcheck(
            function, arguments, test_utils=("test_schema", "test_autograd_registration", "test_faketensor")
        )


@steps
def test_nothing_counts_or_reads_back_once_layouts_exist(name):
    given = operands(CPU)
    with_gradients(STEPS[name], given)
    with Calls() as calls:
        with_gradients(STEPS[name], given)
    assert not calls.seen.keys() & {torch.ops.aten._local_scalar_dense.default, sparse_operators.sparse_index}


@pytest.mark.parametrize("name", [name for name in STEPS if name != "attention"])
def test_derivatives_of_both_modes_and_second_order(name):
    x, y, d, i = operands(Maker("eager", "cpu", torch.float64))

    def step(first, second, dense):
        return torch.cat(
            [out.flatten() for out in data(STEPS[name](x.map(lambda _: first), y.map(lambda _: second), dense, i))]
        )

    leaves, options = (x.values, y.values, d), {"fast_mode": True, "check_undefined_grad": False}
    assert torch.autograd.gradcheck(step, leaves, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(step, leaves, check_fwd_over_rev=True, **options)


def test_func_transforms_take_the_tensor_as_a_tree():
    x, dense = CPU.sparse(2, 2), CPU.dense(3, 32, 4)

    def loss(x, dense):
        return (x.mT.softmax() @ dense).square().sum()

    got = torch.func.vmap(torch.func.grad(loss), (None, 0))(x, dense)
    leaf = x.clone().requires_grad_()
    want = [torch.autograd.grad(loss(leaf, each), leaf.values)[0] for each in dense]
    assert_same(got.values, torch.stack(want), CPU.dtype)


def test_autocast(make_native):
    x, _, dense, _ = operands(make_native._replace(dtype=torch.float32))
    with torch.autocast(x.device.type, torch.bfloat16):
        outs = x @ dense.bfloat16(), sparse.linear(x, dense[0], dense[0, 0]), sparse.attention(x, x, dense, x.layout)
        assert x.softmax().dtype == torch.float32
    assert [out.dtype for out in outs] == [torch.bfloat16] * 3
    assert torch.equal(outs[0], x.to(torch.bfloat16) @ dense.bfloat16())
    outs[0].sum().backward()
    assert x.grad.dtype == torch.float32


@pytest.mark.parametrize("through", ["foveal", "blksprs"])
@pytest.mark.parametrize("policy", [[torch.ops.aten.bmm.default], lambda *_, **__: CheckpointPolicy.MUST_SAVE])
def test_selective_checkpointing_of_a_layout_that_is_used_again(through, policy):
    mask, x = torch.ones(2, 2, 2).tril(), torch.randn(6, 16, 16, dtype=torch.float64, requires_grad=True)
    layout = sparse.Layout(mask)
    with replaced("blksprs") as blksprs:
        products = {
            "foveal": lambda x: (sparse.BlockSparse(x, layout) @ sparse.BlockSparse(x, layout)).values,
            "blksprs": lambda x: blksprs.ops.flash_attention(x, mask, x, mask, x, mask, mask, 16),
        }

    def step(x):
        y = products[through](x)
        return (y @ y).sin()

    first = checkpoint(step, x, use_reentrant=False, context_fn=lambda: create_selective_checkpoint_contexts(policy))
    torch.testing.assert_close(torch.autograd.grad(step(first).sum(), x), torch.autograd.grad(step(step(x)).sum(), x))


def test_checkpointing_after_inference_mode(make_native):
    with torch.inference_mode():
        layout = make_native.layout(2, 2, 2)
        make_native.under(layout).mT.repeat(1, 1, 1)

    def step(x, y, d, i):
        return (x.mT.repeat(1, 1, 1).softmax() @ d,)

    given = make_native.under(layout).requires_grad_(), *operands(make_native)[1:]
    want = with_gradients(step, given)
    for again in torch.compile(step, backend="aot_eager"), lambda *all: checkpoint(step, *all, use_reentrant=False):
        assert_same(with_gradients(again, given), want, make_native.dtype)


@pytest.mark.thorough
def test_memory_follows_the_blocks(make_native):
    """A dense matrix of this size would take 4 GB in half precision."""
    layout, tokens = sparse.Layout(torch.eye(720, device=make_native.device)), 720 * 64
    x, dense = make_native.under(layout, 64).requires_grad_(), make_native.dense(tokens, 16).requires_grad_()
    with Calls() as calls:
        scores = (sparse.matmul(dense, dense.mT, at=layout) + x.mT @ x - dense[:, :1]) * dense[:, 0]
        out = scores.softmax().reblock(128) @ dense + sparse.attention(dense, dense, dense, layout, bias=x, mask=x > 1)
        out.sum().backward()
    assert calls.largest <= 2 * x.values.nbytes


@pytest.mark.gpu
@steps
def test_cuda_graphs_and_no_waiting(name):
    make = Maker("portable", "cuda", torch.float32)
    given = operands(make)
    graph, results = captured(lambda: with_gradients(STEPS[name], given))
    with torch.no_grad():
        for leaf in data(given[:3]):
            leaf.normal_()
    graph.replay()
    torch.cuda.set_sync_debug_mode("error")
    try:
        want = with_gradients(STEPS[name], given)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(results, want, make.dtype)


@pytest.mark.gpu
def test_a_layout_derived_on_a_busy_stream_is_ready_on_another():
    x, busy = Maker("portable", "cuda", torch.float32).sparse(9, 9), torch.cuda.Stream()
    want = x.to_dense().mT
    torch.cuda.synchronize()
    with torch.cuda.stream(busy):
        torch.cuda._sleep(10**9)
        assert x.mT.shape == want.shape
    assert torch.equal(x.mT.to_dense(), want)
    torch.cuda.synchronize()


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
def test_past_2_to_the_31_elements():
    make, side = Maker("portable", "cuda", torch.bfloat16), 364
    layout = make.layout(side, side, kind="all")
    x = BlockSparse(torch.randn(layout.count, 128, 128, device="cuda", dtype=make.dtype), layout)
    last, thin = x.values[-side:].transpose(0, 1).flatten(1), make.dense(side * 128, 16)
    assert x.values.numel() > 2**31
    dense = x.to_dense()
    assert torch.equal(dense[-128:], last)
    assert torch.equal(BlockSparse.from_dense(dense, layout, 128).values[-1], x.values[-1])
    del dense
    assert torch.equal(x.mT.values[-2], x.values[-side - 1].mT)
    assert torch.equal(x.amax(-1)[-128:], last.amax(-1))
    assert torch.equal(x.repeat(1, 1).values[-1], x.values[-1])
    torch.testing.assert_close(x.softmax().values[-1], last.float().softmax(-1)[:, -128:].bfloat16())
    torch.testing.assert_close((x @ thin)[-128:], (last.float() @ thin.float()).bfloat16(), rtol=1.6e-2, atol=1e-2)
    corner = (thin[-128:].float() @ thin[-128:].float().mT).bfloat16()
    torch.testing.assert_close(sparse.matmul(thin, thin.mT, at=layout).values[-1], corner)
    mask = torch.zeros(side, side, dtype=torch.bool, device="cuda")
    mask[-1, 0] = True
    index = BlockSparse(torch.full((1, 128, 128), side * 128 - 1, device="cuda"), mask)
    assert torch.equal(x.gather(-1, index).values[0, :, 0], last[:, -1])


def test_many_partners_of_one_layout_stay_within_the_compilers_limit():
    x, others = CPU.sparse(3, 3), [BlockSparse(CPU.dense(1, 16, 16), torch.eye(9)[n].view(3, 3)) for n in range(9)]
    wanted, compiled = [x + y for y in others], torch.compile(lambda x, y: x + y, fullgraph=True, backend="eager")
    for y, want in zip(others, wanted, strict=True):
        assert torch.equal(compiled(x, y).to_dense(), want.to_dense())


def test_transposing_twice_gives_the_same_layout():
    x = CPU.sparse(2, 3)
    assert x.mT.mT.layout is x.layout
    orphan = CPU.sparse(2, 3).mT
    assert torch.equal(orphan.mT.to_dense(), orphan.to_dense().mT)
    assert orphan.mT.mT.layout is orphan.layout


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_sparse_weights_bias_reaches_every_element(is_sparse):
    x, weight, bias = CPU.sparse(2, 2, 3, kind="holes"), CPU.sparse(2, 3, kind="holes"), CPU.dense(32)
    got = functional.linear(x if is_sparse else x.to_dense(), weight, bias)
    want = functional.linear(x.to_dense(), weight.to_dense(), bias)
    torch.testing.assert_close(got.to_dense(), want)
    with pytest.raises(ValueError, match=r"float32.*float64"):
        functional.linear(x if is_sparse else x.to_dense(), weight, bias.double())


@pytest.mark.parametrize("cut", [lambda v: v[:1], lambda v: v[:, :8, :8], lambda v: v[0], lambda v: v[None]])
def test_values_that_a_pytree_made_unfit_are_refused(make, cut):
    x, tokens = tree_map(cut, make.sparse(2, 2, kind="all")), make.dense(32, 32)
    for use in (
        lambda: x.to_dense(),
        lambda: x.softmax(),
        lambda: x.mT,
        lambda: x.repeat(2, 1),
        lambda: x + tokens[:1, :1],
        lambda: sparse.attention(tokens, tokens, tokens, x.layout, bias=x),
    ):
        with pytest.raises(ValueError, match="the layout's 4 square blocks"):
            use()


def test_a_tangent_of_another_dtype_is_refused():
    x, dense = CPU.sparse(2, 2, kind="all"), CPU.dense(32, 8).half()
    with pytest.raises(ValueError, match="one dtype"):
        torch.func.jvp(lambda values: BlockSparse(values, x.layout) @ dense, (x.values.half(),), (x.values,))


@pytest.mark.parametrize("name", ["iadd", "isub", "imul", "itruediv", "ipow"])
def test_a_tensor_is_not_changed_in_place(name):
    def step(dense, x):
        return getattr(operator, name)(dense, x)

    for call in step, torch.compile(step, backend="eager"):
        with pytest.raises(ValueError, match="in place"):
            call(CPU.dense(32, 32), CPU.sparse(2, 2))


def test_keywords_of_arithmetic_are_refused_by_name():
    with pytest.raises(TypeError, match=r"add takes .*alpha"):
        torch.add(CPU.sparse(2, 2), 1, alpha=2)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint16, torch.bool, torch.complex64], ids=str)
def test_blocks_of_any_dtype_move(make, dtype):
    x = make.sparse(2, 2, kind="holes").abs().to(dtype)
    want = x.to(torch.complex64).to_dense(1).repeat(2, 1).mT
    assert torch.equal(x.repeat(2, 1).mT.to_dense(1).to(torch.complex64), want)
