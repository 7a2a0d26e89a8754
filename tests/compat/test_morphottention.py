"""morphottention's names, without its defects."""

import functools
import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import foveal
from tests.support.morphology_reference import compare, operands
from tests.support.paths import STORED
from tests.support.replacing import replaced


@pytest.fixture
def package():
    with replaced("morphottention") as package:
        yield package


def test_its_result_and_state_dict(native, package):
    stored = dict(np.load(STORED / "morphottention/one_head.npz"))
    scale, x, want = (torch.from_numpy(stored.pop(name)).to(native.device) for name in ("scale", "x", "out"))
    module = package.autograd.MorphoAttention(64, 1, 64, scale=scale.item(), device=native.device)
    module.load_state_dict({name: torch.from_numpy(array) for name, array in stored.items()})
    arguments = x, *module.parameters(), 1, 64, module.scale, False
    for out in (
        module(x),
        package.MorphoAttentionFunction.apply(*arguments),
        torch.ops.morphottention.forward(*arguments)[0],
    ):
        assert out.dtype == torch.float16
        assert (out - want).float().norm() <= 2 * 6e-4 * want.float().norm()


def test_a_new_module(package):
    module = package.MorphoAttention(96, 4, 16, causal=True, dtype=torch.float32)
    assert (module.dim, module.num_heads, module.cube_m, module.scale, module.causal) == (96, 4, 16, 1.0, True)
    assert module.W_phi.std().item() == pytest.approx(96**-0.5, rel=0.05)
    native, x = foveal.nn.MorphologicalAttention(96, 4, 16, foveal.Causal()), torch.randn(2, 5, 96)
    native.load_state_dict(module.state_dict())
    assert torch.equal(module(x), native(x))
    assert torch.equal(module.gate_q * module.gate_k, torch.ones(4, 16))


@pytest.mark.parametrize("causal", [False, True])
def test_gradients_at_any_width(native, package, causal):
    def call(*tensors, **_):
        return package.morpho_attention(*tensors, 2, 5, scale=0.7, causal=causal)

    tensors = operands(native, (9,), aggregate="softmax")
    compare(tensors, foveal.Causal() if causal else None, call=call, aggregate="softmax", scale=0.7)


@pytest.mark.parametrize("causal", [False, True])
def test_operators(native, package, causal):
    tensors = [tensor.float().requires_grad_() for tensor in operands(native, (9,), aggregate="softmax")]
    ops, options, (x, w_phi, gate_q, gate_k, _) = torch.ops.morphottention, (2, 5, 0.7, causal), tensors
    want, grad = package.MorphoAttentionFunction.apply(*tensors, *options), torch.randn_like(x)
    with torch.inference_mode(causal), torch.no_grad():
        out, lse = ops.forward(*tensors, *options)
        grads = ops.backward(grad, *tensors, out, lse, *options)
    assert_close([out, *grads], [want, *torch.autograd.grad(want, tensors, grad)])

    phi = (x @ w_phi).sigmoid().view(2, 9, 2, 5).transpose(1, 2)
    rows, columns = phi[:, :, :, None], phi[:, :, None]
    scores = -0.7 * ((gate_q * gate_k)[:, None, None] * (rows + columns - 2 * rows * columns)).sum(-1)
    powers = scores.exp().tril() if causal else scores.exp()
    assert_close(lse, powers.sum(-1).log().view(4, 9) / math.log(2))


def test_operators_trace(native, package):
    tensors, ops = operands(native, (9,), aggregate="softmax"), torch.ops.morphottention
    torch.library.opcheck(ops.forward.default, (*tensors, 2, 5, 0.7, True), test_utils=["test_faketensor"])

    class Theirs(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *tensors):
            out, lse = ops.forward(*tensors, 2, 5, 0.7, True)
            ctx.save_for_backward(*tensors, out, lse)
            return out

        @staticmethod
        def backward(ctx, grad):
            return tuple(ops.backward(grad, *ctx.saved_tensors, 2, 5, 0.7, True))

    compiled = torch.compile(Theirs.apply, fullgraph=True, backend="aot_eager")
    compare(tensors, foveal.Causal(), call=lambda *given, **_: compiled(*given), aggregate="softmax", scale=0.7)


def test_errors(native, package):
    x, *weights = operands(native, (9,), aggregate="softmax")
    call = functools.partial(package.morpho_attention, x, *weights)
    for bad, message in (
        (lambda: package.MorphoAttention(10, 4, 8), "num_heads must divide dim"),
        (lambda: call(3, 5), r"gate_q must be \[num_heads, cube_m\]"),
        (lambda: package.morpho_attention(x[0], *weights, 2, 5), "x must be"),
    ):
        with pytest.raises(ValueError, match=message):
            bad()
