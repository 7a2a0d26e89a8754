"""Biases that follow from where a query and a key lie."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .checks import Align, check_align
from .registry import register_pytree


def _check_floats(name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must have a floating-point dtype, got {tensor.dtype}")


@register_pytree("table")
@dataclass(frozen=True, eq=False)
class RelativeBias:
    """A learned bias for each head and each offset of a key from its query, in a `Neighborhood` or `Partition`.

    `table` is `[heads, 2 * kernel_size - 1, ...]`, with one axis per token axis. On each it is indexed by the key's
    position minus the query's, in steps of the dilation, plus `kernel_size - 1`. Swin's own tables are
    indexed the other way round, by the query's position minus the key's, so flip them on every token axis.
    """

    table: Tensor

    def __post_init__(self) -> None:
        _check_floats("table", self.table)


@register_pytree("slopes")
@dataclass(frozen=True, eq=False)
class Alibi:
    """Adds `-slope * |i - j|` over token numbers. `slopes` is `[heads]` or `[batch, heads]`.

    `align` is as for `Causal`.
    """

    slopes: Tensor
    align: Align = None

    def __post_init__(self) -> None:
        _check_floats("slopes", self.slopes)
        check_align(self.align)


Bias = Tensor | RelativeBias | Alibi
