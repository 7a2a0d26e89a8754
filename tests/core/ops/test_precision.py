"""The `precision` option: its checks, and what holds whichever kernel runs."""

import pickle

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import foveal
from foveal import Causal, Lengths, Neighborhood


def tensors(**options):
    torch.manual_seed(0)
    return [torch.randn(2, 12, heads, 8, **options) for heads in (4, 2, 2)]


def in_8_bits(*arguments, **options):
    return foveal.attention(*arguments, precision="8bit", **options)


@pytest.mark.parametrize("function", [foveal.attention, foveal.explain])
@pytest.mark.parametrize(("precision", "error"), [("fp8", ValueError), (8, TypeError), (torch.int8, TypeError)])
def test_a_wrong_precision(function, precision, error):
    with pytest.raises(error, match=f"precision must be None or '8bit', got {precision!r}"):
        function(*tensors(), precision=precision)
    with pytest.raises(error, match="precision must be"):
        foveal.nn.Attention(8, 2, precision=precision)


@pytest.mark.parametrize("pattern", [None, Neighborhood(5), Lengths(torch.tensor([7, 12])) & Causal()])
@pytest.mark.parametrize("options", [{}, {"return_max": True}, {"return_max": True, "sink": torch.zeros(4)}])
def test_a_backend_without_the_kernel_computes_in_full(pattern, options):
    got, want = (attend(*tensors(), pattern, return_lse=True, **options) for attend in (in_8_bits, foveal.attention))
    assert all(map(torch.equal, got, want))
    assert foveal.explain(*tensors(), pattern, precision="8bit", **options).kernel == "eager"


def test_a_needed_gradient_raises():
    sink, query = torch.zeros(4, requires_grad=True), tensors()[0]
    exported = torch.export.export(foveal.nn.Attention(8, 2, precision="8bit").requires_grad_(False), (query[0],))
    for call in (
        lambda: in_8_bits(*tensors(requires_grad=True)),
        lambda: in_8_bits(*tensors(requires_grad=True), return_max=True),
        lambda: in_8_bits(*tensors(), sink=sink),
        lambda: in_8_bits(*tensors(), score_mod=lambda score, b, h, i, j: score + sink[h]),
        lambda: torch.func.grad(lambda x: in_8_bits(x, x, x).sum())(query),
        lambda: exported.module()(query[0].clone().requires_grad_()),
    ):
        with pytest.raises(NotImplementedError, match="precision='8bit' has no gradients"):
            call()
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(lambda x: in_8_bits(x, x, x), (query,), (query,))
    with torch.no_grad():
        assert not in_8_bits(*tensors(requires_grad=True), sink=sink).requires_grad


def test_the_operator():
    inputs, want = tensors(), foveal.attention(*tensors(), Causal())
    compiled = torch.compile(in_8_bits, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs, Causal()), want)
    torch.testing.assert_close(torch.vmap(in_8_bits, (0, 0, 0, None))(*(x[None] for x in inputs), Causal())[0], want)
    with FlopCounterMode(display=False) as counter:
        in_8_bits(*inputs)
    assert counter.get_flop_counts()["Global"] == {torch.ops.foveal.attention_8bit: 4 * 2 * 4 * 12 * 12 * 8}
    call = *inputs, [], *foveal._core.patterns.encode(Causal()), None, None, "", None, 0.0
    torch.library.opcheck(torch.ops.foveal.attention_8bit, call)


def test_the_module():
    module = pickle.loads(pickle.dumps(foveal.nn.Attention(8, 2, precision="8bit")))
    assert "precision=8bit" in repr(module)
    with torch.no_grad():
        program = torch.export.export(module, (torch.randn(1, 5, 8),))
    assert torch.ops.foveal.attention_8bit.default in [node.target for node in program.graph.nodes]
