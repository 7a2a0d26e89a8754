"""Inputs for `Packed` and `Lengths`, with each token's sequence."""

import itertools

import torch

import foveal
from foveal import Lengths, Packed
from tests.support.reference import differentiable, substituted


def offsets_of(counts, device="cpu"):
    return torch.tensor([0, *itertools.accumulate(counts)], device=device)


def make_sequences(target, kind, queries, keys, **sizes):
    """Inputs with padding after the longest or last sequence, the pattern, and each token's sequence, or -1."""
    owners = []
    for counts in queries, keys:
        if kind is Packed:
            owners.append([[n for n, count in enumerate(counts) for _ in range(count)] + [-1] * 3])
        else:
            owners.append([[n] * count + [-1] * (max(counts) + 3 - count) for n, count in enumerate(counts)])
    owners = [torch.tensor(each, device=target.device) for each in owners]
    inputs = target.inputs(owners[0].shape[1:], owners[1].shape[1:], batch=len(owners[0]), **sizes)
    if kind is Packed:
        return inputs, Packed(offsets_of(queries, target.device), offsets_of(keys, target.device)), owners
    return inputs, Lengths(*(torch.tensor(counts, device=target.device) for counts in (keys, queries))), owners


def results(inputs, pattern, options, grads, backend="eager"):
    """The output, the lse and the gradients by name, with the same dropout at every call."""
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in differentiable(inputs, options).items()}
    inputs, options = substituted(options, leaves)
    torch.manual_seed(0)
    out, lse = foveal.attention(*inputs, pattern, return_lse=True, backend=backend, **options)
    gradients = torch.autograd.grad((out, lse), list(leaves.values()), grads)
    return {"out": out, "lse": lse, **dict(zip(leaves, gradients, strict=True))}
