"""What stands for a tensor while a call is planned."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .expressions import maximum

if TYPE_CHECKING:
    from .launch_plan import Planner

VECTOR_BYTES = 16
"""The widest access of a thread, and the alignment that TMA needs."""


class Layout(NamedTuple):
    """A tensor without its data. In a plan for many sizes, the numbers may be expressions."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor | Buffer) -> Layout:
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @staticmethod
    def contiguous(shape: Sequence[int], dtype: torch.dtype) -> Layout:
        strides: list[Any] = [1] * len(shape)
        for axis in reversed(range(1, len(shape))):
            strides[axis - 1] = strides[axis] * maximum(shape[axis], 1)
        return Layout(tuple(shape), tuple(strides), dtype)


@dataclass(frozen=True, eq=False, slots=True)
class Buffer:
    """A view of one of a plan's slots. It has the parts of a tensor's interface that planning needs, and no data."""

    planner: Planner
    slot: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    offset: int = 0
    """In bytes."""
    is_whole: bool = True
    """Whether it is its slot's own tensor, and no other view of it."""

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def is_aligned(self) -> bool:
        """Whether it starts on a multiple of 16 bytes."""
        return self.planner.is_aligned(self.slot) and bool(self.offset % VECTOR_BYTES == 0)

    def numel(self) -> int:
        return math.prod(self.shape)

    def stride(self) -> tuple[int, ...]:
        return self.strides

    def new_empty(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> Buffer:
        return self.planner.empty(shape, dtype or self.dtype)

    def new_full(self, shape: Sequence[int], value: float, dtype: torch.dtype | None = None) -> Buffer:
        return self.new_empty(shape, dtype).fill_(value)

    def fill_(self, value: Any) -> Buffer:
        self.planner.compute(Tensor.fill_, self, value)
        return self

    def as_strided(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Buffer:
        """Return another view, which starts `offset` elements after this one."""
        start = self.offset + offset * self.itemsize
        return Buffer(self.planner, self.slot, tuple(shape), tuple(strides), self.dtype, start, is_whole=False)

    def permute(self, *axes: int) -> Buffer:
        return self.as_strided([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    @property
    def mT(self) -> Buffer:
        return self.permute(*range(self.ndim - 2), -1, -2)

    def clone(self) -> Buffer:
        """Return a contiguous, aligned copy."""
        copy = self.new_empty(self.shape)
        self.planner.compute(Tensor.copy_, copy, self)
        return copy

    def contiguous(self) -> Buffer:
        wanted = Layout.contiguous(self.shape, self.dtype).strides
        is_contiguous = all(a == b or n == 1 for n, a, b in zip(self.shape, self.strides, wanted, strict=True))
        return self if is_contiguous else self.clone()

    def apply(self, function: Callable[..., Tensor], *arguments: Any) -> Buffer:
        """Return `function(tensor, *arguments)` for a function of PyTorch's operations and concrete sizes.

        It is tried on a tensor without data. A view then costs a call nothing, and anything else becomes a step.
        """
        tensor = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")
        result = function(tensor, *arguments)
        if result.untyped_storage() is not tensor.untyped_storage():
            return self.planner.compute_new(result.shape, result.dtype, function, self, *arguments)
        view = replace(self, dtype=result.dtype)
        return view.as_strided(result.shape, result.stride(), int(result.storage_offset()))

    def __getitem__(self, index: Any) -> Buffer:
        return self.apply(operator.getitem, index)

    def flatten(self, start: int = 0, end: int = -1) -> Buffer:
        return self.apply(Tensor.flatten, start, end)

    def view(self, form: torch.dtype | Sequence[int]) -> Buffer:
        return self.apply(Tensor.view, form)


class Descriptor(NamedTuple):
    """A kernel's argument: a TMA descriptor of a buffer, which pads with zeros. Strides count elements."""

    base: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    form: Any
    """One of Triton's descriptors with the dtype, box and shared memory's layout that the kernel is compiled for."""


@dataclass
class NoData:
    """Stands for a tensor where Triton asks for one only to compile."""

    dtype: torch.dtype
    address: int = 0

    def data_ptr(self) -> int:
        return self.address


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to everything in nested tuples that is not a tuple itself. Named tuples keep their types."""
    if not isinstance(tree, tuple):
        return function(tree)
    items = [map_leaves(function, item) for item in tree]
    return tuple.__new__(type(tree), items) if hasattr(tree, "_fields") else tuple(items)
