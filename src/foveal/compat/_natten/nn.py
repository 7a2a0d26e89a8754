"""The modules of each generation. They read their attributes in every call, since programs change them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..._core.ops.module_dropout import attend_through
from ..._core.patterns import Neighborhood
from ..._core.patterns.checks import integer
from . import switches
from .arguments import ArgumentError, check_rank, of_newest, refuse_causal_bias, translated, unambiguous, window
from .fused import attend
from .hints import checked_flag


class _Attention(nn.Module):
    _rank: int
    _shown: tuple[str, ...]

    def _split(self, name: str, dim: Any, num_heads: Any, qkv_bias: bool, qk_scale: float | None) -> None:
        try:
            dim, self.num_heads = integer(name, dim, 1), integer("num_heads", num_heads, 1)
        except (TypeError, ValueError) as error:
            raise translated(error) from None
        if dim % self.num_heads:
            raise ArgumentError(f"num_heads must divide {name}, got {num_heads} and {dim}")
        self.head_dim = dim // self.num_heads
        self.scale = qk_scale or self.head_dim**-0.5
        self.qkv = nn.Linear(dim, 3 * dim, bias=qkv_bias)

    def _check(self, x: Tensor) -> None:
        check_rank("x", x, self._rank + 2, "[batch, *tokens, channels]")

    def _heads(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.qkv(x).view(*x.shape[:-1], 3, self.num_heads, self.head_dim).unbind(-3)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in ("head_dim", "num_heads", *self._shown))


class _Biased(_Attention):
    rpb: nn.Parameter | None

    def _join(self, pattern: Any, has_bias: bool, attn_drop: float, proj_drop: float) -> None:
        table = None
        if has_bias:
            refuse_causal_bias(pattern)
            table = nn.Parameter(torch.empty(self.num_heads, *(2 * size - 1 for size in pattern.kernel_size)))
            nn.init.trunc_normal_(table, std=0.02, a=-2.0, b=2.0)
        self.register_parameter("rpb", table)
        self.attn_drop = nn.Dropout(attn_drop)
        self.proj = nn.Linear(self.qkv.in_features, self.qkv.in_features)
        self.proj_drop = nn.Dropout(proj_drop)

    def _attend(self, x: Tensor, pattern: Neighborhood) -> Tensor:
        heads = self._heads(x)
        try:
            return attend_through(self.attn_drop, heads, pattern, self.scale, self.rpb, switches.state["fused"])[0]
        except (TypeError, ValueError) as error:
            raise translated(error) from error


class Padding(_Biased):
    """Generation 0.14. An axis that is shorter than the window is padded with zeros, which count as keys."""

    _shown = "kernel_size", "dilation"

    def __init__(
        self,
        dim: int,
        num_heads: int,
        kernel_size: int,
        dilation: int | None = 1,
        bias: bool = True,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
    ) -> None:
        super().__init__()
        for name, value in (("kernel_size", kernel_size), ("dilation", dilation)):
            if isinstance(value, (tuple, list)):
                raise ArgumentError(f"{name} must be one integer in natten 0.14, got {value!r}")
        pattern = window(self._rank, kernel_size, 1, dilation, False, True)
        self.kernel_size, self.dilation = kernel_size, dilation or 1
        self.window_size = self.kernel_size * self.dilation
        self._split("dim", dim, num_heads, qkv_bias, qk_scale)
        self._join(pattern, bias, attn_drop, proj_drop)

    def forward(self, x: Tensor) -> Tensor:
        self._check(x)
        pattern = window(self._rank, self.kernel_size, 1, self.dilation, False, True)
        tokens, span = x.shape[1:-1], self.kernel_size * self.dilation
        if min(tokens) >= span:
            return self.proj_drop(self.proj(self._attend(x, pattern)))
        padding = [side for length in tokens[::-1] for side in (0, max(span - length, 0))]
        out = self._attend(nn.functional.pad(x, [0, 0, *padding]), pattern)
        return self.proj_drop(self.proj(out[(slice(None), *[slice(length) for length in tokens])]))


class Switchable(_Biased):
    """Generation 0.17."""

    _shown = "kernel_size", "dilation", "is_causal"

    def __init__(
        self,
        dim: int,
        num_heads: int,
        kernel_size: Any,
        dilation: Any = 1,
        is_causal: Any = False,
        rel_pos_bias: bool = False,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
        use_experimental_ops: bool = False,
    ) -> None:
        super().__init__()
        pattern = window(self._rank, kernel_size, 1, dilation, is_causal, bool(rel_pos_bias))
        self.kernel_size, self.dilation, self.is_causal = pattern.kernel_size, pattern.dilation, pattern.causal
        self.use_experimental_ops = checked_flag("use_experimental_ops", use_experimental_ops)
        self._split("dim", dim, num_heads, qkv_bias, qk_scale)
        self._join(pattern, rel_pos_bias, attn_drop, proj_drop)

    def forward(self, x: Tensor) -> Tensor:
        self._check(x)
        pattern = window(self._rank, self.kernel_size, 1, self.dilation, self.is_causal, False)
        return self.proj_drop(self.proj(self._attend(x, pattern)))


class Strided(_Attention):
    """Generation 0.21."""

    _shown = "kernel_size", "stride", "dilation", "is_causal"

    @of_newest
    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        kernel_size: Any,
        stride: Any = 1,
        dilation: Any = 1,
        is_causal: Any = False,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        proj_drop: float = 0.0,
    ) -> None:
        super().__init__()
        pattern = window(self._rank, kernel_size, stride, dilation, is_causal, False)
        self.kernel_size, self.stride = pattern.kernel_size, pattern.stride
        self.dilation, self.is_causal = pattern.dilation, pattern.causal
        self._split("embed_dim", embed_dim, num_heads, qkv_bias, qk_scale)
        self.embed_dim = embed_dim
        self.proj = nn.Linear(embed_dim, embed_dim)
        self.proj_drop = nn.Dropout(proj_drop)

    def forward(self, x: Tensor) -> Tensor:
        self._check(x)
        pattern = window(self._rank, self.kernel_size, self.stride, self.dilation, self.is_causal, False)
        query, key, value = self._heads(x)
        return self.proj_drop(self.proj(attend(query, key, value, pattern, self.scale).flatten(-2)))


class Unversioned(Strided):
    """Generation 0.21, where the program may have been written for another."""

    __init__ = unambiguous(Strided.__init__, 4)


def of_rank(generation: type[_Attention], rank: int) -> dict[str, type]:
    name = f"NeighborhoodAttention{rank}D"
    summary = f"Neighborhood attention on `[batch, *tokens, channels]` with {rank}-D tokens, and its projections."
    return {name: type(name, (generation,), {"_rank": rank, "__doc__": summary, "__module__": __name__})}
