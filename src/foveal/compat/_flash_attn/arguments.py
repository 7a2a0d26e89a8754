"""FlashAttention's options as foveal's, and foveal's errors in FlashAttention's words."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..._core.patterns import Causal, Pattern, Window
from ..._core.patterns.same_chunk import SameChunk
from .._errors import ArgumentError, translator

_CAUSAL = Causal("end")
_BOXED = Tensor, np.generic
_NAMES = {
    "query": "q",
    "key": "k",
    "value": "v",
    "key_cache": "k_cache",
    "value_cache": "v_cache",
    "scale": "softmax_scale",
    "bias: Alibi's slopes": "alibi_slopes",
    "Alibi's slopes": "alibi_slopes",
    "slopes": "alibi_slopes",
    "query_offsets": "cu_seqlens_q",
    "key_offsets": "cu_seqlens_k",
    "new_offsets": "cu_seqlens_k_new",
    "query_lengths": "the queries' lengths (seqused_q)",
    "key_lengths": "the keys' lengths (cache_seqlens or seqused_k)",
    "key_starts": "cache_leftpad",
    "cache_lengths": "cache_seqlens",
    "cos": "rotary_cos",
    "sin": "rotary_sin",
    "page_table": "the block or page table",
}
translated = translator(_NAMES)


class Scores(NamedTuple):
    """What a call does to its scores."""

    scale: Any
    band: Pattern | None
    """The pairs that count within a sequence."""
    softcap: Any
    slopes: Tensor | None = None
    dropout_p: Any = 0
    deterministic: bool = False

    @property
    def shifts_lse(self) -> bool:
        """Whether FlashAttention 2 adds ALiBi as `slope * j`, which makes a row's lse larger by `slope * position`."""
        return self.slopes is not None and isinstance(self.band, Causal)


def band_of(causal: Any, window_size: Any, chunk: Any = 0) -> Pattern | None:
    """Return the pairs that a sequence keeps. Its last query lines up with its last key."""
    try:
        left, right = window_size
        right = 0 if causal else right
        if left < 0 and right <= 0:
            band: Pattern | None = _CAUSAL if right == 0 else None
        else:
            band = Window(None if left < 0 else _number(left), None if right < 0 else _number(right), "end")
    except (TypeError, ValueError):
        raise ArgumentError(f"window_size must be a pair of integers, got {window_size!r}") from None
    if not chunk:
        return band
    if not isinstance(chunk := _number(chunk), int) or chunk < 0:
        raise ArgumentError(f"attention_chunk must be an integer from 0 on, got {chunk!r}")
    return SameChunk(chunk) & band


def scores_of(
    scale: Any, band: Pattern | None, softcap: Any, slopes: Any = None, dropout_p: Any = 0, deterministic: Any = False
) -> Scores:
    """A softcap that is not positive is off."""
    scale, softcap, dropout_p = _number(scale), _number(softcap), _number(dropout_p)
    is_off = softcap is None or (isinstance(softcap, (float, int)) and softcap <= 0)
    return Scores(scale, band, None if is_off else softcap, slopes, dropout_p or 0, deterministic)


def _number(value: Any) -> Any:
    """FlashAttention's operators take a tensor with one element, or one of NumPy's scalars, for a number."""
    return value.item() if isinstance(value, _BOXED) else value


def check_rank(name: str, tensor: Any, rank: int, layout: str) -> None:
    if not isinstance(tensor, Tensor):
        raise ArgumentError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.ndim != rank:
        raise ArgumentError(f"{name} must be {layout}, got shape {tuple(tensor.shape)}")


def unstacked(name: str, tensor: Any, count: int, tokens: tuple[str, ...]) -> tuple[Tensor, ...]:
    """Split `qkv` or `kv`, whose leading axes have these names."""
    layout = f"[{', '.join(tokens)}, {count}, heads, dim]"
    check_rank(name, tensor, len(tokens) + 3, layout)
    if tensor.shape[-3] != count:
        raise ArgumentError(f"{name} must be {layout}, got shape {tuple(tensor.shape)}")
    return tensor.unbind(-3)


def split_heads(qkv: Any, num_heads_q: Any) -> tuple[int, int, int]:
    """Return the heads of q, k and v in a `qkv` that has them all on one axis."""
    check_rank("qkv", qkv, 4, "[batch, tokens, 3, heads, dim] or [batch, tokens, heads + 2 * kv_heads, dim]")
    heads = qkv.shape[2]
    if not isinstance(num_heads_q, int) or not 0 < num_heads_q < heads or (heads - num_heads_q) % 2:
        raise ArgumentError(f"num_heads_q must leave k and v equal parts of qkv's {heads} heads, got {num_heads_q!r}")
    return num_heads_q, (heads - num_heads_q) // 2, (heads - num_heads_q) // 2
