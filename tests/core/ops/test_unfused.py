"""`neighborhood_scores` and `neighborhood_apply`: results and gradients on each backend."""

import json
import math
import re

import numpy as np
import pytest
import torch

from foveal import Alibi, Causal, Neighborhood, RelativeBias, attention, neighborhood_apply, neighborhood_scores
from foveal._core.kernels.eager import table_gradient
from foveal._core.kernels.eager import unfused as eager
from foveal._core.ops import unfused_passes as halves
from foveal._errors import CompileError
from tests import conftest
from tests.support.paths import STORED
from tests.support.peaks import peak_bytes
from tests.support.targets import Target, on
from tests.support.unfused_reference import hold, kernel_sizes, plain_apply, plain_scores, results, slots

VECTORS = STORED / "natten"
CASES = sorted(path for path in VECTORS.glob("*.npz") if re.search(r"(_|\dd)(qk|av)", path.stem))
MIXED = (5, 7), Neighborhood((3, 2), stride=(2, 1), dilation=(1, 2), causal=(True, False))


def _targets(params, interpreted=True):
    """`hopper` takes only a few windows, and has tests of its own."""
    kept = [param for param in params if param.values[0].backend in ("eager", "portable")]

    @pytest.fixture(params=[param for param in kept if interpreted or not param.values[0].is_interpreted])
    def fixture(request, serve_by):
        serve_by(request.param.backend, halves.KERNELS)
        return request.param

    return fixture


target = _targets(conftest._USUAL)
any_target = _targets(conftest._USUAL + conftest._OTHERS)
fast_target = _targets(conftest._USUAL, interpreted=False)


def _table(target, pattern, rank, heads):
    return target.randn(heads, *(2 * size - 1 for size in kernel_sizes(pattern, rank)))


def _compare_scores(pattern, query, key, table=None, grad=None):
    def calling(function):
        return lambda q, k, *tables: function(q, k, pattern, bias=tuple(map(RelativeBias, tables)))

    if grad is None:
        grad = torch.randn(*query.shape[:-1], math.prod(kernel_sizes(pattern, query.ndim - 3))).to(query)
    inputs = [query, key] if table is None else [query, key, table]
    return hold(calling(neighborhood_scores), calling(plain_scores), inputs, [grad])


def _compare_apply(pattern, weights, value, grad=None):
    grad = torch.randn(*weights.shape[:-1], value.shape[-1]).to(value) if grad is None else grad
    calls = (lambda w, v, f=function: f(w, v, pattern) for function in (neighborhood_apply, plain_apply))
    return hold(*calls, [weights, value], [grad])


def _compare(target, tokens, pattern, biased=True, **sizes):
    """Masked slots of the weights and of the scores' incoming gradient hold NaN."""
    query, key, value = target.inputs(tokens, **sizes)
    masked = slots(pattern, tokens, query.device)[2].unflatten(0, tokens)[..., None, :]
    weights = target.randn(*query.shape[:-1], masked.shape[-1]).masked_fill(masked, math.nan)
    table = _table(target, pattern, len(tokens), query.shape[-2]) if biased else None
    _compare_scores(pattern, query, key, table, weights)
    _, grad_weights, _ = _compare_apply(pattern, weights, value)
    assert not grad_weights.masked_select(masked).any()


def test_every_dtype(any_target, deterministic):
    _compare(any_target, *MIXED, heads=2, kv_heads=1)


@pytest.mark.parametrize(
    ("tokens", "pattern"),
    [((21,), Neighborhood(4, stride=3, dilation=2)), ((3, 4, 5), Neighborhood((2, 3, 3), causal=(False, False, True)))],
    ids=str,
)
def test_other_ranks(target, tokens, pattern, deterministic):
    _compare(target, tokens, pattern, heads=1)


@pytest.mark.parametrize(
    ("tokens", "pattern"),
    [
        ((1,), Neighborhood(1)),
        ((9,), Neighborhood(9)),
        ((131,), Neighborhood(3)),
        ((300,), Neighborhood(70, causal=True)),
        ((67,), Neighborhood(5, stride=5, dilation=3, causal=True)),
        ((17, 19), Neighborhood(7)),
        ((15, 18), Neighborhood(13)),
        ((15, 23), Neighborhood(7, dilation=(2, 3))),
        ((13, 11), Neighborhood((6, 1), stride=(4, 1))),
        ((12, 10), Neighborhood(4, stride=(3, 2), dilation=(3, 2), causal=True)),
        ((4, 8, 9), Neighborhood((3, 7, 7))),
        ((7, 5, 9), Neighborhood((3, 4, 2), stride=(2, 4, 1), dilation=(2, 1, 4), causal=(True, False, True))),
    ],
    ids=str,
)
def test_patterns(fast_target, tokens, pattern, deterministic):
    _compare(fast_target, tokens, pattern, heads=4, kv_heads=2, dim=8)


@pytest.mark.parametrize("dim", [1, 8, 20, 64, 128, 256])
def test_dims(fast_target, dim):
    _compare(fast_target, (8, 9), Neighborhood(7), biased=False, dim=dim)


@pytest.mark.parametrize(
    "sizes", [{"batch": 0}, {"heads": 0}, {"heads": 0, "kv_heads": 2}, {"dim": 0}, {"dim": 300}], ids=str
)
def test_sizes_beyond_the_kernels(fast_target, sizes, deterministic):
    _compare(fast_target, *MIXED, **sizes)


@pytest.fixture(params=[on("hopper", "cuda", "bfloat16"), on("hopper", "cuda", "float16")])
def hopper(request, serve_by, monkeypatch):
    """A program takes several batch-heads, and the last one fewer."""
    monkeypatch.setattr("foveal._core.kernels.hopper.halos.batch_heads_per_program", lambda *_: 5)
    serve_by("hopper", halves.KERNELS)
    return request.param


@pytest.mark.parametrize(
    ("tokens", "pattern", "dim"),
    [
        ((27, 20), Neighborhood(7), 32),
        ((27, 20), Neighborhood(7), 56),
        ((17, 9), Neighborhood(3), 8),
        ((29, 22), Neighborhood(7, dilation=(2, 3)), 32),
        ((19, 26), Neighborhood((6, 8), causal=True), 24),
        ((21, 24), Neighborhood((8, 6), stride=(4, 2)), 32),
        ((24, 24), Neighborhood((9, 8)), 32),
        ((27, 5), Neighborhood(7, edge="cut"), 32),
        ((3, 11, 13), Neighborhood((1, 5, 5), dilation=(2, 1, 1)), 32),
    ],
    ids=str,
)
def test_in_hoppers_halo_kernel(hopper, tokens, pattern, dim, deterministic):
    assert halves.backend_name(*hopper.inputs(tokens, dim=dim)[:2], pattern) == "hopper"
    _compare(hopper, tokens, pattern, batch=7, heads=3, dim=dim)


def test_work_in_small_pieces(monkeypatch):
    halos = eager.halos
    monkeypatch.setattr(eager, "halos", lambda geometry, dim, budget, *rest: halos(geometry, 1 << 30, budget, *rest))
    monkeypatch.setattr(table_gradient, "_BUDGET", 200)
    _compare(Target("eager", "cpu", torch.float32), (13, 18), MIXED[1], batch=3, dim=4)


def _misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


VIEWS = {
    "heads first": lambda tensor: tensor.movedim(-2, 1).contiguous().movedim(1, -2),
    "reversed axes": lambda tensor: tensor.permute(4, 3, 2, 1, 0).contiguous().permute(4, 3, 2, 1, 0),
    "sliced": lambda tensor: tensor.repeat_interleave(2, 2).repeat_interleave(2, -1)[:, :, 1::2, :, 1::2],
    "expanded": lambda tensor: tensor[:1, :1, :, :1].expand(tensor.shape),
    "misaligned": _misaligned,
}


def _compare_views(target, view):
    tokens, pattern = MIXED
    query, key, value = map(view, target.inputs(tokens))
    weights = view(target.randn(*query.shape[:-1], 6))
    _compare_scores(pattern, query, key, _table(target, pattern, 2, 2).mT.contiguous().mT, weights)
    _compare_apply(pattern, weights, value, query)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views(fast_target, view):
    _compare_views(fast_target, view)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_in_hoppers_halo_kernel(hopper, view):
    _compare_views(hopper, view)


@pytest.mark.parametrize("shape", [(2, 2, 35, 35), (2, 35, 35), (2, 1, 1, 35), (35, 1), ()], ids=str)
def test_every_kind_of_bias(fast_target, shape):
    tokens, pattern = MIXED

    def calling(function):
        def call(query, key, tensor, slopes, *tables):
            return function(query, key, pattern, bias=(tensor, Alibi(slopes), *map(RelativeBias, tables)))

        return call

    query, key, _ = fast_target.inputs(tokens)
    slopes = fast_target.randn(*(2,) * (1 + len(shape) % 2)) / 8
    terms = [fast_target.randn(*shape), slopes, *(_table(fast_target, pattern, 2, 2) for _ in range(2))]
    masked = slots(pattern, tokens, query.device)[2].unflatten(0, tokens)[..., None, :]
    grad = fast_target.randn(*query.shape[:-1], 6).masked_fill(masked, math.nan)
    hold(calling(neighborhood_scores), calling(plain_scores), [query, key, *terms], [grad])


def test_a_tables_gradient_is_summed_in_float32(fast_target):
    query = torch.zeros(3, 1001, 1, 8, device=fast_target.device, dtype=torch.bfloat16)
    table = torch.zeros(1, 5, device=fast_target.device, requires_grad=True)
    neighborhood_scores(query, query, Neighborhood(3), bias=RelativeBias(table)).sum().backward()
    assert table.grad.tolist() == [[3, 3000, 3003, 3000, 3]]


def test_the_halves_make_up_attention():
    tokens, pattern = MIXED
    inputs = [torch.randn(2, *tokens, heads, 4, dtype=torch.float64) for heads in (4, 2, 2)]

    def unfused(query, key, value):
        return neighborhood_apply(neighborhood_scores(query / 2, key, pattern).softmax(-1), value, pattern)

    grads = [torch.randn_like(inputs[0])]
    torch.testing.assert_close(
        results(unfused, inputs, grads), results(lambda *t: attention(*t, pattern), inputs, grads)
    )


def test_the_cases_are_present():
    assert len(CASES) == 13


def _check_case(target, path):
    arrays = np.load(path, allow_pickle=False)
    params = json.loads(str(arrays["params"]))
    options = params["kwargs"]
    pattern = Neighborhood(causal=options.pop("is_causal", False), **options)

    def call(*inputs):
        """NATTEN's layout is heads-first, and its additional tokens follow the window's slots."""
        given = dict(zip(params["inputs"], inputs, strict=True))
        if params["kind"] == "qk":
            query, key = given["query"].movedim(1, -2), given["key"].movedim(1, -2)
            out = neighborhood_scores(query, key, pattern, bias=RelativeBias(given["rpb"]) if "rpb" in given else None)
            if "additional_keys" in given:
                out = torch.cat([out, torch.einsum("b...hd,bhed->b...he", query, given["additional_keys"])], -1)
        else:
            weights, value = given["attn"].movedim(1, -2), given["value"].movedim(1, -2)
            width = math.prod(kernel_sizes(pattern, value.ndim - 3))
            out = neighborhood_apply(weights[..., :width], value, pattern)
            if "additional_values" in given:
                out = out + torch.einsum("b...he,bhed->b...hd", weights[..., width:], given["additional_values"])
        return out.movedim(-2, 1)

    def load(names):
        return [torch.from_numpy(arrays[name]).to(target.device, torch.float32) for name in names]

    got = results(call, load(params["inputs"]), load(["grad_out"]))
    torch.testing.assert_close(got, load(["out", *(f"grad_{n}" for n in params["inputs"])]), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_nattens_results(fast_target, path):
    _check_case(fast_target, path)


@pytest.mark.interpreter
@pytest.mark.parametrize("name", ["v014_natten1dqkrpb_rpb", "v017_na2d_qk_mixed_causal", "v017_na2d_av_mixed_causal"])
def test_nattens_smallest_results_in_the_interpreter(name, serve_by):
    serve_by("portable", halves.KERNELS)
    _check_case(Target("portable", "cpu", torch.float32), VECTORS / f"{name}.npz")


def test_autocast_and_the_weights_dtype(fast_target):
    tokens, pattern = MIXED
    query, key, value = (tensor.float().requires_grad_() for tensor in fast_target.inputs(tokens))
    with torch.autocast(fast_target.device, torch.bfloat16):
        scores = neighborhood_scores(query, key, pattern)
        weights = scores.float().softmax(-1)
        out = neighborhood_apply(weights, value, pattern)
        out.sum().backward()
    assert torch.equal(scores, neighborhood_scores(query.bfloat16(), key.bfloat16(), pattern))
    assert torch.equal(out, neighborhood_apply(weights, value.bfloat16(), pattern))
    assert (out.dtype, query.grad.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.gpu
def test_no_unfolded_copy():
    pattern = Neighborhood(7)
    query, key, value = (torch.randn(16, 56, 56, 4, 32, device="cuda").bfloat16().requires_grad_() for _ in range(3))

    def step():
        scores = neighborhood_scores(query, key, pattern)
        torch.autograd.grad(neighborhood_apply(scores, value, pattern), (query, key, value), query.detach())
        return scores

    peak = peak_bytes(step)
    results_and_gradients = 2 * step().nbytes + 4 * query.nbytes
    assert peak <= results_and_gradients + 2 * key.nbytes


@pytest.mark.gpu
def test_a_cuda_graph_and_repeatable_gradients():
    tokens, pattern = MIXED
    target = Target("portable", "cuda", torch.bfloat16)
    inputs, grads = [*target.inputs(tokens), _table(target, pattern, 2, 2)], target.inputs(tokens)[:1]

    def call(query, key, value, table):
        weights = neighborhood_scores(query, key, pattern, bias=RelativeBias(table)).softmax(-1)
        return neighborhood_apply(weights, value, pattern)

    results(call, inputs, grads)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = results(call, inputs, grads)
    inputs[0].normal_()
    graph.replay()
    assert all(map(torch.equal, captured, results(call, inputs, grads)))


def _cannot_compile(*_):
    raise CompileError("cannot compile a kernel")


X, W, THREE = torch.zeros(2, 5, 6, 4, 8), torch.zeros(2, 5, 6, 4, 9), Neighborhood(3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: neighborhood_scores(None, X, THREE), TypeError, "query must be a tensor"),
        (lambda: neighborhood_scores(X, X.half(), THREE), TypeError, "key must have query's dtype"),
        (lambda: neighborhood_scores(X, X, None), TypeError, "pattern must be a Neighborhood, got NoneType"),
        (lambda: neighborhood_scores(X, X[:, 3:], THREE), ValueError, "must fit the token axis"),
        (lambda: neighborhood_scores(X, X[..., 1:, :], THREE), ValueError, "key's heads must divide"),
        (lambda: neighborhood_scores(X, X, Neighborhood(3, dilation=2)), ValueError, "must fit the token axis"),
        (lambda: neighborhood_scores(X, X, THREE, bias=1.0), TypeError, "bias must be a tensor"),
        (lambda: neighborhood_scores(X, X, THREE, bias=W[0, 0]), ValueError, "bias must broadcast"),
        (lambda: neighborhood_scores(X, X, THREE, bias=RelativeBias(X[0, 0])), ValueError, "here (4, 5, 5)"),
        (lambda: neighborhood_apply(W, X, Causal()), TypeError, "pattern must be a Neighborhood, got Causal"),
        (lambda: neighborhood_apply(W.long(), X, THREE), TypeError, "weights must be float16"),
        (lambda: neighborhood_apply(W[0, 0], X, THREE), ValueError, "weights must be [batch, *tokens, heads, K]"),
        (lambda: neighborhood_apply(X, X, THREE), ValueError, "here K = 9, got shape (2, 5, 6, 4, 8)"),
        (lambda: neighborhood_apply(W, X[:1], THREE), ValueError, "token axes of weights' (2, 5, 6)"),
        (lambda: neighborhood_apply(W, X[..., 1:, :], THREE), ValueError, "value's heads must divide"),
        (lambda: neighborhood_apply(W, X.to("meta"), THREE), ValueError, "value must be on weights' device"),
        (lambda: neighborhood_apply(W, X, Neighborhood((9, 1))), ValueError, "must fit the token axis"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()
