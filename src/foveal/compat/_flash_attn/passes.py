"""FlashAttention 2's private forward and backward functions, which ring attention calls. They record nothing."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from .._errors import ArgumentError
from .arguments import Scores, band_of, scores_of
from .attending import attend_with_by_products, differentiate
from .sequences import DENSE, Sequences, packed

__all__ = ["_flash_attn_backward", "_flash_attn_forward", "_flash_attn_varlen_backward", "_flash_attn_varlen_forward"]


def _forward(
    q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scores: Scores, return_softmax: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if return_softmax and scores.dropout_p == 0:
        raise ArgumentError("return_softmax needs a dropout_p above 0")
    if torch.is_grad_enabled():
        q, k, v = [x.detach() if isinstance(x, Tensor) and x.requires_grad else x for x in (q, k, v)]
    out, lse, signs, seed = attend_with_by_products(q, k, v, sequences, scores, return_softmax)
    return out, lse, signs, out.new_empty(2, dtype=torch.int64) if seed is None else seed.long()


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the output, the lse, dropout's signs, and the `rng_state` with which backward repeats the dropout."""
    band = band_of(causal, (window_size_left, window_size_right))
    return _forward(q, k, v, DENSE, scores_of(softmax_scale, band, softcap, alibi_slopes, dropout_p), return_softmax)


def _flash_attn_varlen_forward(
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
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The same for packed sequences. Every element of the output is written, whatever `zero_tensors` says."""
    band = band_of(causal, (window_size_left, window_size_right))
    scores = scores_of(softmax_scale, band, softcap, alibi_slopes, dropout_p)
    sequences = packed(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, None, seqused_k, leftpad_k, block_table)
    return _forward(q, k, v, sequences, scores, return_softmax)


def _flash_attn_backward(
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
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Overwrite `dq`, `dk` and `dv`, and return the padded sums of `dout * out`.

    `out` and `softmax_lse` may be merged over more keys than these, which then give their share of the gradients.
    """
    band = band_of(causal, (window_size_left, window_size_right))
    scores = scores_of(softmax_scale, band, softcap, alibi_slopes, dropout_p, deterministic)
    return differentiate((q, k, v), (dout, out, softmax_lse), (dq, dk, dv), DENSE, scores, rng_state)


def _flash_attn_varlen_backward(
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
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """The same for packed sequences. Every element of the gradients is written, whatever `zero_tensors` says."""
    band = band_of(causal, (window_size_left, window_size_right))
    scores = scores_of(softmax_scale, band, softcap, alibi_slopes, dropout_p, deterministic)
    sequences = packed(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return differentiate((q, k, v), (dout, out, softmax_lse), (dq, dk, dv), sequences, scores, rng_state)


@functools.cache
def define_operators() -> torch.library.Library:
    """Define `torch.ops.flash_attn`, for as long as the returned library is cached. Tracers see through them."""
    library = torch.library.Library("flash_attn", "FRAGMENT")
    for name in __all__:
        if not hasattr(torch.ops.flash_attn, name):  # Another copy of foveal may have defined it.
            written = ("dq", "dk", "dv") if name.endswith("backward") else ()
            library.define(name + torch.library.infer_schema(globals()[name], mutates_args=written))
            library.impl(name, globals()[name], "CompositeImplicitAutograd")
    return library
