"""Morphological attention as it is defined, over all pairs and in the inputs' dtype."""

import functools

import torch
from torch.nn.functional import hardtanh

import foveal
from tests.support.reference import dense_mask
from tests.support.unfused_reference import hold, results

AGGREGATES = ("softmax", "dilation", "erosion")
PROJECTIONS = {"sigmoid": torch.sigmoid, "hardtanh": lambda z: (hardtanh(z) + 1) / 2, "identity": lambda z: z}


def aggregated(scores, values, visible, aggregate, tau):
    """From `[batch, heads, queries, keys]` scores and `[batch, tokens, heads, dim]` values. `tau` is per head."""
    sees, values = visible.any(-1, keepdim=True), values.transpose(1, 2)
    hidden = ~visible & sees
    if aggregate == "softmax":
        out = scores.masked_fill(hidden, -torch.inf).softmax(-1) @ values
    else:
        sign, tau = (1 if aggregate == "dilation" else -1), tau.view(-1, 1, 1)  # Its gradient would overflow float16.
        terms = ((scores[..., None] + sign * values[:, :, None]) / tau[..., None]).to(values.dtype)
        out = (sign * tau * terms.masked_fill(hidden[..., None], -torch.inf).logsumexp(-2)).to(values.dtype)
    return out.masked_fill(~sees, 0).transpose(1, 2)


def definition(x, w_phi, gate_q, gate_k, w_v, tau=None, *, pattern, scale=1.0, projection="sigmoid", aggregate):
    tokens, heads, flat = tuple(x.shape[1:-1]), len(gate_q), x.flatten(1, -2)
    phi = PROJECTIONS[projection](flat @ w_phi).unflatten(-1, gate_q.shape).transpose(1, 2)
    weighted = phi * (gate_q * gate_k).to(x.dtype)[:, None]
    sizes = weighted.sum(-1, keepdim=True)
    scores = -scale * (sizes + sizes.mT - 2 * weighted @ phi.mT)
    visible = dense_mask(pattern, tokens, tokens, len(x), heads, x.device)
    values = (flat @ w_v).unflatten(-1, (heads, x.shape[-1] // heads))
    return aggregated(scores, values, visible, aggregate, tau).reshape(x.shape)


def fused(*tensors, pattern=None, **options):
    """With `definition`'s arguments."""
    return foveal.morphological_attention(
        *tensors[:5], pattern, **dict(zip(["tau"], tensors[5:], strict=False)), **options
    )


def operands(target, tokens, *, aggregate="dilation", batch=2, dim=12, cube_dim=5, taus=(0.7, 0.07)):
    """The same on every device. By default the first head is warm and the second cold."""
    heads = len(taus)
    weights = [torch.randn(dim, width) * dim**-0.5 for width in (heads * cube_dim, dim)]
    tensors = [torch.randn(batch, *tokens, dim), weights[0], *(torch.randn(2, heads, cube_dim) * 0.5 + 1), weights[1]]
    tensors = [tensor.to(target.device, target.dtype) for tensor in tensors]
    tau = torch.tensor(taus, device=target.device, dtype=torch.promote_types(target.dtype, torch.float32))
    return tensors if aggregate == "softmax" else [*tensors, tau]


def held(function, plain, inputs, grads):
    """As `hold`, but float64 has nothing finer to measure errors by. It must agree far beyond float32's digits."""
    if inputs[0].dtype != torch.float64:
        return hold(function, plain, inputs, grads)
    got = results(function, inputs, grads)
    torch.testing.assert_close(got, results(plain, inputs, grads), atol=1e-9, rtol=1e-9)
    return got


def compare(tensors, pattern=None, *, call=fused, **options):
    """Holds the output and all gradients to the definition, and returns them."""
    plain = functools.partial(definition, pattern=pattern, **options)
    grad = torch.randn(tensors[0].shape).to(tensors[0])
    return held(functools.partial(call, pattern=pattern, **options), plain, tensors, [grad])
