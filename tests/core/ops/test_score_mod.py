"""`score_mod` on every backend, with every pattern and option."""

import pytest
import torch

import foveal
from foveal import Blocks, Causal, Lengths, Neighborhood, Packed, Prefix, UnsupportedError, Window
from foveal._core.kernels.eager import steps
from tests.support.reference import ScoreMod, compare, dense_attention
from tests.support.score_mods import NAMES, score_mod_named
from tests.support.score_options import EVERYTHING, check, skip_the_interpreter, slow_in_the_interpreter
from tests.support.targets import Target, on

CPU = Target("eager", "cpu", torch.float32)


def _check(target, inputs, pattern, name, options="", **more):
    return check(target, inputs, pattern, options, score_mod=score_mod_named(name, target, inputs), **more)


def _inputs(target, **options):
    tokens = ((35,), (45,)) if target.is_interpreted or target.dtype == torch.float64 else ((261,), (333,))
    return target.inputs(*tokens, **{"heads": 2 if target.is_interpreted else 4, "kv_heads": 1, "dim": 64} | options)


@pytest.mark.parametrize("name", NAMES)
def test_each_function(target, name, request):
    slow_in_the_interpreter(target, request, name != "gated")
    _check(target, _inputs(target), Causal("end"), name)


@pytest.mark.parametrize("name", ["learned", "gated"])
def test_with_every_other_option(any_target, name, request):
    """A 0-d tensor's gradient sums all pairs. In float64 the reference would round that as much as the call does."""
    slow_in_the_interpreter(any_target, request)
    target = any_target._replace(dtype=torch.float32) if any_target.dtype == torch.float64 else any_target
    _check(target, _inputs(target), Causal("end"), name, EVERYTHING)


def _ints(device, *values):
    return torch.tensor(values, device=device)


PATTERNS = {
    "dense": ((150,), lambda device: None),
    "window": ((150,), lambda device: Window(20, 3)),
    "map": ((13, 11), lambda device: Neighborhood((3, 5), dilation=(2, 1))),
    "packed": ((150,), lambda device: Packed(_ints(device, 0, 9, 9, 80, 141)) & Causal()),
    "lengths": ((150,), lambda device: Lengths(_ints(device, 77), _ints(device, 130)) & (Causal("end") | Prefix(9))),
    "blocks": ((150,), lambda device: Blocks(torch.eye(3, device=device).bool().flip(0), 64)),
}


@pytest.mark.parametrize("name", ["learned", "gated"])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_with_every_kind_of_pattern(target, pattern, name, request):
    slow_in_the_interpreter(target, request)
    tokens, make = PATTERNS[pattern]
    inputs = target.inputs(tokens, batch=1, heads=1 if target.is_interpreted else 4, kv_heads=1, dim=64)
    _check(target, inputs, make(target.device), name, "table")


@pytest.mark.parametrize("name", ["timed", "graph"])
def test_decoding(target, name, request):
    slow_in_the_interpreter(target, request, name != "graph")
    inputs = target.inputs((2,), (530,), heads=2, kv_heads=1, dim=64)
    assert target.backend == "eager" or "decoding" in foveal.explain(*inputs, backend=target.backend).kernel
    _check(target, inputs, Causal("end"), name, backward=False)


@pytest.mark.parametrize("name", ["timed", "graph"])
def test_new_lengths_share_a_plan_and_its_checks(portable, name, request):
    slow_in_the_interpreter(portable, request)
    for tokens in 9, 12, 20, 17, 33:
        _check(portable, portable.inputs((tokens,), heads=1, dim=64), Causal(), name, wanted=["dq", "dk"])


def test_pages_and_the_largest_logit(target):
    skip_the_interpreter(target)
    query, key, value = inputs = target.inputs((70,), (96,), dim=64)
    table, lengths = torch.randperm(12, device=target.device).view(2, 6), _ints(target.device, 90, 71)
    pools = [t.view(12, 16, 2, 64)[table.flatten().argsort()] for t in (key, value)]
    options = {"score_mod": score_mod_named("timed", target, inputs), "pattern": Lengths(lengths)}
    got = foveal.attention(query, *pools, page_table=table, return_max=True, backend=target.backend, **options)
    floats = [each.float() for each in inputs]
    want = dense_attention(*floats, **options)[0], dense_attention(*floats, only_max=True, **options)
    torch.testing.assert_close(got, want, check_dtype=False, atol=4 * torch.finfo(target.dtype).eps + 1e-5, rtol=0)


def test_gradients_repeat_in_deterministic_mode(target, deterministic, request):
    slow_in_the_interpreter(target, request)
    inputs, results = _inputs(target), []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(_check(target, inputs, Causal("end"), "learned"))
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize("budget", [1, 20_000])
def test_however_eager_cuts_the_work(budget, monkeypatch):
    monkeypatch.setattr(steps, "_budget", lambda device: budget)
    inputs = CPU.inputs((7, 9), batch=3, heads=4, kv_heads=2, dim=8)
    _check(CPU, inputs, Neighborhood(3), "gated", "tensor sink")
    _check(CPU, inputs, Lengths(_ints("cpu", 5, 63, 20)), "timed", "extras")


def test_hidden_pairs_may_be_out_of_range_or_nan(target, request):
    slow_in_the_interpreter(target, request)
    inputs, table = target.inputs((45,), (80,), dim=64), torch.randn(9, device=target.device)
    mod = ScoreMod(lambda s, b, h, i, j, table: s * (i - j + 1).log().cos() + table[i - j] + 8 // (i - j + 1), (table,))
    compare(inputs, Window(8, 0, "start"), backend=target.backend, score_mod=mod)


@pytest.mark.parametrize(
    "function", [lambda t, i, j: t[i - j], lambda t, i, j: t[j - i - 1], lambda t, i, j: 1 // (i - j)]
)
def test_a_bad_index_or_divisor_fails(target, function):
    if target.device != "cpu":
        pytest.skip("an assertion ends the GPU's context: see test_a_bad_index_fails_an_assertion")
    inputs, table = target.inputs((20,), heads=1), torch.randn(8)
    with pytest.raises((IndexError, RuntimeError), match="score_mod reads a tensor at an index that is out of range"):
        foveal.attention(
            *inputs, Window(8, 0), backend=target.backend, score_mod=lambda s, b, h, i, j: function(table, i, j)
        )


@pytest.mark.parametrize("shape", [(0, 5, 5), (2, 0, 5), (2, 5, 0)])
def test_empty_calls(target, shape):
    inputs = target.inputs(shape[1:2], shape[2:], batch=shape[0])
    _check(target, inputs, None, "timed", "sink", wanted=["dsink"])


def _sorted(s, b, h, i, j, places):
    return s * (places[i] - places[j]).sort().values[h].exp()


def test_a_function_that_no_kernel_can_run_warns_once(native, recwarn):
    inputs = native.inputs((40,))
    mod = ScoreMod(_sorted, (torch.randn(40, 3, device=native.device) / 3,))
    for _ in range(2):
        compare(inputs, Causal(), score_mod=mod, sink=native.randn(2), bias=native.randn(40, 40))
    assert ["aten.sort" in str(each.message) for each in recwarn if "foveal" in str(each.message)] == [True]


def test_it_raises_for_a_named_backend(portable):
    mod = ScoreMod(_sorted, (torch.randn(9, 3, device=portable.device),))
    with pytest.raises(UnsupportedError, match=r"portable.*aten\.sort"):
        foveal.attention(*portable.inputs((9,)), score_mod=mod, backend="portable")


@pytest.mark.parametrize(
    ("score_mod", "error", "message"),
    [
        (torch.ones(3), TypeError, "score_mod must be a function.*Tensor"),
        (lambda s, b, h, i, j: None, TypeError, "score_mod must return a tensor or a number, got NoneType"),
        (lambda s, b, h, i, j: torch.ones(3) * s, ValueError, r"score_mod must return one number.*\(3,\)"),
        (lambda s, b, h, i, j: s if i > j else -s, ValueError, "score_mod must take one pair.*control flow"),
        (lambda s, b, h, i, j: s + int(i), ValueError, "score_mod must take one pair.*item"),
        (lambda s, b, h, i, j: s + torch.ones(3, device="meta")[h], ValueError, "score_mod captures.*device"),
        (lambda b, h, i, j: i > j, TypeError, "takes 4 positional arguments"),
    ],
)
def test_errors(score_mod, error, message):
    with pytest.raises(error, match=message):
        foveal.attention(*CPU.inputs((5,)), score_mod=score_mod)


@pytest.mark.parametrize("half", [on("portable", "cpu", "float16"), on("hopper", "cuda", "bfloat16")])
def test_what_a_rows_scores_share_cancels_in_a_captured_gradient(half):
    """The keys lie far away, which multiplies any rounding of the deltas in the slope's gradient."""
    inputs, grad = half.inputs((140,), (9,), heads=1, dim=16), half.randn(1, 140, 1, 16)

    def slopes_gradient(tensors, backend):
        slope = torch.full((), 2.0**-12, device=half.device, requires_grad=True)
        out = foveal.attention(*tensors, score_mod=lambda s, b, h, i, j: s + slope * (j - 1000), backend=backend)
        return torch.autograd.grad(out, slope, grad.to(out).expand_as(out))[0]

    exact = slopes_gradient([each.double() for each in inputs], "eager")
    torch.testing.assert_close(slopes_gradient(inputs, half.backend), exact, rtol=0, atol=0.1)
