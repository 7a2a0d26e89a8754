"""`flash_attn.bert_padding`: between padded batches and packed tokens. All of it is differentiable."""

from __future__ import annotations

import torch
from torch import Tensor

from .._errors import ArgumentError

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """Return the rows at `indices`."""
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows at `indices`, and the input."""
    return input.index_select(0, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Return `first_axis_dim` rows, with `values` at `indices` and zeros elsewhere."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undo `unpad_input`, with zeros for the padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Pack the tokens of `[batch, tokens, ...]` that either mask marks. It waits for the device.

    Returns them, their indices, `cu_seqlens`, the longest length, and how many `attention_mask` marks in each row.
    """
    _check_mask("attention_mask", attention_mask, hidden_states)
    is_kept = is_used = attention_mask != 0
    if unused_mask is not None:
        _check_mask("unused_mask", unused_mask, hidden_states)
        is_kept = is_used | (unused_mask != 0)
    return *_pack(hidden_states, is_kept, is_kept.sum(1)), is_used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Pack rows that hold several sequences from their start, whose lengths are the mask's entries other than 0."""
    lengths = attention_mask_in_length
    _check_mask("attention_mask_in_length", lengths, hidden_states)
    is_kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _pack(hidden_states, is_kept, lengths[lengths != 0])


def _pack(hidden_states: Tensor, is_kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = is_kept.flatten().nonzero().flatten()
    offsets = torch.constant_pad_nd(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    longest = int(torch.constant_pad_nd(lengths, (1, 0)).max())
    return index_first_axis(hidden_states.flatten(0, 1), indices), indices, offsets, longest


def _check_mask(name: str, mask: Tensor, hidden_states: Tensor) -> None:
    if mask.ndim != 2 or mask.shape != hidden_states.shape[:2]:
        raise ArgumentError(
            f"{name} must have hidden_states' batch and tokens {tuple(hidden_states.shape[:2])}, got shape "
            f"{tuple(mask.shape)}"
        )
