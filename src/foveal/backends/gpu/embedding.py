"""Morphological attention's gated embedding and its gradients, each in one pass. Written in the tile language."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...tile import language as ntl
from . import by_column


def _centred(z: Any, projection: Any) -> Any:
    """`2 * phi - 1`, and its derivative."""
    if projection == "sigmoid":
        t = ntl.libdevice.tanh(z * 0.5)
        slope = 0.5 - 0.5 * t * t
    elif projection == "hardtanh":
        t = ntl.where(z > 1, 1.0, ntl.where(z < -1, -1.0, z))
        slope = ntl.where(ntl.abs(z) < 1, 1.0, 0.0)
    else:
        t = z * 2 - 1
        slope = ntl.zeros_like(z) + 2
    return t, slope


def _embed(projection: Any, gate: Any, projected: Any, query: Any, key: Any) -> None:
    z = projected.to(ntl.float32)
    t, _slope = _centred(z, projection)
    query, key = t * gate, t


def _embed_backward(
    projection: Any, gate: Any, grad_gate: Any, projected: Any, grad_query: Any, grad_key: Any, grad: Any
) -> None:
    z, by_query = projected.to(ntl.float32), grad_query.to(ntl.float32)
    t, slope = _centred(z, projection)
    grad = (by_query * gate + grad_key) * slope
    grad_gate = ntl.sum(by_query * t, 0)[None, :]


def forward(projected: Tensor, gate: Tensor, projection: str) -> tuple[Tensor, Tensor]:
    query, key = projected.new_empty(projected.shape), projected.new_empty(projected.shape)
    by_column.run(_embed, projection, gate, (projected, query, key))
    return query, key


def backward(projected: Tensor, gate: Tensor, projection: str, *incoming: Tensor) -> tuple[Tensor, Tensor]:
    """The gate's gradient is still to be summed over its first axis."""
    grad = projected.new_empty(projected.shape)
    return grad, by_column.summarise(_embed_backward, projection, gate, (projected, *incoming, grad))
