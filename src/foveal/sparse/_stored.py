"""Values with their layout: all that the operations know of a `BlockSparse`."""

from __future__ import annotations

from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from ._checks import Shape, check_dense
from ._layout import Layout


class Stored:
    _values: Tensor
    _layout: Layout

    @classmethod
    def _of(cls, values: Tensor, layout: Layout) -> Self:
        """Unchecked."""
        stored = object.__new__(cls)
        stored._values, stored._layout = values, layout
        return stored

    @property
    def _index(self) -> tuple[Tensor, ...]:
        return self._layout._index

    @property
    def _batch(self) -> Shape:
        return self._layout._grid[:-2]

    @property
    def values(self) -> Tensor:
        """`[blocks, block_size, block_size]`, in row-major order of batch, block row and block column."""
        return self._values

    @values.setter
    def values(self, values: Tensor) -> None:
        """Accept only the same tensor, which `x.values *= 2` assigns after writing to it."""
        if values is not self._values:
            raise AttributeError("values cannot be replaced; write to them in place, or make a new BlockSparse")

    @property
    def layout(self) -> Layout:
        return self._layout

    @property
    def block_size(self) -> int:
        return self._values.shape[-1]

    @property
    def shape(self) -> torch.Size:
        """As a dense tensor."""
        *batch, rows, columns = self._layout.shape
        return torch.Size([*batch, rows * self.block_size, columns * self.block_size])

    @property
    def ndim(self) -> int:
        return self._layout._slots.ndim

    @property
    def dtype(self) -> torch.dtype:
        return self._values.dtype

    @property
    def device(self) -> torch.device:
        return self._values.device


S = TypeVar("S", bound=Stored)


def check_sparse(name: str, operand: Any) -> None:
    if not isinstance(operand, Stored):
        raise TypeError(f"{name} must be a BlockSparse, got {type(operand).__name__}")


def data_of(name: str, operand: Any, least_axes: int = 2) -> Tensor:
    """A dense tensor, or the values of a sparse one."""
    if isinstance(operand, Stored):
        return operand._values
    if not isinstance(operand, Tensor):
        raise TypeError(f"{name} must be a BlockSparse or a tensor, got {type(operand).__name__}")
    check_dense(name, operand, least_axes)
    return operand
