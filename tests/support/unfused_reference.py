"""The unfused operations in plain PyTorch, and the tolerance rule of `reference`. Shares no code with foveal."""

import functools
import itertools
import math

import torch

import foveal


def _axis(length, size, stride, dilation, causal, edge):
    """Per query and slot: the key's coordinate, its place in a table, and whether the slot is masked."""
    rows = []
    for i in range(length):
        members = list(range(i % dilation, length, dilation))
        place = members.index(i)
        group = place - place % stride
        if causal:
            start = max(min(group + stride - 1, len(members) - 1) - size + 1, 0)
        else:
            start = min(group + stride // 2, len(members) - 1) - size // 2
            start = start if edge == "cut" else min(max(start, 0), len(members) - size)
        keys = [(t, min(max(t, 0), len(members) - 1)) for t in range(start, start + size)]
        rows.append([(members[key], t - place + size - 1, key != t or (causal and t > place)) for t, key in keys])
    return torch.tensor(rows)


def kernel_sizes(pattern, rank):
    return pattern.kernel_size if isinstance(pattern.kernel_size, tuple) else (pattern.kernel_size,) * rank


@functools.lru_cache(maxsize=2)
def slots(pattern, tokens, device):
    """`[queries, K]` each: the key's number, the entry of a flattened table, and the masked slots."""
    values = pattern.kernel_size, pattern.stride, pattern.dilation, pattern.causal, pattern.edge
    per_axis = [value if isinstance(value, tuple) else (value,) * len(tokens) for value in values]
    joined = torch.zeros(1, 1, 3, dtype=torch.long)
    for length, size, *rule in zip(tokens, *per_axis, strict=True):
        joined = (
            joined[:, None, :, None] * torch.tensor([length, 2 * size - 1, 1]) + _axis(length, size, *rule)[:, None]
        )
        joined = joined.flatten(2, 3).flatten(0, 1)
    keys, entries, masked = joined.to(device).unbind(-1)
    return keys, entries, masked > 0


def _unfolded(tensor, heads, keys):
    """`[batch, queries, heads, K, dim]`."""
    return tensor.flatten(1, -3).repeat_interleave(heads // max(tensor.shape[-2], 1), 2)[:, keys].transpose(2, 3)


def plain_scores(query, key, pattern, *, bias=()):
    keys, entries, masked = slots(pattern, tuple(query.shape[1:-2]), query.device)
    (count, width), heads = keys.shape, query.shape[-2]
    queries = torch.arange(count, device=query.device)[:, None]
    scores = (_unfolded(key, heads, keys) @ query.flatten(1, -3)[..., None])[..., 0].transpose(1, 2)
    for part in bias if isinstance(bias, tuple) else (bias,):
        if isinstance(part, foveal.RelativeBias):
            scores = scores + part.table.flatten(1)[:, entries]
        elif isinstance(part, foveal.Alibi):
            scores = scores - part.slopes[..., None, None] * (queries - keys).abs()
        else:
            scores = scores + part.expand(len(query), heads, count, count)[:, :, queries, keys]
    return scores.to(query.dtype).masked_fill(masked, -math.inf).transpose(1, 2).reshape(*query.shape[:-1], width)


def plain_apply(weights, value, pattern):
    keys, _, masked = slots(pattern, tuple(value.shape[1:-2]), value.device)
    rows = weights.to(value.dtype).flatten(1, -3).masked_fill(masked[:, None], 0)[..., None, :]
    return (rows @ _unfolded(value, weights.shape[-2], keys)).reshape(*weights.shape[:-1], value.shape[-1])


def results(function, inputs, grads):
    """The outputs, and the inputs' gradients."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    outputs = function(*leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    incoming = [grad.to(output.dtype) for grad, output in zip(grads, outputs, strict=True)]
    return [*(output.detach() for output in outputs), *torch.autograd.grad(outputs, leaves, incoming)]


def _largest(tensor):
    return tensor.abs().max().item() if tensor.numel() else 0.0


def hold(function, plain, inputs, grads):
    """Hold `function` to twice `plain`'s error against float64, plus rounding. Returns its results."""
    got, rough = results(function, inputs, grads), results(plain, inputs, grads)
    wanted = results(plain, [tensor.double() for tensor in inputs], grads)
    for place, result, other, want in zip(itertools.count(), got, rough, wanted):
        assert (result.shape, result.dtype) == (want.shape, other.dtype), place
        assert place >= len(grads) or result.is_contiguous()
        finite = want.isfinite()
        assert torch.equal(result[~finite].double(), want[~finite]), place
        error, plain_error = _largest((result - want)[finite]), _largest((other - want)[finite])
        sums = torch.promote_types(inputs[0].dtype, torch.float32)
        rounding = (torch.finfo(result.dtype).eps + 16 * torch.finfo(sums).eps) * max(_largest(want[finite]), 1)
        assert error <= 2 * plain_error + rounding, f"result {place}: {error:.3g}, against {plain_error:.3g}"
    return got
