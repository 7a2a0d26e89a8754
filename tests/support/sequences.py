"""Inputs for `Packed` and `Lengths`, with each token's sequence."""

import itertools

import torch

import foveal
from foveal import Lengths, Packed
from tests.support.reference import differentiable, substituted


def offsets_of(counts, device="cpu"):
    return torch.tensor([0, *itertools.accumulate(counts)], device=device)


def Shifted(key_lengths, query_lengths, key_starts, query_starts):
    """`Lengths` with padding on both sides, as a kind of its own."""
    return Lengths(key_lengths, query_lengths, key_starts=key_starts, query_starts=query_starts)


def make_sequences(target, kind, queries, keys, **sizes):
    """Inputs with padding after the longest or last sequence, the pattern, and each token's sequence, or -1."""
    owners, starts = [], []
    for counts, first in (queries, 1), (keys, 2):
        width = max(counts) + 3
        spare = [(width - count) * (kind is Shifted) for count in counts]
        starts.append([(0, room, room * 2 // 3)[(n + first) % 3] for n, room in enumerate(spare)])
        if kind is Packed:
            owners.append([[n for n, count in enumerate(counts) for _ in range(count)] + [-1] * 3])
        else:
            runs = enumerate(zip(starts[-1], counts, strict=True))
            owners.append([[-1] * start + [n] * count + [-1] * (width - start - count) for n, (start, count) in runs])
    owners = [torch.tensor(each, device=target.device) for each in owners]
    inputs = target.inputs(owners[0].shape[1:], owners[1].shape[1:], batch=len(owners[0]), **sizes)
    if kind is Packed:
        return inputs, Packed(offsets_of(queries, target.device), offsets_of(keys, target.device)), owners
    numbers = (keys, queries) if kind is Lengths else (keys, queries, *starts[::-1])
    return inputs, kind(*(torch.tensor(each, device=target.device) for each in numbers)), owners


def results(inputs, pattern, options, grads, backend="eager"):
    """The output, the lse and the gradients by name, with the same dropout at every call."""
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in differentiable(inputs, options).items()}
    inputs, options = substituted(options, leaves)
    torch.manual_seed(0)
    out, lse = foveal.attention(*inputs, pattern, return_lse=True, backend=backend, **options)
    gradients = torch.autograd.grad((out, lse), list(leaves.values()), grads)
    return {"out": out, "lse": lse, **dict(zip(leaves, gradients, strict=True))}
