"""Generation 0.21's `attention`, over whole or packed sequences."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._core.patterns import Causal, Packed, Pattern
from . import hints
from .arguments import ArgumentError, check_rank, translated
from .fused import attend

_LAYOUT = "[batch, tokens, heads, dim]"
_CAUSAL = Causal("start")


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool = False,
    scale: float | None = None,
    seqlens_Q: Tensor | None = None,
    seqlens_KV: Tensor | None = None,
    cumulative_seqlen_Q: Tensor | None = None,
    cumulative_seqlen_KV: Tensor | None = None,
    max_seqlen_Q: int | None = None,
    max_seqlen_KV: int | None = None,
    backend: str | None = None,
    q_tile_size: int | None = None,
    kv_tile_size: int | None = None,
    backward_q_tile_size: int | None = None,
    backward_kv_tile_size: int | None = None,
    backward_kv_splits: int | None = None,
    backward_use_pt_reduction: bool = False,
    run_persistent_kernel: bool = True,
    kernel_schedule: str | hints.KernelSchedule | None = None,
    torch_compile: bool = False,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention on `[batch, tokens, heads, dim]` tensors. Causality lines up the first query and key of a sequence.

    The arguments from `max_seqlen_Q` to `torch_compile` have no effect.
    """
    check_rank("query", query, 4, _LAYOUT)
    check_rank("key", key, 4, _LAYOUT)
    sizes = q_tile_size, kv_tile_size, backward_q_tile_size, backward_kv_tile_size, backward_kv_splits
    hints.check_dense(
        backend, sizes, (backward_use_pt_reduction, run_persistent_kernel, torch_compile), kernel_schedule
    )
    pattern: Pattern | None = _CAUSAL if hints.checked_flag("is_causal", is_causal) else None
    if seqlens_Q is not None or seqlens_KV is not None:
        offsets = _summed(query, seqlens_Q, seqlens_KV)
    elif cumulative_seqlen_Q is None and cumulative_seqlen_KV is None and not (max_seqlen_Q or max_seqlen_KV):
        return attend(query, key, value, pattern, scale, return_lse=return_lse)
    else:
        offsets = _checked_pair("cumulative_seqlen", cumulative_seqlen_Q, cumulative_seqlen_KV)
        for name, longest in (("max_seqlen_Q", max_seqlen_Q), ("max_seqlen_KV", max_seqlen_KV)):
            if not isinstance(longest, (int, torch.SymInt)) or longest < 0:
                raise ArgumentError(f"cumulative lengths need {name} as a Python int from 0 on, got {longest!r}")
    try:
        packed = Packed(*offsets)
    except (TypeError, ValueError) as error:
        raise translated(error) from None
    result = attend(query, key, value, packed if pattern is None else packed & pattern, scale, return_lse=return_lse)
    if not return_lse:
        return result
    is_padding = torch.arange(query.shape[1], device=query.device)[:, None] >= offsets[0][-1]
    return result[0], result[1].masked_fill(is_padding, 0)


def generate_varlen_parameters(
    query: Tensor, key: Tensor, value: Tensor, seqlens_Q: Tensor | None = None, seqlens_KV: Tensor | None = None
) -> tuple[Tensor | None, Tensor | None, int, int]:
    """The cumulative and the greatest lengths of queries and keys. It waits for the device."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_rank(name, tensor, 4, _LAYOUT)
    if seqlens_Q is None and seqlens_KV is None:
        return None, None, 0, 0
    queries, keys = _summed(query, seqlens_Q, seqlens_KV)
    return queries, keys, int(queries.diff().max()), int(keys.diff().max())


def _summed(query: Tensor, queries: Any, keys: Any) -> tuple[Tensor, Tensor]:
    _checked_pair("seqlens", queries, keys)
    if queries.ndim != 1 or queries.shape != keys.shape or queries.shape[0] == 0:
        raise ArgumentError(
            f"seqlens_Q and seqlens_KV must be equally long, with one axis and at least one sequence, got shapes "
            f"{tuple(queries.shape)} and {tuple(keys.shape)}"
        )
    if not queries.device == keys.device == query.device:
        raise ArgumentError(
            f"seqlens_Q and seqlens_KV must be on query's device {query.device}, got {queries.device} and {keys.device}"
        )
    if query.shape[0] != 1:
        raise ArgumentError(f"variable lengths need a batch of 1, with sequences end to end, got {query.shape[0]}")
    offsets = _offsets(queries)
    return offsets, offsets if keys is queries else _offsets(keys)


def _offsets(lengths: Tensor) -> Tensor:
    return torch.constant_pad_nd(lengths.cumsum(0, dtype=torch.int32), (1, 0))


def _checked_pair(stem: str, queries: Any, keys: Any) -> tuple[Tensor, Tensor]:
    for side, tensor in (("Q", queries), ("KV", keys)):
        if not isinstance(tensor, Tensor):
            raise ArgumentError(
                f"variable lengths need both {stem}_Q and {stem}_KV as tensors, but {stem}_{side} is {tensor!r}"
            )
        if tensor.dtype != torch.int32:
            raise ArgumentError(f"{stem}_{side} must be int32, got {tensor.dtype}")
    return queries, keys
