"""FlashAttention's arithmetic in float64, one sequence at a time. It shares no code with foveal."""

import itertools
import math

import torch


def attend(q, k, v, scale=None, causal=False, window=(-1, -1), softcap=0.0, slopes=None, chunk=0, qv=None, kept=None):
    """The `[tokens, heads, dim]` output of one sequence, and its `[heads, tokens]` lse, -inf for an empty row.

    `kept` multiplies the `[heads, queries, keys]` weights.
    """
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1) for x in (q, k, v))
    scores, dims = q @ k.mT, q.shape[-1]
    if qv is not None:
        scores, dims = scores + qv.double().transpose(0, 1) @ v.mT, dims + v.shape[-1]
    scores = scores * (dims**-0.5 if scale is None else scale)
    if softcap > 0:
        scores = softcap * (scores / softcap).tanh()
    j = torch.arange(k.shape[1], device=q.device)
    p = torch.arange(q.shape[1], device=q.device)[:, None] + k.shape[1] - q.shape[1]
    if slopes is not None:
        scores = scores - slopes.double()[:, None, None] * (p - j).abs()
    left, right = window[0], 0 if causal else window[1]
    visible = ((j >= p - left) | (left < 0)) & ((j <= p + right) | (right < 0))
    if chunk:
        visible &= j // chunk == p // chunk
    scores = scores.masked_fill(~visible, -math.inf)
    weights = scores.masked_fill(~visible.any(-1, keepdim=True), 0).softmax(-1) * visible
    return ((weights if kept is None else weights * kept) @ v).transpose(0, 1), scores.detach().logsumexp(-1)


def batched(q, k, v, **options):
    """The same for each batch entry. `k` and `v` may be lists."""
    results = [attend(q[b], k[b], v[b], **_of_sequence(options, b)) for b in range(len(q))]
    return [torch.stack(each) for each in zip(*results, strict=True)]


def packed(q, k, v, **options):
    """The same for lists of sequences, whose results are laid end to end."""
    outs, lses = zip(*(attend(q[b], k[b], v[b], **_of_sequence(options, b)) for b in range(len(q))), strict=True)
    return torch.cat(outs), torch.cat(lses, 1)


def _of_sequence(options, b):
    def is_listed(name, value):
        return value is not None and (name in ("qv", "kept") or (name == "slopes" and value.ndim == 2))

    return {name: value[b] if is_listed(name, value) else value for name, value in options.items()}


def offsets(lengths, device="cpu"):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def tables(rows, pairs, dtype=torch.float32, device="cpu"):
    angles = torch.rand(rows, pairs, device=device) * 2 * math.pi
    return angles.cos().to(dtype), angles.sin().to(dtype)


def rotated(x, cos, sin, positions, interleaved):
    """`[tokens, heads, dim]` at a list of positions, as products of complex numbers."""
    pairs, out = cos.shape[1], x.double().clone()
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    turns = torch.complex(cos.double(), sin.double())[list(positions)][:, None]
    turned = torch.complex(x.double()[..., first], x.double()[..., second]) * turns
    out[..., first], out[..., second] = turned.real, turned.imag
    return out


def assert_close(actual, expected):
    """Within a few roundings of `actual`'s dtype, for numbers near 1."""
    tolerance = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}[actual.dtype]
    torch.testing.assert_close(actual.double(), expected.double(), atol=tolerance, rtol=tolerance)


def assert_same_gradients(actual, expected, inputs):
    grad = torch.randn_like(actual)
    got, want = torch.autograd.grad(actual, inputs, grad), torch.autograd.grad(expected, inputs, grad.double())
    for pair in zip(got, want, strict=True):
        assert_close(*pair)
