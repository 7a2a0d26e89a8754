"""The operators that programs exported with release 0.1 call, in terms of today's. Their schemas are a stored format.

Those programs saved less for backward than it needs, so their backward operators run forward again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..planning.scoring import BIASES
from .operators import attention_forward, attention_gradients, define_composite


@define_composite
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kind: str,
    numbers: Sequence[int],
    tensors: Sequence[Tensor],
    scale: float | None,
    backend: str | None,
) -> tuple[Tensor, Tensor]:
    return scored_attention(query, key, value, kind, numbers, tensors, scale, backend, "", [], None, 0.0)[:2]


@define_composite
def scored_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kind: str,
    numbers: Sequence[int],
    tensors: Sequence[Tensor],
    scale: float | None,
    backend: str | None,
    roles: str,
    terms: Sequence[Tensor],
    softcap: float | None,
    dropout_p: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, the lse, and a placeholder that old programs pass to `scored_attention_backward`."""
    call = query, key, value, terms, kind, numbers, tensors, scale, backend, roles, softcap, dropout_p
    out, lse, _, _ = attention_forward(*call, True, False)
    return out, lse, lse.new_ones(lse.shape if any(role in BIASES for role in roles.split()) else 0)


@define_composite
def attention_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    wanted: Sequence[bool],
    kind: str,
    numbers: Sequence[int],
    tensors: Sequence[Tensor],
    scale: float | None,
    backend: str | None,
) -> tuple[Tensor, Tensor, Tensor]:
    options: tuple[Any, ...] = kind, numbers, tensors, scale, backend, "", [], None, 0.0
    return tuple(scored_attention_backward(query, key, value, out, lse, lse, grad_out, grad_lse, wanted, *options))


@define_composite
def scored_attention_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    normaliser: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    wanted: Sequence[bool],
    kind: str,
    numbers: Sequence[int],
    tensors: Sequence[Tensor],
    scale: float | None,
    backend: str | None,
    roles: str,
    terms: Sequence[Tensor],
    softcap: float | None,
    dropout_p: float,
) -> list[Tensor]:
    call = query, key, value, terms, kind, numbers, tensors, scale, backend, roles, softcap, dropout_p
    return attention_gradients(*call, *attention_forward(*call, False, True), grad_out, grad_lse, False, wanted)
