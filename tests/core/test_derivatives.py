"""The tangent and Hessian passes against float64, on every backend."""

import functools
import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import foveal
from foveal import Alibi, Blocks, Causal, Lengths, Mask, Neighborhood, Packed, Prefix, RelativeBias, Window
from foveal._core import derivatives
from foveal._core.kernels.contract import Inputs
from foveal._core.ops.attention import attend_checked
from foveal._core.ops.operators import describe_call
from foveal._core.ops.terms import Scored
from foveal._core.planning.scoring import Scoring, Term
from tests.support.derivatives import compare_derivative, forward_mode, reverse_twice
from tests.support.peaks import peak_bytes
from tests.support.reference import unpadded
from tests.support.score_mods import score_mod_named
from tests.support.score_options import EVERYTHING, make_options, slow_in_the_interpreter
from tests.support.targets import on

both_orders = pytest.mark.parametrize("derivative", [forward_mode, reverse_twice])


def _ints(target, *numbers):
    return torch.tensor(numbers, device=target.device)


def _bools(target, *shape):
    return torch.rand(shape, device=target.device) < 0.6


PATTERNS = {
    "dense": lambda t, n: (None, (35 * n,), (70 * n,), {}),
    "causal": lambda t, n: (Causal("end"), (70 * n,), (50 * n,), {}),
    "window": lambda t, n: (Window(9 * n, 3), (60 * n,), None, {}),
    "small": lambda t, n: (Neighborhood(3, dilation=(1, 2)), (5 * n, 7), None, {}),
    "large": lambda t, n: (Neighborhood((2 * n + 3, 19), dilation=(1, 2)), (3 * n + 3, 39), None, {"batch": 1}),
    "packed": lambda t, n: (Packed(_ints(t, 0, 5, 5, 45 * n, 60 * n)) & Causal(), (60 * n,), None, {"batch": 1}),
    "lengths": lambda t, n: (Lengths(_ints(t, 35 * n, 0, 9), _ints(t, 33, 4, 0)), (40 * n,), None, {"batch": 3}),
    "prefix": lambda t, n: ((Causal() | Prefix(9)) & Packed(_ints(t, 0, 15, 50 * n)), (50 * n,), None, {"batch": 1}),
    "mask": lambda t, n: (Mask(_bools(t, 2, 20, 35 * n)) & Lengths(_ints(t, 33, 7, 0)), (20,), (35 * n,), {"batch": 3}),
    "blocks": lambda t, n: (Blocks(_bools(t, 3, 3), 16 * n), (48 * n,), None, {}),
}
"""The pattern, the queries, the keys and other sizes, given a target and a multiple of the lengths."""


def _call(target, name, **sizes):
    pattern, queries, keys, own = PATTERNS[name](target, 8 if target.device == "cuda" else 1)
    return target.inputs(
        queries, keys, **{"kv_heads": 1, "dim": 128 if target.device == "cuda" else 32} | own | sizes
    ), pattern


def _ours(target, pattern, **options):
    return functools.partial(foveal.attention, pattern=pattern, return_lse=True, backend=target.backend, **options)


def _grads_for(query):
    return torch.randn_like(query), torch.randn(query.shape[:-1], device=query.device)


@both_orders
def test_a_short_call(target, derivative):
    inputs = target.inputs((9,), (20,), heads=1)
    options = make_options(target, inputs, None, "tensor softcap sink")
    compare_derivative(derivative, inputs, Causal("end"), backend=target.backend, **options)


@both_orders
@pytest.mark.parametrize("name", PATTERNS)
def test_patterns(target, request, name, derivative):
    slow_in_the_interpreter(target, request)
    compare_derivative(derivative, *_call(target, name), backend=target.backend)


@both_orders
@pytest.mark.parametrize("name", ["causal", "small", "lengths", "prefix"])
def test_all_options_together(target, request, name, derivative):
    slow_in_the_interpreter(target, request)
    inputs, pattern = _call(target, name, dim=32)
    options = make_options(target, inputs, pattern, EVERYTHING)
    compare_derivative(derivative, inputs, pattern, backend=target.backend, **options)


@both_orders
@pytest.mark.parametrize("names", ["softcap sink", "dropout extras"])
def test_options_and_uneven_head_dims(any_target, request, names, derivative):
    slow_in_the_interpreter(any_target, request)
    inputs = any_target.inputs((20,), (70,), dim=72, value_dim=40)
    options = make_options(any_target, inputs, None, names)
    compare_derivative(derivative, inputs, Causal("end"), backend=any_target.backend, **options)


@both_orders
@pytest.mark.parametrize(
    ("dim", "value_dim", "scale"), [(64, 64, None), (96, 96, -0.1), (256, 256, None), (8, 300, 0.0)]
)
def test_head_dims_and_scales(target, request, dim, value_dim, scale, derivative):
    slow_in_the_interpreter(target, request)
    inputs = target.inputs((200 if target.device == "cuda" else 20,), heads=1, dim=dim, value_dim=value_dim)
    backend = None if target.backend == "hopper" and value_dim > 256 else target.backend
    compare_derivative(derivative, inputs, Causal(), backend=backend, scale=scale)


@both_orders
def test_biases_of_every_shape(target, request, derivative):
    slow_in_the_interpreter(target, request)
    inputs = target.inputs((20,), (40,), batch=3)
    biases = [target.randn(*shape) for shape in [(3, 1, 1, 40), (2, 20, 1), (), (3, 2, 20, 40)]]
    biases[0][0, ..., 30:] = -math.inf
    biases[3][1, 0, 2] = -math.inf  # This query sees nothing.
    bias = *biases, Alibi(target.randn(3, 2).abs() / 16, "end")
    compare_derivative(derivative, inputs, backend=target.backend, bias=bias)


@both_orders
def test_a_compressed_bias(target, request, derivative):
    slow_in_the_interpreter(target, request)
    inputs, blocks = target.inputs((32,), heads=1), target.randn(3, 16, 16)
    slots = torch.tensor([[[[1, -1], [0, 2]]]], dtype=torch.int32, device=target.device)

    def compressed(query, key, value, blocks):
        scored = Scored("block_bias block_slots", [blocks, slots], None, 0.0)
        return attend_checked(query, key, value, Causal(), None, target.backend, scored, True)

    def dense(query, key, value, blocks):
        rows = torch.cat([blocks[1], torch.zeros_like(blocks[0])], 1), torch.cat([blocks[0], blocks[2]], 1)
        return _ours(target, Causal())(query, key, value, bias=torch.cat(rows))

    primals = *inputs, blocks
    arguments = primals, tuple(map(torch.randn_like, primals)), _grads_for(inputs[0])
    tolerance = 1e-5 if target.dtype == torch.float32 else 2e-2
    got, want = derivative(compressed, *arguments), derivative(dense, *arguments)
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("name", "derivative"),
    [(name, forward_mode) for name in ("learned", "softcap", "gated")]
    + [(name, reverse_twice) for name in ("learned", "hiding")],
)
def test_score_mods(any_target, request, name, derivative):
    slow_in_the_interpreter(target := any_target, request)
    inputs = target.inputs((20,), (40,))
    options = make_options(target, inputs, None, "tensor softcap sink extras")
    score_mod = score_mod_named(name, target, inputs).__call__  # Its tensors are then constants.
    compare_derivative(derivative, inputs, Causal("end"), backend=target.backend, score_mod=score_mod, **options)


def test_a_penalty_reaches_the_tensors_that_a_score_mod_captures():
    x, table = torch.randn(1, 9, 2, 4, requires_grad=True), torch.randn(2, 17, requires_grad=True)
    places = torch.arange(9)[:, None] - torch.arange(9) + 8

    def penalty(**options):
        (grad,) = torch.autograd.grad(foveal.attention(x, x, x, Causal(), **options).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), (x, table))

    got = penalty(score_mod=lambda s, b, h, i, j: s + table[h, i - j + 8].sin())
    torch.testing.assert_close(got, penalty(bias=table[:, places].sin()), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("read", [lambda t, h: t[h], lambda t, h: t.exp()[h], lambda t, h: t.sum()])
def test_the_derivatives_that_a_score_mod_lacks_raise(read):
    x, table = torch.randn(1, 9, 2, 4), torch.randn(2)

    def adding(x, table):
        return foveal.attention(x, x, x, score_mod=lambda s, b, h, i, j: s + read(table, h) * j)

    with pytest.raises(NotImplementedError, match="a tensor that score_mod captures"):
        torch.func.jvp(functools.partial(adding, x), (table,), (table,))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="a tensor that score_mod captures"):
        adding(x, forward_ad.make_dual(table, table))
    x.requires_grad_(), table.requires_grad_()
    (grad,) = torch.autograd.grad(adding(x, table).sum(), table, create_graph=True)
    with pytest.raises(NotImplementedError, match="a tensor that score_mod captures"):
        grad.sum().backward()
    for score_mod in lambda s, b, h, i, j: s.tanh(), lambda s, b, h, i, j: s * read(table, h):
        (grad,) = torch.autograd.grad(foveal.attention(x, x, x, score_mod=score_mod).sum(), x, create_graph=True)
        with pytest.raises(NotImplementedError, match="second derivative only with"):
            grad.sum().backward()


@pytest.mark.parametrize("moved", range(4))
def test_a_tangent_for_one_input_alone(target, request, moved):
    """The others are zeros without memory, and the tangent itself is a view."""
    slow_in_the_interpreter(target, request)
    primals = *target.inputs((40,)), target.randn(2)
    tangent = target.randn(*primals[moved].shape[:-1], primals[moved].shape[-1] + 1)[..., 1:]

    def function(query, key, value, sink):
        return _ours(target, Causal())(query, key, value, sink=sink)

    def alone(tensor):
        return function(*primals[:moved], tensor, *primals[moved + 1 :])

    tangents = tuple(tangent.clone() if place == moved else torch.zeros_like(x) for place, x in enumerate(primals))
    got, want = torch.func.jvp(alone, (primals[moved],), (tangent,)), torch.func.jvp(function, primals, tangents)
    torch.testing.assert_close(got, want)


@both_orders
@pytest.mark.parametrize(("queries", "keys", "names"), [(0, 5, ""), (5, 0, ""), (5, 0, "tensor sink extras")])
def test_no_queries_or_no_keys(native, queries, keys, names, derivative):
    inputs = native.inputs((queries,), (keys,))
    compare_derivative(derivative, inputs, backend=native.backend, **make_options(native, inputs, None, names))


@both_orders
def test_queries_that_see_nothing_give_zeros(target, request, derivative):
    slow_in_the_interpreter(target, request)
    got, _ = compare_derivative(derivative, target.inputs((30,), (10,)), Causal("end"), backend=target.backend)
    of_queries = (got[0], *got[2:5]) if derivative is forward_mode else (got[0], *got[3:])
    assert not any(tensor[:, :20].any() for tensor in of_queries)


@both_orders
@pytest.mark.parametrize("name", ["packed", "prefix", "lengths", "mask"])
def test_sequences_are_isolated(target, request, name, derivative):
    """NaN fills the first sequence of `Packed`, or the padding of `Lengths`: first in tangents, then everywhere."""
    slow_in_the_interpreter(target, request)
    inputs, pattern = _call(target, name)
    rows, columns = unpadded(pattern, *inputs[:2])
    if name in ("packed", "prefix"):
        rows[:, : 5 if name == "packed" else 15] = columns[:, : 5 if name == "packed" else 15] = False
    clean = tuple(inputs), tuple(map(torch.randn_like, inputs)), _grads_for(inputs[0])
    sides = (rows, columns, columns), (rows, columns, columns), (rows, rows)
    dirty = [
        tuple(
            x.masked_fill(~real.view(*real.shape, *[1] * (x.ndim - 2)), math.nan) for x, real in zip(*each, strict=True)
        )
        for each in zip(clean, sides, strict=True)
    ]
    judged = (*[rows] * 5, columns, columns) if derivative is forward_mode else (rows, columns, columns, rows, rows)
    want = derivative(_ours(target, pattern), *clean)
    for arguments in (clean[0], dirty[1], clean[2]), dirty:
        for got, same, real in zip(derivative(_ours(target, pattern), *arguments), want, judged, strict=True):
            torch.testing.assert_close(got[real], same[real])


@both_orders
@pytest.mark.parametrize(
    "half",
    [
        on("eager", "cpu", "bfloat16"),
        on("portable", "cpu", "float16"),
        on("portable", "cuda", "bfloat16"),
        on("hopper", "cuda", "bfloat16"),
    ],
)
@pytest.mark.parametrize("shifted", ["key", "value", "key's tangent"])
def test_a_large_mean_costs_no_accuracy(half, request, shifted, derivative):
    """It cancels in the exact results. The bound is first order's 0.6% for bfloat16, and scales with the precision."""
    slow_in_the_interpreter(half, request)
    inputs = half.inputs(
        (70,), (1024 if half.device == "cuda" else 140,), heads=1, dim=128 if half.device == "cuda" else 32
    )
    tangents = [torch.randn_like(tensor) for tensor in inputs]
    {"key": inputs[1], "value": inputs[2], "key's tangent": tangents[1]}[shifted].add_(20)
    got, exact = compare_derivative(derivative, inputs, backend=half.backend, tangents=tangents)
    for place in [2] if derivative is forward_mode else [0, 1]:
        error = (got[place] - exact[place]).norm() / exact[place].norm()
        assert error < 0.006 * torch.finfo(half.dtype).eps / torch.finfo(torch.bfloat16).eps, place


@both_orders
def test_one_key_takes_nearly_all_the_weight(target, request, derivative):
    slow_in_the_interpreter(target, request)
    query, key, value = target.inputs((20,), (70,))
    compare_derivative(derivative, [query * 12, key, value], backend=target.backend)


@pytest.mark.gpu
@both_orders
def test_many_tiles_for_each_program(gpu, derivative):
    """A persistent program takes several tiles with odd and even numbers of boxes, and must repeat bitwise."""
    inputs = gpu.inputs((1100,), batch=3, heads=8, kv_heads=2, dim=128)
    compare_derivative(derivative, inputs, Causal(), backend=gpu.backend)
    arguments = tuple(inputs), tuple(map(torch.randn_like, inputs)), _grads_for(inputs[0])
    first, second = (derivative(_ours(gpu, Causal()), *arguments)[:4] for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_new_lengths(target, request):
    slow_in_the_interpreter(target, request)
    for length in 20, 33, 70, 19:
        for derivative in forward_mode, reverse_twice:
            compare_derivative(derivative, target.inputs((length,), heads=1), Causal(), backend=target.backend)


def test_deterministic_mode_takes_no_atomics_for_a_shared_bias(portable, deterministic):
    inputs, table = portable.inputs((6,), heads=1), RelativeBias(portable.randn(1, 5))
    with pytest.raises(foveal.UnsupportedError, match="shared bias in deterministic mode"):
        compare_derivative(reverse_twice, inputs, Neighborhood(3), backend="portable", bias=table)


class _Largest(TorchDispatchMode):
    """Notes the most bytes that any new tensor holds."""

    nbytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **kwargs or {})
        tensors = [each for each in tree_leaves(results) if isinstance(each, torch.Tensor)]
        self.nbytes = max([self.nbytes, *(tensor.untyped_storage().nbytes() for tensor in tensors)])
        return results


def test_memory_is_linear_on_the_cpu(monkeypatch):
    """What autograd saves grows with the tokens, and no tensor within a pass comes near a number for every pair."""
    largest = _Largest()

    def watched(run, *arguments):
        with largest:
            return run(*arguments)

    for name in "tangent", "hessian":
        monkeypatch.setattr(derivatives, name, functools.partial(watched, getattr(derivatives, name)))

    def saved_bytes(tokens):
        inputs, sizes = tuple(torch.randn(3, 1, tokens, 1, 4)), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
            reverse_twice(functools.partial(foveal.attention, return_lse=True), inputs, inputs, _grads_for(inputs[0]))
        return sum(sizes)

    assert saved_bytes(6144) == 48 * saved_bytes(128)
    assert 0 < largest.nbytes <= 4 * 6144**2 / 16


@pytest.mark.gpu
@both_orders
def test_memory_is_linear_on_a_gpu(gpu, derivative):
    inputs = tuple(gpu.inputs((32768,), batch=1, heads=1, dim=128))
    grads = _grads_for(inputs[0])
    assert peak_bytes(lambda: derivative(_ours(gpu, Causal()), inputs, inputs, grads)) < 24 * inputs[0].nbytes


def test_an_unknown_kind_of_term_raises():
    x, term = torch.randn(1, 4, 1, 4), torch.ones(1)
    scoring = Scoring(terms=(Term("unknown", term.shape, term.dtype),))
    problem, inputs = describe_call(Inputs(x, x, x, [term]), Causal(), None, scoring)
    with pytest.raises(NotImplementedError, match="no forward-mode or second derivative"):
        derivatives.tangent(problem, None, inputs, [x, None, None, None])
