"""What FlashAttention 2.6 and 2.7 spell differently from 2.8."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import padding, rotary
from .passes import _flash_attn_backward, _flash_attn_forward, _flash_attn_varlen_backward, _flash_attn_varlen_forward


class RotaryEmbedding(rotary.RotaryEmbedding):
    """Up to 2.7, `pos_idx_in_fp32` comes before `device`."""

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        pos_idx_in_fp32: bool = True,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(dim, base, interleaved, scale_base, device)
        self.pos_idx_in_fp32 = pos_idx_in_fp32


def unpad_input(hidden_states: Tensor, attention_mask: Tensor) -> tuple[Any, ...]:
    """Return the tokens that the mask keeps, their indices, `cu_seqlens` and the longest length."""
    return padding.unpad_input(hidden_states, attention_mask)[:4]


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, ...]:
    scores = dropout_p, softmax_scale, causal, *window_size, softcap, alibi_slopes
    out, *others = _flash_attn_forward(q, k, v, *scores, return_softmax)
    return out, q, k, v, out, *others


def _varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
) -> tuple[Tensor, ...]:
    sequences = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    scores = dropout_p, softmax_scale, causal, *window_size, softcap, alibi_slopes
    arguments = *sequences, *scores, return_softmax, block_table, leftpad_k, seqused_k
    out, *others = _flash_attn_varlen_forward(q, k, v, *arguments)
    return out, q, k, v, out, *others


def _backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    tensors = dout, q, k, v, out, softmax_lse, dq, dk, dv
    scores = dropout_p, softmax_scale, causal, *window_size, softcap, alibi_slopes
    return dq, dk, dv, _flash_attn_backward(*tensors, *scores, deterministic, rng_state)


def _varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    tensors = dout, q, k, v, out, softmax_lse, dq, dk, dv
    sequences = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    scores = dropout_p, softmax_scale, causal, *window_size, softcap, alibi_slopes
    arguments = *tensors, *sequences, *scores, deterministic, rng_state
    return dq, dk, dv, _flash_attn_varlen_backward(*arguments)


PASSES = {
    "_flash_attn_forward": _forward,
    "_flash_attn_varlen_forward": _varlen_forward,
    "_flash_attn_backward": _backward,
    "_flash_attn_varlen_backward": _varlen_backward,
}
"""Up to 2.6 these take one `window_size`, and return the tensors that they were given too."""
