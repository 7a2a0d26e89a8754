"""What a function may do with Python, and that nothing of it is stale or reaches a kernel's source."""

import functools
import threading

import numpy as np
import pytest
import torch
from torch.nn import functional

import foveal
from foveal._core.ops.functions import with_score_mod
from foveal._core.tracing import Program, Signature, parse, trace
from foveal._core.tracing.evaluation import Evaluation
from tests.support.reference import dense_attention

CPU, SIGNATURE = torch.device("cpu"), Signature("fn", torch.float32, True)
X = torch.randn(2, 6, 2, 8, generator=torch.Generator().manual_seed(0))
FACTOR = 1.0


def _same(function, x=X):
    torch.testing.assert_close(
        foveal.attention(x, x, x, score_mod=function), dense_attention(x, x, x, score_mod=function)[0]
    )


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.factor, self.table = 1, torch.nn.Embedding(6, 2)

    def forward(self, s, b, h, i, j):
        return s * self.factor + self.table((i - j).abs())[h]


def test_no_python_value_is_stale(monkeypatch):
    layer, options, number = Layer(), {"shift": 0}, 2

    def function(s, b, h, i, j):
        return layer(s, b, h, i, j) * FACTOR + (j + options["shift"]) % number * layer.table.weight[0, 0].item()

    _same(function)
    changes = (
        lambda: monkeypatch.setitem(globals(), "FACTOR", -0.5),
        lambda: options.update(shift=1),
        lambda: setattr(layer, "factor", 2.5),
        lambda: setattr(layer, "table", torch.nn.Embedding(9, 3)),
        lambda: layer.table.weight.detach().mul_(2),
        lambda: layer.half(),
    )
    for change in changes:
        change()
        _same(function)
    number = 3
    _same(function)


def test_numbers_that_compare_equal_are_told_apart():
    for number in 0, False, 0.0, -0.0, 1, True, 1.0:
        text, _ = trace(
            lambda s, b, h, i, j, n=number: (1 / (i * n)).clamp(-1, 1) + (i > 0) * n * 2**30 * 4, SIGNATURE, CPU
        )
        i, program = torch.tensor(3), parse(text)
        want = (1 / (i * number)).clamp(-1, 1) + (i > 0) * number * 2**30 * 4
        assert Evaluation(program, (None, i, i, i, i), [])[program.result] == want


@pytest.mark.parametrize("pick", [torch.sum, torch.median], ids=["lowered", "replayed"])
def test_backward_keeps_the_values_of_forward(pick):
    def function(s, b, h, i, j):
        return pick(torch.stack([s, 2 * s, s.cos()])) * factor

    x, factor = X.clone().requires_grad_(), 2.0
    outs = (
        foveal.attention(x, x, x, score_mod=function, backend="eager"),
        dense_attention(x, x, x, score_mod=function)[0],
    )
    factor = 5.0
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), x) for out in outs))


def _in_place(s, b, h, i, j):
    first, second = i - j, i - j
    first *= 2
    alias = second
    alias.clamp_(min=-1)
    h //= 2
    return s + first + second + h


def _adds_to_zeros(s, b, h, i, j):
    total = torch.zeros_like(s)
    total += s
    total -= i.to(s.device).to(s.dtype) * j.new_ones(())
    return total


def _halves_a_weight(s, b, h, i, j):
    weight = torch.ones(())
    for distance in range(3):
        s = s + weight * (i - j == distance)
        weight *= 0.5
    return s


def _without_grad(s, b, h, i, j):
    with torch.no_grad():
        gate = s.sigmoid()
    return s * gate


class Reversed(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, factor):
        return x.tanh()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)
        ctx.factor = inputs[1]

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0] * ctx.factor, None


PLACES = torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(1))
FUNCTIONS = {
    "in place": _in_place,
    "adds to zeros": _adds_to_zeros,
    "halves a weight": _halves_a_weight,
    "inplace flag": lambda s, b, h, i, j: functional.relu(s / 2, inplace=True) + s / 2,
    "functional in place": lambda s, b, h, i, j: functional.leaky_relu_(s / 3) + s / 3,
    "copied": lambda s, b, h, i, j: (s / 4).copy_(s * j / 8) + s / 4,
    "as_tensor": lambda s, b, h, i, j: s * torch.as_tensor(j, dtype=torch.float32),
    "buckets": lambda s, b, h, i, j: s * torch.bucketize(j - i, torch.tensor([-2, 0, 2])),
    "unravelled": lambda s, b, h, i, j: s * torch.unravel_index(j, (2, 3))[1],
    "p-norm": lambda s, b, h, i, j: (s * PLACES[b, j]).norm(1.5),
    "without grad": _without_grad,
    "own derivative": lambda s, b, h, i, j: Reversed.apply(s, -2.0),
    "other derivative": lambda s, b, h, i, j: Reversed.apply(s, 3.0),
    "number": lambda s, b, h, i, j: 1.5,
    "new tensor": lambda s, b, h, i, j: s * s.new_tensor([0.5, 2.0])[h],
    "gathered": lambda s, b, h, i, j: s * PLACES[b, j, [3, 0]].prod() + PLACES[b, i].gather(0, h[None])[0],
    "integers": lambda s, b, h, i, j: j - i,
    "partial": functools.partial(lambda places, s, b, h, i, j: s + sum(places[b][i] * places[b][j].flip(0)), PLACES),
    "views": lambda s, b, h, i, j: s + PLACES[b, ..., None][j].view(2, 2).T[h, -1] * PLACES.mT[b, 1:3, i].prod(),
    "half precision": lambda s, b, h, i, j: s + PLACES.bfloat16()[b, j, 0] * 3.25 + 0.1,
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_python_and_autograd_in_a_function(name):
    function, x = FUNCTIONS[name], X.clone().requires_grad_()
    assert isinstance(parse(trace(function, SIGNATURE, CPU)[0]), Program)
    for _ in range(2):
        outs = foveal.attention(x, x, x, score_mod=function), dense_attention(x, x, x, score_mod=function)[0]
        torch.testing.assert_close(*((out, *torch.autograd.grad(out.square().sum(), x)) for out in outs))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_changes_no_other_function(mode):
    with mode():
        _same(lambda s, b, h, i, j: functional.relu(s, inplace=True))
        _same(lambda s, b, h, i, j: s * 7)
        _same(_halves_a_weight)
        assert not torch.is_grad_enabled()


@pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:foveal. score_mod runs under")
@pytest.mark.parametrize(
    "function",
    [
        lambda s, b, h, i, j: s + PLACES.take(j),
        lambda s, b, h, i, j: s + torch.exp(1j * j).real,
        lambda s, b, h, i, j: s + torch.linalg.inv(PLACES[b, j].view(2, 2) + 9 * torch.eye(2)).flatten()[h],
    ],
    ids=["an index in a decomposition", "complex", "other strides"],
)
def test_rarer_operations(function):
    with torch.no_grad():
        _same(function)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda s, b, h, i, j: s * torch.equal(i, j), "data-dependent"),
        (lambda s, b, h, i, j: s * [1.0, 2.0][h], "tensors in place of lists"),
        (lambda s, b, h, i, j: torch.zeros(()).add_(s), "a tensor that all pairs share"),
        (lambda s, b, h, i, j: s + np.arange(6.0)[j], "NumPy"),
        (lambda s, b, h, i, j: (s * np.arange(6.0)).sum(), "NumPy"),
        (lambda s, b, h, i, j: functional.dropout(s), "the random aten"),
    ],
)
def test_what_has_no_meaning_for_many_pairs_raises(function, message):
    with pytest.raises(ValueError, match=f"score_mod must take one pair.*{message}"):
        foveal.attention(X, X, X, score_mod=function)


@pytest.mark.parametrize("is_recorded", [False, True])
def test_the_identity_costs_a_kernel_nothing(is_recorded):
    with torch.set_grad_enabled(is_recorded):
        assert with_score_mod(None, lambda s, b, h, i, j: s + 0, (X,), None) is None


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_anomaly_mode():
    with torch.autograd.detect_anomaly():
        _same(lambda s, b, h, i, j: s.exp())


def test_threads_trace_side_by_side():
    tables, results = torch.randn(4, 6, 6), {}

    def attend(number):
        table = tables[number]
        results[number] = foveal.attention(X, X, X, score_mod=lambda s, b, h, i, j: s + table[i, j] * number)

    threads = [threading.Thread(target=attend, args=(number,)) for number in range(4)]
    for step in threading.Thread.start, threading.Thread.join:
        list(map(step, threads))
    for number in range(4):
        torch.testing.assert_close(results[number], foveal.attention(X, X, X, bias=tables[number] * number))


def test_new_values_and_lengths_share_one_source():
    from foveal._core.kernels.common.function_source import Setting, score_source

    def source(factor, shift, tokens):
        table = torch.randn(tokens)
        text, _ = trace(lambda s, b, h, i, j: s * factor + table[j] * (i + shift), SIGNATURE, CPU)
        return score_source(parse(text), Setting((2, 2, tokens, tokens), ((tokens,),), True, True), True)

    assert source(0.5, 7, 100) == source(-3.0, 90, 4000)


def test_names_stay_out_of_the_text():
    def function(s, b, h, i, j):
        return s + 1

    function.__name__ = function.__qualname__ = "x'''\nimport os"
    assert trace(function, SIGNATURE, CPU) == trace(lambda s, b, h, i, j: s + 1, SIGNATURE, CPU)


@pytest.mark.parametrize(
    "text", ["", "exec/f32//;0", "constant/f32//os.getcwd();0", "argument/f32//0;neg/f32/1/;1", "argument/f32//0;3"]
)
def test_a_stored_text_holds_only_numbers_and_known_words(text):
    with pytest.raises(ValueError, match="a traced function cannot be read"):
        parse(text)
