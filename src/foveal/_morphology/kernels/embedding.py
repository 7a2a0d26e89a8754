"""Morphological attention's gated embedding and its gradients, each in one pass. Written in the tile language.

`_morphology.embedding` has the same in PyTorch's operations, and explains the formulas.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ... import tile
from ...tile import language as ntl
from ..thresholds import NEAR_CUBE, SATURATED, SMALL_GATE

_ROWS = tile.Symbol("rows", constexpr=True)
_LOG2_E = math.log2(math.e)
_ELEMENTS, _BACKWARD_ELEMENTS = 2048, 4096  # Per program and tensor. Forward needs more registers for each.


def _centred(z: Any, projection: Any) -> Any:
    """Return `2 * phi - 1`."""
    if projection == "sigmoid":
        square, odds = z * z, ntl.exp2(ntl.abs(z) * -_LOG2_E)  # libdevice's tanh would branch for every element.
        series = 0.5 + square * (-1 / 24 + square * (1 / 240 + square * (-17 / 40320 + square * (31 / 725760))))
        quotient = 1 - 2 * odds * ntl.rsqrt((1 + odds) * (1 + odds))
        t = ntl.where(square < 0.32, series * z, ntl.where(z < 0, -quotient, quotient))
    elif projection == "hardtanh":
        t = ntl.where(z > 1, 1.0, ntl.where(z < -1, -1.0, z))
    else:
        t = z * 2 - 1
    return t


def _sides(z: Any, projection: Any) -> Any:
    """Return `phi`, `1 - phi` and the derivative of `2 * phi - 1`, none by a difference that loses digits."""
    if projection == "sigmoid":
        odds = ntl.exp(-ntl.abs(z))
        larger = 1 / (1 + odds)
        smaller = odds * larger
        phi, rest, slope = ntl.where(z < 0, smaller, larger), ntl.where(z < 0, larger, smaller), 2 * smaller * larger
    elif projection == "hardtanh":
        t = ntl.where(z > 1, 1.0, ntl.where(z < -1, -1.0, z))
        phi, rest, slope = 0.5 + 0.5 * t, 0.5 - 0.5 * t, ntl.where(ntl.abs(z) < 1, 1.0, 0.0)
    else:
        phi, rest, slope = z, 1 - z, ntl.zeros_like(z) + 2
    return phi, rest, slope


def _factors(w: Any) -> Any:
    """Return the gate's factors for the query and for the key."""
    is_large = ntl.abs(w) >= SMALL_GATE
    return ntl.where(is_large, w, 1.0), ntl.where(is_large, 1.0, w)


def _near_cube(t: Any, values: Any, projection: Any) -> Any:
    """Return `values`, or 0 where `t` is far outside the cube."""
    if projection == "identity":
        values = ntl.where(ntl.abs(t) < NEAR_CUBE, values, 0.0)
    return values


def _key_rounding(t: Any, w: Any, channels: Any, dtype: Any, projection: Any) -> Any:
    """Return what to add to a key, so that rounding it to `dtype` keeps its product with its query."""
    size, least = _near_cube(t, ntl.abs(t), projection), ntl.where(ntl.abs(w) >= SMALL_GATE, SATURATED, float("inf"))
    errors, query = ntl.where(size > least, t.to(dtype).to(ntl.float32) - t, 0.0), t * w
    size = ntl.where(size > least, size, 0.0)
    is_largest = size == ntl.maximum(ntl.max(size, 1), SATURATED)[:, None]
    is_chosen = ntl.min(ntl.where(is_largest, channels[None, :], 2**30), 1)[:, None] == channels[None, :]
    share = ntl.sum(errors * query, 1) / ntl.sum(ntl.where(is_chosen, query, 0.0), 1)
    return ntl.where(is_chosen, errors - share[:, None], 0.0)


def _embed(projection: Any, gate: Any, projected: Any, query: Any, key: Any, *baselines: Any) -> None:
    z, w = projected.to(ntl.float32), gate
    t = _centred(z, projection)
    of_query, of_key = _factors(w)
    q = (t * of_query).to(query.dtype)
    k = (t * of_key + _key_rounding(t, w, projected.offsets(2), key.dtype, projection)).to(key.dtype)
    query, key = q, k
    for baseline in baselines:
        rounding = q.to(ntl.float32) * k.to(ntl.float32) - t * w * t
        baseline = ntl.sum(_near_cube(t, rounding, projection), 1) + ntl.sum(w, 1)


def _embed_backward(
    projection: Any,
    gate: Any,
    from_0: Any,
    from_1: Any,
    weighted: Any,
    weight: Any,
    projected: Any,
    grad: Any,
    grad_query: Any,
    grad_key: Any,
    *grad_baselines: Any,
) -> None:
    z, w, by_key = projected.to(ntl.float32), gate, grad_key.to(ntl.float32)
    phi, rest, slope = _sides(z, projection)
    of_query, of_key = _factors(w)
    grad = (grad_query.to(ntl.float32) * of_query + by_key * of_key) * slope
    by_key *= 1 / of_query
    by_phi, by_rest, sizes = by_key, -by_key, ntl.abs(by_key)
    for grad_baseline in grad_baselines:
        by_baseline = grad_baseline[:, None]
        by_phi, by_rest, sizes = by_phi + by_baseline, by_rest + by_baseline, sizes + ntl.abs(by_baseline)
    weighted, weight = ntl.sum(phi * sizes, 0), ntl.sum(sizes, 0) + 1e-30
    from_0, from_1 = 2 * ntl.sum(phi * by_phi, 0), 2 * ntl.sum(rest * by_rest, 0)


def _arrangement(
    summaries: int, vectors: int, projection: tile.Tensor, gate: tile.Tensor, *tensors: tile.Tensor
) -> Any:
    """Give each program one head of some tokens, and one row of the gate and of each summary."""

    def of_one_head(tensor: tile.Tensor, rows: Any, *dropped: int) -> tile.Tensor:
        tiled = tensor.tile((rows, 1, -1))
        tiled.dtype = tiled.dtype.squeeze(dropped)
        return tiled

    blocks = [of_one_head(tensor, 1, 0, 1) for tensor in tensors[:summaries]]
    blocks += [of_one_head(tensor, _ROWS, 1) for tensor in tensors[summaries : summaries + vectors]]
    blocks += [of_one_head(tensor, _ROWS, 1, 2) for tensor in tensors[summaries + vectors :]]
    return projection, of_one_head(gate.unsqueeze(0), 1, 1).expand((blocks[-1].shape[0], -1, -1)), *blocks


@functools.cache
def _kernel(application: Callable[..., None], summaries: int, vectors: int, numbers: int) -> Callable[..., None]:
    tokens, heads, dim = tile.Symbol("tokens"), tile.Symbol("heads"), tile.Symbol("dim", constexpr=True)
    tensors = [tile.Tensor(0, constexpr=True), tile.Tensor(shape=(heads, dim))]
    tensors += [tile.Tensor(shape=(tile.Symbol("tiles"), heads, dim))] * summaries
    tensors += [tile.Tensor(shape=(tokens, heads, dim))] * vectors + [tile.Tensor(shape=(tokens, heads, 1))] * numbers
    return tile.make(
        functools.partial(_arrangement, summaries, vectors), application, tensors, num_warps=4, num_stages=1
    )


def _rows(gate: Tensor, elements: int) -> int:
    return max(elements >> (gate.shape[1] - 1).bit_length(), 1)


def _launch(
    application: Callable[..., None], projection: str, gate: Tensor, rows: int, *groups: Sequence[Tensor]
) -> None:
    """Launch a kernel on three groups: summaries, tensors with a vector per token and head, and those with a number."""
    tensors = [tensor.flatten(0, -3) for group in groups for tensor in group]
    _kernel(application, *map(len, groups))(projection, gate, *tensors, gate.shape[1], rows)


def forward(projected: Tensor, gate: Tensor, projection: str, has_baseline: bool = False) -> tuple[Tensor, ...]:
    query, key = projected.new_empty(projected.shape), projected.new_empty(projected.shape)
    baselines = [gate.new_empty((*projected.shape[:-1], 1))] if has_baseline else []
    _launch(_embed, projection, gate, _rows(gate, _ELEMENTS), (), (projected, query, key), baselines)
    return query, key, *baselines


def backward(projected: Tensor, gate: Tensor, projection: str, *grad_outputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the projection's gradient, and the four sums for the gate's as `[4, tiles, heads, dim]`."""
    grad, rows = projected.new_empty(projected.shape), _rows(gate, _BACKWARD_ELEMENTS)
    sums = gate.new_empty((4, -(-projected.shape[:-2].numel() // rows), *gate.shape))
    _launch(
        _embed_backward, projection, gate, rows, sums.unbind(), (projected, grad, *grad_outputs[:2]), grad_outputs[2:]
    )
    return grad, sums
