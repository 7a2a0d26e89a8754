"""The dense reference and the one comparison routine. Nothing here shares code with foveal's patterns or planner."""

import functools
import math

import torch

import foveal


def _neighbors(length, size, stride, dilation, causal):
    """The neighborhood rule on one axis, one query at a time."""
    visible = torch.zeros(length, length, dtype=torch.bool)
    for i in range(length):
        members = list(range(i % dilation, length, dilation))
        place = members.index(i)
        group = place - place % stride
        if causal:
            last = min(group + stride - 1, len(members) - 1)
            seen = members[max(last - size + 1, 0) : place + 1]
        else:
            centre = min(group + stride // 2, len(members) - 1)
            start = min(max(centre - size // 2, 0), len(members) - size)
            seen = members[start : start + size]
        visible[i, seen] = True
    return visible


@functools.lru_cache(maxsize=1)
def visible_pairs(pattern, queries, keys):
    """A `[queries, keys]` mask from the pattern's public attributes."""
    rows, columns = math.prod(queries), math.prod(keys)
    if pattern is None:
        return torch.ones(rows, columns, dtype=torch.bool)
    if isinstance(pattern, foveal.Neighborhood):
        values = pattern.kernel_size, pattern.stride, pattern.dilation, pattern.causal
        per_axis = [value if isinstance(value, tuple) else (value,) * len(queries) for value in values]
        return functools.reduce(torch.kron, map(_neighbors, queries, *per_axis))
    left, right = (None, 0) if isinstance(pattern, foveal.Causal) else (pattern.left, pattern.right)
    position = torch.arange(rows, dtype=torch.float64) + (columns - rows if pattern.align == "end" else 0)
    ahead = torch.arange(columns) - position[:, None]
    return (ahead >= (-math.inf if left is None else -float(left))) & (
        ahead <= float(math.inf if right is None else right)
    )


def dense_attention(query, key, value, pattern=None, scale=None):
    """Plain PyTorch in the inputs' dtype. Returns the output and lse."""
    visible = visible_pairs(pattern, query.shape[1:-2], key.shape[1:-2]).to(query.device)
    q, k, v = (tensor.flatten(1, -3).transpose(1, 2) for tensor in (query, key, value))
    k, v = (tensor.repeat_interleave(q.shape[1] // max(tensor.shape[1], 1), 1) for tensor in (k, v))
    logits = q @ k.mT * (max(q.shape[-1], 1) ** -0.5 if scale is None else scale)
    blind = ~visible.any(-1, keepdim=True)
    logits = logits.masked_fill(~visible & ~blind, -math.inf)
    out = logits.softmax(-1).masked_fill(blind, 0) @ v
    lse = logits.to(torch.promote_types(q.dtype, torch.float32)).logsumexp(-1).masked_fill(blind[:, 0], -math.inf)
    return out.transpose(1, 2).reshape(*query.shape[:-1], v.shape[-1]), lse.transpose(1, 2).reshape(query.shape[:-1])


def _results(function, inputs, grads):
    leaves = [tensor.detach().requires_grad_(bool(grads)) for tensor in inputs]
    out, lse = function(*leaves)
    results = {"out": out.detach(), "lse": lse.detach()}
    if grads:
        outputs = (out, lse)[: len(grads)]
        incoming = [grad if grad.dtype == o.dtype else grad.to(o.dtype) for grad, o in zip(grads, outputs, strict=True)]
        results |= zip(("dq", "dk", "dv"), torch.autograd.grad(outputs, leaves, incoming), strict=True)
    return results


def _dense_results(function, inputs, grads):
    """One batch entry at a time where the logits are many."""
    if inputs[0][..., 0, :1].numel() < 2048 or len(inputs[0]) > 8:
        return _results(function, inputs, grads)
    entries = zip(*(tensor.split(1) for tensor in (*inputs, *grads)), strict=True)
    parts = [_results(function, entry[:3], entry[3:]) for entry in entries]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _largest(tensor):
    return tensor.abs().max().item() if tensor.numel() else 0.0


def compare(inputs, pattern=None, *, backend=None, scale=None, grad=None, through_lse=False, backward=True, call=None):
    """Hold foveal to twice plain PyTorch's error against float64, plus rounding. Returns foveal's results.

    Rounding is one unit in the last place of the dtype, and 16 of the dtype that sums are kept in, at the size of the
    largest result (at least 1, as results are sums of terms of that size).
    """
    query, _, value = inputs
    if grad is None:
        grad = torch.randn(*query.shape[:-1], value.shape[-1]).to(query)
    grads = [grad, torch.randn(query.shape[:-1]).to(query.device)][: backward * (1 + through_lse)]
    call = call or functools.partial(foveal.attention, pattern=pattern, scale=scale, return_lse=True, backend=backend)
    dense = functools.partial(dense_attention, pattern=pattern, scale=scale)
    got = _results(call, inputs, grads)
    plain = _dense_results(dense, inputs, grads)
    exact = _dense_results(dense, [tensor.double() for tensor in inputs], grads)

    sums = torch.promote_types(query.dtype, torch.float32)
    for name, want in exact.items():
        result = got[name]
        assert (result.shape, result.dtype) == (want.shape, sums if name == "lse" else query.dtype), name
        assert result.is_contiguous(), name
        finite = want.isfinite()
        assert torch.equal(result[~finite].double(), want[~finite]), name
        error = _largest((result - want)[finite])
        plain_error = _largest((plain[name] - want)[finite].nan_to_num(0, 0, 0))
        rounding = (torch.finfo(result.dtype).eps + 16 * torch.finfo(sums).eps) * max(_largest(want[finite]), 1)
        assert error <= 2 * plain_error + rounding, f"{name}: {error:.3g}, against {plain_error:.3g} for plain PyTorch"
    return got
