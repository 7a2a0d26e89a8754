"""Seeded random functions give what `torch.vmap` gives, in PyTorch's operations and as a kernel's source."""

import functools
import random

import pytest
import torch

from foveal._core.tracing import Program, Signature, parse, trace
from foveal._core.tracing.evaluation import Evaluation
from tests.support.random_functions import SIZES, captured, function_of, random_source

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")
SIGNATURE = Signature("fn", torch.float32, True)


class Case:
    """A random function, its program, and its values on all pairs by `torch.vmap`."""

    def __init__(self, seed, device):
        chooser, self.tensors = random.Random(seed), captured(device)
        self.source = random_source(chooser, chooser.choice("ffn"), chooser.choice([1, 2, 3, 3]))
        function = function_of(self.source, self.tensors)
        text, self.captured = trace(function, SIGNATURE, torch.device(device))
        self.program = parse(text)
        assert isinstance(self.program, Program), (self.source, self.program.obstacle)
        self.scores = torch.randn(SIZES, device=device, requires_grad=True)
        self.indices = torch.meshgrid(*(torch.arange(size, device=device) for size in SIZES), indexing="ij")
        want = torch.vmap(function)(*(each.flatten() for each in (self.scores, *self.indices)))
        self.want = want.float().view(SIZES) + 0 * self.scores
        self.slope = torch.autograd.grad(self.want.sum(), self.scores, retain_graph=True)[0]

    def check(self, got, want, tolerance=2e-5):
        torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, msg=lambda text: f"{self.source}\n{text}")


def _seeds(count, usual):
    return [pytest.param(n, marks=() if n < usual else pytest.mark.thorough) for n in range(count)]


@pytest.mark.parametrize("batch", _seeds(30, 2))
def test_values_and_derivatives(batch):
    for seed in range(50 * batch, 50 * batch + 50):
        case = Case(seed, "cpu")
        program, weights = case.program, torch.rand(SIZES)
        values = Evaluation(program, (case.scores.detach(), *case.indices), [each.detach() for each in case.captured])
        case.check(values[program.result].expand(SIZES), case.want)
        case.check(values[program.slope].expand(SIZES), case.slope)
        values.check("fn")
        total = 0 * case.scores.sum()  # What the function computes of captured tensors alone is autograd's.
        for number, tensor in enumerate(case.captured):
            if tensor.is_floating_point():
                values.add_gradient(number, grad := torch.zeros(tensor.shape), weights, weights == 0)
                total = total + (grad * tensor).sum()
        leaves = [each for each in case.tensors.values() if each.requires_grad]
        both = (
            torch.autograd.grad(each, leaves, materialize_grads=True) for each in (total, (case.want * weights).sum())
        )
        for got, want in zip(*both, strict=True):
            case.check(got / want.abs().max().clamp_min(1), want / want.abs().max().clamp_min(1), 2e-4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
@pytest.mark.parametrize("batch", _seeds(30, 1))
def test_the_source_of_kernels(device, batch, monkeypatch):
    """Odd seeds take the forms for half precision."""
    from foveal._core.kernels.common import function_math
    from tests.support.function_kernel import exact_in_place_of_approximate, run_source

    if device == "cpu":
        monkeypatch.setattr(function_math, "approximate", exact_in_place_of_approximate)
    count = 50 if device == "cpu" else 4  # Each is a kernel to compile.
    for seed in range(50 * batch, 50 * batch + count):
        case = Case(seed, device)
        tensors, tolerance = [each.detach() for each in case.captured], 1e-2 if seed % 2 and device != "cpu" else 2e-5
        result, slope = run_source(case.program, case.scores.detach(), tensors, rough=bool(seed % 2))
        case.check(result, case.want, tolerance)
        case.check(slope, case.slope, tolerance)


@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
def test_the_rough_erf_keeps_its_bounds(device, monkeypatch):
    from foveal._core.kernels.common import function_math
    from tests.support.function_kernel import exact_in_place_of_approximate, run_source

    if device == "cpu":
        monkeypatch.setattr(function_math, "approximate", exact_in_place_of_approximate)
    ends = torch.tensor([0, 1e-30, 1e-10, 10, 1e4, 1e30, torch.inf, torch.nan])
    sizes = torch.cat([ends, torch.logspace(-4, 0, 248), torch.linspace(0, 5, 256)])
    scores = torch.cat([sizes, -sizes]).view(1, 1, 32, 32).to(device)
    program = parse(trace(lambda s, b, h, i, j: s.erf(), SIGNATURE, scores.device)[0])
    got, want = run_source(program, scores, [], rough=True)[0].double(), scores.double().erf()
    torch.testing.assert_close(got, want, rtol=0, atol=2e-6, equal_nan=True)
    torch.testing.assert_close(got, want, rtol=5e-5, atol=0, equal_nan=True)
    assert torch.equal(got[scores.abs() >= 4], scores[scores.abs() >= 4].sign().double())


def _random_bounded(chooser, kind, depth):
    """An expression of the operations that have a rule for intervals."""
    leaves = {
        "n": ["i", "j", "i - j", "j - i", "3", "small[j].long()", "ids[b, i] // 9", "i // 4"],
        "c": ["flags[j]", "i > j"],
    }
    forms = {
        "n": "{n} + {n}; {n} - {n}; abs({n} + h); torch.minimum({n} + h, {n} + b); ({n} + h).clamp(min=1); {n} % 3",
        "c": "{n} + h < {n}; {n} + h <= {n}; {n} + b > {n}; {n} + b >= {n}; "
        "{n} + b == {n}; {n} + b != {n}; ~{c}; {c} & {c}; {c} | {c}",
    }
    first, *others = chooser.choice(forms[kind].split("; ") if depth else leaves[kind]).split("{")
    return f"({first}{''.join(_random_bounded(chooser, each[0], depth - 1) + each[2:] for each in others)})"


@pytest.mark.parametrize("batch", _seeds(20, 1))
def test_a_verdict_on_a_box_holds_for_its_pairs(device, batch):
    from tests.support.function_kernel import judge_boxes

    tensors, settled, indices = captured(device), 0, (torch.arange(size, device=device) for size in SIZES[2:])
    pairs, plane = torch.cartesian_prod(*indices).unbind(1), torch.tensor([1, 2], device=device).unbind()
    for seed in range(10 * batch, 10 * batch + (10 if device == "cpu" else 3)):
        chooser = random.Random(seed)
        source = _random_bounded(chooser, "c", chooser.randint(1, 3)) if seed % 4 else random_source(chooser, "c", 2)
        mask_mod = functools.partial(function_of(source, tensors), torch.ones((), device=device))
        text, held = trace(mask_mod, Signature("fn", None), torch.device(device))
        every, some = judge_boxes(parse(text), [each.detach() for each in held] or [tensors["ids"]])
        boxes = torch.vmap(functools.partial(mask_mod, *plane))(*pairs).view(4, 2, 8, 2)
        assert (every <= boxes.all((1, 3))).all(), source
        assert (boxes.any((1, 3)) <= some).all(), source
        settled += (every == some).sum()
    assert settled > 0
