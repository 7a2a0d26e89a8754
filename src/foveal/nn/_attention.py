"""`foveal.nn.Attention`."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor, nn

from .._core.ops.attention import attention
from .._core.ops.checks import autocast, check_precision, checked_pattern, checked_scale
from .._core.ops.relative_bias import only_windowed
from .._core.ops.terms import checked_dropout
from .._core.patterns import Packed, Pattern, RelativeBias
from .._core.patterns.checks import integer
from .._core.patterns.joins import sequences_in
from .._core.patterns.on_grid import grid_in
from .._morphology.attention import zero_padding
from ._shared import check_tokens, checked_heads, factory_kwargs, format_options, join_patterns


class Attention(nn.Module):
    """Multi-head self-attention over `[batch, *tokens, dim]`, with one to three token axes.

    Its parameters have the names and layout of NATTEN's modules, whose checkpoints it loads.

    Args:
        dim: channels of the input and the output.
        num_heads: query heads. They divide `dim`.
        pattern: which keys each query sees. `None` means all of them.
        kv_heads: key and value heads, which divide `num_heads`. Defaults to `num_heads`.
        qkv_bias: whether `qkv` has a bias.
        relative_bias: learn a `RelativeBias`. `pattern` must be, or join by `&`, one `Neighborhood` or `Partition`
            that says how many token axes there are, such as `Neighborhood((7, 7))`. It may lie in an `OnGrid`.
        scale: multiplies `q·k`. Defaults to `head_dim ** -0.5`.
        dropout: the chance that an attention weight is dropped, in training mode.
        precision: `"8bit"` allows attention's products in 8 bits. The module then runs only without gradients.

    Attributes:
        qkv: the linear map to all query heads, then all key heads, then all value heads.
        proj: the linear map from the heads to the output.
        rpb: the `[num_heads, 2 * kernel_size - 1, ...]` table of the relative bias, or `None`.
    """

    rpb: nn.Parameter | None
    precision: Literal["8bit"] | None = None  # A module that was pickled without one gets this.

    def __init__(
        self,
        dim: int,
        num_heads: int,
        pattern: Pattern | None = None,
        *,
        kv_heads: int | None = None,
        qkv_bias: bool = True,
        relative_bias: bool = False,
        scale: float | None = None,
        dropout: float = 0.0,
        precision: Literal["8bit"] | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.num_heads = checked_heads(dim, num_heads)
        self.kv_heads = self.num_heads if kv_heads is None else integer("kv_heads", kv_heads, 1)
        if self.num_heads % self.kv_heads:
            raise ValueError(f"kv_heads must divide num_heads, got {kv_heads} and {num_heads}")
        for name, flag in (("qkv_bias", qkv_bias), ("relative_bias", relative_bias)):
            if not isinstance(flag, bool):
                raise TypeError(f"{name} must be a bool, got {flag!r}")
        checked_pattern(pattern)
        self.head_dim = self.dim // self.num_heads
        self.pattern = pattern
        self.scale = checked_scale(scale)
        self.dropout = checked_dropout(dropout, "dropout")
        check_precision(precision)
        self.precision = precision
        offsets = _size_table(pattern) if relative_bias else None

        options = factory_kwargs(device, dtype)
        self.qkv = nn.Linear(self.dim, (self.num_heads + 2 * self.kv_heads) * self.head_dim, qkv_bias, **options)
        self.proj = nn.Linear(self.dim, self.dim, **options)
        table = None if offsets is None else nn.Parameter(torch.empty(self.num_heads, *offsets, **options))
        self.register_parameter("rpb", table)
        self._reset_table()

    def reset_parameters(self) -> None:
        """Draw every parameter anew, as the constructor does."""
        self.qkv.reset_parameters()
        self.proj.reset_parameters()
        self._reset_table()

    def _reset_table(self) -> None:
        if self.rpb is not None:
            # Drawn in half precision, the normal's tails round to the bounds, a hundred deviations out.
            drawn = torch.empty_like(self.rpb, dtype=torch.promote_types(self.rpb.dtype, torch.float32))
            with torch.no_grad():
                self.rpb.copy_(nn.init.trunc_normal_(drawn, std=0.02, a=-2.0, b=2.0))

    def forward(self, x: Tensor, pattern: Pattern | None = None) -> Tensor:
        """Return a tensor of the shape of `x`. `pattern` is joined to the module's own by `&`."""
        check_tokens(x, self.dim)
        pattern = checked_pattern(join_patterns(self.pattern, pattern))
        heads = self._project(self._zero_padding(x, pattern))
        query, key, value = heads.split([self.num_heads, self.kv_heads, self.kv_heads], -2)
        out = attention(
            query,
            key,
            value,
            pattern,
            scale=self.scale,
            bias=None if self.rpb is None else RelativeBias(self.rpb),
            dropout_p=self.dropout if self.training else 0.0,
            precision=self.precision,
        )
        return self.proj(out.flatten(-2))

    def _zero_padding(self, x: Tensor, pattern: Pattern) -> Tensor:
        """Zero the tokens past both `Lengths` or past the last document, whose NaN would reach `qkv`'s gradient."""
        sequences = sequences_in(pattern)
        if sequences is None:
            return x
        is_packed = isinstance(sequences, Packed)
        fit = [t.device == x.device and x.shape[0] == (1 if is_packed else t.shape[0]) for t in sequences._tensors()]
        return zero_padding(x, pattern) if all(fit) else x  # `attention` refuses those that do not.

    def _project(self, x: Tensor) -> Tensor:
        """Apply `qkv` and split the result into heads.

        The device and dtype of `x` are checked only after `qkv` fails, since an offloaded or quantised layer takes
        others.
        """
        try:
            heads = self.qkv(x)
        except RuntimeError as error:
            weight = getattr(self.qkv, "weight", None)
            if type(error) is RuntimeError and isinstance(weight, Tensor) and weight.is_floating_point():
                if x.device != weight.device:
                    raise ValueError(f"x must be on the module's device {weight.device}, got {x.device}") from error
                if len({tensor.dtype for tensor in autocast(x.new_empty(0), weight.new_empty(0))}) > 1:
                    raise TypeError(f"x must have the module's dtype {weight.dtype}, got {x.dtype}") from error
            raise
        return heads.unflatten(-1, (self.num_heads + 2 * self.kv_heads, self.head_dim))

    def extra_repr(self) -> str:
        return format_options(
            ("dim", self.dim, None),
            ("num_heads", self.num_heads, None),
            ("pattern", self.pattern, None),
            ("kv_heads", self.kv_heads, self.num_heads),
            ("relative_bias", self.rpb is not None, False),
            ("scale", self.scale, None),
            ("dropout", self.dropout, 0.0),
            ("precision", self.precision, None),
        )


def _size_table(given: Pattern | None) -> list[int]:
    """Return the relative bias table's size on each token axis.

    A table shaped by the first input would be missed by whatever wraps, shards, counts or copies parameters before it.
    """
    grid = grid_in(given)
    pattern = only_windowed(checked_pattern(given) if grid is None else grid.pattern, "relative_bias=True")
    rank = pattern._named_rank() if grid is None else len(grid.shape)
    if rank == 0:
        name, size = pattern._fields[0], pattern._windows(1)[0].size
        raise ValueError(
            f"relative_bias=True needs the number of token axes for its table, but pattern has {name}={size}: "
            f"write {(size,)} for a sequence, {(size,) * 2} for an image or {(size,) * 3} for a video"
        )
    return [2 * window.size - 1 for window in pattern._windows(rank)]
