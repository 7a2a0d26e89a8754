"""`flash_attn.layers.rotary`, and `apply_rotary` below it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.kernels.rotation import RotaryInputs
from ..._core.ops.rotary import rotate, rotate_in_place
from .._errors import ArgumentError, translator
from .arguments import check_rank, split_heads, unstacked

__all__ = [
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]
_XPOS_GAMMA = 0.4


class _RotaryError(ArgumentError, AssertionError):
    """FlashAttention asserts that these arguments are right."""


_translated = translator(
    {"positions": "positions (seqlen_offsets)", "offsets": "cu_seqlens", "query": "x"}, _RotaryError
)


def _apply(
    function: Callable[..., Tensor],
    x: Any,
    tables: tuple[Any, Any],
    interleaved: Any,
    conjugate: Any,
    positions: Any,
    cu_seqlens: Any = None,
    max_seqlen: Any = None,
) -> Tensor:
    """Run one of the core's rotations. An integer position becomes a slice of the tables, which needs no new plan."""
    try:
        is_packed = cu_seqlens is not None
        check_rank("x", x, 4 - is_packed, "[tokens, heads, dim]" if is_packed else "[batch, tokens, heads, dim]")
        for name, table in zip(("cos", "sin"), tables, strict=True):
            check_rank(name, table, 2, "[rows, pairs]")
        if is_packed and max_seqlen is None:
            raise ValueError("cu_seqlens needs max_seqlen, got None")
        cos, sin = [table.detach() if table.requires_grad else table for table in tables]
        if not isinstance(positions, Tensor):
            tokens = x.shape[1] if not is_packed else 0 if isinstance(max_seqlen, Tensor) else max_seqlen
            if positions < 0 or positions + tokens > cos.shape[0]:
                raise ValueError(
                    f"{tokens} tokens from seqlen_offsets {positions} on must lie within the {cos.shape[0]} rows of cos"
                )
            if positions:
                rows = slice(positions, None if is_packed else positions + tokens)
                cos, sin = cos[rows], sin[rows]
            positions = None
        inputs = RotaryInputs(x.unsqueeze(0) if is_packed else x, cos, sin, positions, cu_seqlens)
        out = function(inputs, bool(interleaved), bool(conjugate))
    except (TypeError, ValueError) as error:
        raise _translated(error) from None
    return x if out is inputs.x else out.squeeze(0) if is_packed else out


def _rotate_over(inputs: RotaryInputs[Tensor], interleaved: bool, inverse: bool) -> Tensor:
    """Rotate in place, also a leaf or a result of `unbind`, as FlashAttention does and autograd would not.

    Their gradient flows through the tensor that is returned. Autograd learns of the change only in backward, so that
    `unbind`'s other results stay usable, and an earlier operation that saved the old values still raises.
    """
    x = inputs.x
    if not (x.requires_grad and torch.is_grad_enabled()):
        return rotate_in_place(inputs, interleaved, inverse)
    out = rotate(inputs, interleaved, inverse)
    try:
        return x.copy_(out)
    except RuntimeError:
        x.data.copy_(out.detach())
        changed = x.detach()
        out.register_hook(lambda _: torch.autograd.graph.increment_version(changed))
        return out


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """`apply_rotary_emb` without gradients. `conjugate` rotates the other way."""
    with torch.no_grad():
        function = rotate_in_place if inplace else rotate
        return _apply(function, x, (cos, sin), interleaved, conjugate, seqlen_offsets, cu_seqlens, max_seqlen)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotate pairs of channels of `[batch, tokens, heads, dim]`, or with `cu_seqlens` of `[tokens, heads, dim]`.

    A token takes the row of the `[positions, pairs]` tables at its place in its sequence plus `seqlen_offsets`.
    """
    function = _rotate_over if inplace else rotate
    return _apply(function, x, (cos, sin), interleaved, False, seqlen_offsets, cu_seqlens, max_seqlen)


def _rotate_parts(whole: Tensor, parts: list[tuple[Any, tuple[Any, Any]]], interleaved: Any, positions: Any) -> Tensor:
    """Rotate in place the parts that these indices pick on the third axis, each by its tables, and return the whole."""
    result = whole
    for index, tables in parts:
        part = whole[:, :, index]
        out = _apply(_rotate_over, part, tables, interleaved, False, positions)
        if out is not part:  # Autograd has not seen the change, so it gets a copy that it may write to.
            result = whole.clone() if result is whole else result
            result[:, :, index] = out
    return result


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotate q and k in place, in `[batch, tokens, 3, heads, dim]` or `[batch, tokens, heads + 2 * kv_heads, dim]`."""
    if getattr(qkv, "ndim", 5) == 5:
        unstacked("qkv", qkv, 3, ("batch", "tokens"))
        query: int | slice = 0
        key: int | slice = 1
    else:
        heads, kv_heads, _ = split_heads(qkv, num_heads_q)
        query, key = slice(heads), slice(heads, heads + kv_heads)
    key_tables = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    return _rotate_parts(qkv, [(query, (cos, sin)), (key, key_tables)], interleaved, seqlen_offsets)


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Rotate k in place, in `[batch, tokens, 2, heads, dim]`."""
    unstacked("kv", kv, 2, ("batch", "tokens"))
    return _rotate_parts(kv, [(0, (cos, sin))], interleaved, seqlen_offsets)


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turn each pair of channels `(a, b)` into `(-b, a)`."""
    axis = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack((-second, first), axis).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotate `[batch, tokens, heads, dim]` in PyTorch's operations, by tables that have a row for each token."""
    channels = 2 * cos.shape[-1]
    if channels > x.shape[-1]:
        raise _RotaryError(f"cos must have at most {x.shape[-1] // 2} pairs, got shape {tuple(cos.shape)}")
    cos, sin = [torch.stack((t, t), -1 if interleaved else -2).flatten(-2).unsqueeze(-2) for t in (cos, sin)]
    pairs = x[..., :channels]
    return torch.cat((pairs * cos + rotate_half(pairs, interleaved) * sin, x[..., channels:]), -1)


class RotaryEmbedding(nn.Module):
    """Rotates queries and keys in place, by the angles `position * base ** (-2 * pair / dim)`.

    `scale_base` turns on xPos, which scales queries down and keys up as their position grows.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", None if scale_base is None else self._compute_scale(device), persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _fractions(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return 1 / self.base ** self._fractions(device)

    def _compute_scale(self, device: Any) -> Tensor:
        return (self._fractions(device) + _XPOS_GAMMA) / (1 + _XPOS_GAMMA)

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: torch.dtype | None = None) -> None:
        """Make the tables hold `seqlen` positions. Angles are float32, also in a module of another dtype."""
        known = self._cos_cached
        is_usable = known is not None and not (
            self.training and not torch.compiler.is_compiling() and known.is_inference()
        )
        if is_usable and seqlen <= self._seq_len_cached and (known.device, known.dtype) == (device, dtype):
            return
        self._seq_len_cached, device = seqlen, self.inv_freq.device if device is None else device
        inv_freq = self.inv_freq.to(device) if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        angles = positions * inv_freq
        cos, sin = angles.cos(), angles.sin()
        if self.scale_base is not None:
            scale = self._compute_scale(device) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (cos / scale).to(dtype), (sin / scale).to(dtype)
            cos, sin = cos * scale, sin * scale
        self._cos_cached, self._sin_cached = cos.to(dtype), sin.to(dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Return `qkv`, or if `kv` is given, `(q, kv)`. An offset that is a tensor needs `max_seqlen` once."""
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        elif not isinstance(seqlen_offset, Tensor):
            tokens = qkv.shape[1] if kv is None else max(qkv.shape[1], kv.shape[1])
            self._update_cos_sin_cache(tokens + seqlen_offset, device=qkv.device, dtype=qkv.dtype)
        elif self._cos_cached is None:
            raise _RotaryError("a tensor as seqlen_offset needs max_seqlen, to size the tables")
        tables = self._cos_cached, self._sin_cached
        of_keys = tables if self.scale_base is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *tables, *of_keys, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, *tables, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *of_keys, self.interleaved, seqlen_offset)
