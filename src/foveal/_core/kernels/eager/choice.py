"""Choosing an `Adaptive`'s blocks in PyTorch's operations."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...patterns.selection import pairs_at_once
from ...planning.choice import EMPTY, LARGEST_PRODUCT, SHARE_BITS, SHARED, WEIGHT_BITS, BlockChoice, Blocking
from ...planning.problem import lse_dtype

_NO_SEQUENCE = 2**31 - 1


def _reduce_blocks(values: Tensor, side: Blocking, reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
    """Reduce `[batch, x, y, z, ...]` to `[batch, blocks, ...]`, one axis after another."""
    for axis, (length, size) in enumerate(zip(side.tokens, side.block, strict=True), 1):
        if size > 1:
            whole, rest = values.split([length - length % size, length % size], axis)
            parts = [whole.unflatten(axis, (length // size, size)), rest.unsqueeze(axis)][: 1 + (length % size > 0)]
            values = torch.cat([reduce(part, axis + 1) for part in parts], axis)
    return values.flatten(1, 3)


def _pool(vectors: Tensor, sequences: Tensor | None, side: Blocking) -> tuple[Tensor, Tensor, Tensor]:
    """Return the blocks' `[batch, heads, blocks, dim]` means, and their `[batch, blocks]` owners and tokens."""
    shape, dtype = (len(vectors), *side.tokens), lse_dtype(vectors.dtype)
    ids = vectors.new_zeros(shape, dtype=torch.int32) if sequences is None else sequences.view(shape)
    is_real = ids != EMPTY
    sizes, last = _reduce_blocks(is_real.long(), side, torch.sum), _reduce_blocks(ids, side, torch.amax)
    first = _reduce_blocks(ids.where(is_real, _NO_SEQUENCE), side, torch.amin)
    sums = []
    for head in vectors.unbind(-2):  # One at a time, to bound the copies.
        values = head.to(dtype).reshape(*shape, head.shape[-1])
        values = values if sequences is None else values.where(is_real[..., None], 0)
        sums.append(_reduce_blocks(values, side, torch.sum))
    return torch.stack(sums, 1) / sizes.clamp_min(1)[:, None, :, None], last.where(first >= last, SHARED), sizes


def _take_highest(products: Tensor, weights: Tensor, share: int) -> Tensor:
    """Mark the fewest of each row's highest products whose weights reach the share. Ties go to the first."""
    order = products.argsort(dim=-1, descending=True, stable=True)
    weights = weights.expand_as(order).gather(-1, order)
    sums = weights.cumsum(-1)
    wide = torch.float32 if sums.is_mps else torch.float64
    needed = (sums[..., -1:].to(wide) * (share / 2**SHARE_BITS)).ceil().long().clamp_min(1)
    return torch.empty_like(order, dtype=torch.bool).scatter_(-1, order, sums - weights < needed)


def choose(choice: BlockChoice, query: Tensor, key: Tensor, sequences: Sequence[Tensor]) -> Tensor:
    """Return the layout. `sequences` is empty, or has each side's `[batch, tokens]` sequence numbers."""
    queries, query_owners, _ = _pool(query, sequences[0] if sequences else None, choice.queries)
    keys, key_owners, sizes = _pool(key, sequences[1] if sequences else None, choice.keys)
    (batch, heads, rows, _), (_, kv_heads, columns, _) = queries.shape, keys.shape
    layout = query.new_empty((batch, heads, rows, columns), dtype=torch.bool)
    # In float64, products are free of TF32 and autocast, and their rounding is that of the means.
    wide = torch.float32 if query.is_mps else torch.float64
    step = max(pairs_at_once(query.device) // (batch * columns), 1)
    for head, start in itertools.product(range(heads), range(0, rows, step)):
        own, other = query_owners[:, start : start + step, None], key_owners[:, None]
        products = queries[:, head, start : start + step].to(wide) @ keys[:, head * kv_heads // heads].to(wide).mT
        products = products.to(keys.dtype) * (-1 if choice.scale < 0 else 1)
        products = products.where(products.abs() <= LARGEST_PRODUCT, LARGEST_PRODUCT)
        is_candidate = (own == other) & (own >= 0)
        products, weights = products.where(is_candidate, -2 * LARGEST_PRODUCT), is_candidate.long()
        if choice.by_mass:
            each = ((products - products.amax(-1, keepdim=True)) * abs(choice.scale)).exp() * 2**WEIGHT_BITS
            weights = each.long() * sizes[:, None] * weights
        is_taken = _take_highest(products, weights, choice.share) & is_candidate
        layout[:, head, start : start + step] = is_taken | (own == SHARED) | (other == SHARED)
    return layout
