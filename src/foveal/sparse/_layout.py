"""`sparse.Layout`."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from .._core.patterns import Blocks
from .._core.patterns.checks import is_capturing
from .._runtime.torch_compat import check_symbolic, pytree
from ._checks import (
    FORMAT,
    Shape,
    broadcast,
    check_dense,
    check_format,
    check_room,
    check_same,
    checked_block_size,
    is_same,
    reserve,
)
from ._memory import Memory
from ._operators import sparse_index
from ._tracing import call_operator_method

T = TypeVar("T")


class Layout:
    """Which blocks of a matrix are present, with the index tables that operations read. It never changes.

    Making one from a mask waits for the device once, to count its blocks. So does the first `&`, `|` or `@` of two
    layouts, whose result is remembered. Share one object between tensors: layouts compare by identity.

    Args:
        mask: `[*batch, block rows, block columns]` of bools, or of 0 and 1 in any dtype. It is copied.
    """

    __array_ufunc__ = None
    _transpose_of: Any = None
    """A weak reference, if this is some layout's `mT`."""

    def __init__(self, mask: Tensor) -> None:
        check_dense("layout", mask, 2)
        check_room(tuple(mask.shape))
        reserve(tuple(mask.shape), mask.device)
        if mask.dtype != torch.bool:
            if not torch.compiler.is_compiling() and not _may_wait(mask).eq(0).logical_or_(mask == 1).all():
                raise ValueError(f"layout must hold only 0 or 1, got {mask[(mask != 0) & (mask != 1)][0].item()}")
            mask = mask != 0
        self._build(mask, None)

    def _build(self, mask: Tensor, count: int | None) -> None:
        if count is None:
            count = _may_wait(mask).count_nonzero().item()  # type: ignore[assignment]
            check_symbolic(count >= 0)  # type: ignore[operator]
        reserve(tuple(mask.shape), mask.device, count)  # type: ignore[arg-type]
        with _outside_inference():
            self._hold(tuple(sparse_index(mask, count)))

    def _hold(self, index: tuple[Tensor, ...]) -> None:
        self._index, self._memory = index, Memory()

    @classmethod
    def _counted(cls, mask: Tensor, count: int) -> Layout:
        """Without waiting. `count` must be right."""
        layout = object.__new__(cls)
        layout._build(mask, count)
        return layout

    def _recall(self, key: str, make: Callable[[], T], partner: Layout | None = None, sizes: Shape = ()) -> T:
        return self._memory.recall(key, sizes, partner, self._index[0].device, make)

    @property
    def _slots(self) -> Tensor:
        return self._index[0]

    @property
    def _grid(self) -> Shape:
        return tuple(self._index[0].shape)

    @property
    def mask(self) -> Tensor:
        """A new bool tensor."""
        return self._index[0] >= 0

    @property
    def shape(self) -> torch.Size:
        """`[*batch, block rows, block columns]`"""
        return self._index[0].shape

    @property
    def device(self) -> torch.device:
        return self._index[0].device

    @property
    def count(self) -> int:
        """How many blocks are present."""
        return self._index[2].shape[0]

    @property
    def density(self) -> float:
        """Their share of all blocks."""
        return self.count / max(self._slots.numel(), 1)

    @property
    def mT(self) -> Layout:
        """With rows and columns swapped."""
        return self._recall("mT", self._transposed)

    def _transposed(self) -> Layout:
        """Twice gives the first layout, where a chain of new ones would all stay alive."""
        if torch.compiler.is_compiling():
            return Layout._counted(self.mask.mT, self.count)
        layout = None if self._transpose_of is None else self._transpose_of()
        if layout is None:
            layout = Layout._counted(self.mask.mT, self.count)
            layout._transpose_of = weakref.ref(self)
        return layout

    def is_row_striped(self) -> bool:
        """Whether each block row is wholly present or wholly absent. The first call waits for the device."""
        return self._recall(
            "is striped", lambda: bool(_may_wait(self.mask).any(-1).sum() * self.shape[-1] == self.count)
        )

    def to(self, device: torch.device | str | int) -> Layout:
        """On another device. Tensors that shared this layout share the copy."""
        target = torch.empty(0, device=device).device
        if target == self.device:
            return self
        return self._memory.recall(f"on {target}", (), None, target, lambda: self._moved(target))

    def _moved(self, device: torch.device) -> Layout:
        layout = object.__new__(Layout)
        layout._hold(tuple([table.to(device) for table in self._index]))
        return layout

    def pattern(self, block_size: int) -> Blocks:
        """For `foveal.attention`, where the batch axes broadcast to `[batch, heads]`."""
        return Blocks(self.mask, checked_block_size(block_size))

    def __and__(self, other: Layout | Tensor) -> Layout:
        return self._joined("&", torch.logical_and, other)

    def __or__(self, other: Layout | Tensor) -> Layout:
        return self._joined("|", torch.logical_or, other)

    def _joined(self, sign: str, join: Callable[[Tensor, Tensor], Tensor], given: Layout | Tensor) -> Layout:
        if given is self:
            return self
        own, theirs = self._grid, layout_shape("the other layout", given)
        check_same("device", "one layout", self.device, "the other", given.device)
        check_same("block rows and columns", "one layout", own[-2:], "the other", theirs[-2:])
        grid = *broadcast("one layout", own[:-2], "the other", theirs[:-2]), *own[-2:]
        check_room(grid)
        other = as_layout("the other layout", given)

        def make() -> Layout | str:
            """Names a side that equals the result, so that its blocks need not move."""
            reserve(grid, self.device)
            joined = Layout(join(self.mask, other.mask))
            for name, side in () if torch.compiler.is_compiling() else (("self", self), ("other", other)):
                if is_same(side._grid, joined._grid) and side.count == joined.count:
                    return name
            return joined

        found = self._recall(sign, make, other)
        return found if isinstance(found, Layout) else self if found == "self" else other

    def __matmul__(self, other: Layout | Tensor) -> Layout:
        """The blocks that a product of matrices with these layouts can fill."""
        return product_of("exact", self, other)

    def __bool__(self) -> NoReturn:
        raise TypeError("a Layout has no truth value; join layouts with & and |, not `and` and `or`, or test its count")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """PyTorch's functions take a layout for its mask."""
        if (result := call_operator_method(args, ("__and__", "__or__", "__matmul__"))) is not None:
            return result
        args, kwargs = pytree.tree_map_only(Layout, lambda layout: layout.mask, (args, kwargs or {}))
        return function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"Layout(shape={self._grid}, count={self.count}, device='{self.device}')"

    def __deepcopy__(self, memo: dict[int, Any]) -> Layout:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {"version": FORMAT, "mask": self.mask, "count": self.count}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(state, "Layout")
        mask, count = state.get("mask"), state.get("count")
        is_whole = isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.ndim >= 2 and type(count) is int
        if is_whole:
            check_room(tuple(mask.shape))  # type: ignore[union-attr]
        if not (is_whole and (mask.is_meta or mask.count_nonzero() == count)):  # type: ignore[union-attr]
            raise ValueError(f"a saved Layout is damaged: it must hold a bool mask with {count} blocks")
        self._build(mask, count)  # type: ignore[arg-type]


def _outside_inference() -> contextlib.AbstractContextManager[Any]:
    """Tables outlive inference mode, whose tensors autograd refuses."""
    return contextlib.nullcontext() if torch.compiler.is_compiling() else torch.inference_mode(False)


def _may_wait(mask: Tensor) -> Tensor:
    if not torch.compiler.is_compiling() and (mask.is_meta or is_capturing(mask.device)):
        raise ValueError(
            "a new layout must count its blocks, which it cannot do on the meta device or while a CUDA graph is "
            "captured: make it before, or run the step once before"
        )
    return mask


def layout_shape(name: str, layout: Any, block: int = 1) -> Shape:
    """The shape of a layout or mask, so that a mask can be refused before its tables are made."""
    if not isinstance(layout, Layout):
        if not isinstance(layout, Tensor):
            raise TypeError(f"{name} must be a Layout or a tensor, got {type(layout).__name__}")
        check_dense(name, layout, 2)
    grid = tuple(layout.shape)
    check_room(grid, block)
    return grid


def as_layout(name: str, layout: Any) -> Layout:
    if isinstance(layout, Layout):
        return layout
    layout_shape(name, layout)
    return Layout(layout)


def _product_mask(rule: str, left: Tensor, right: Tensor) -> Tensor:
    if rule == "exact":
        return left.float() @ right.float() > 0
    rows, columns = left.any(-1, True), right.any(-2, True)
    return rows & columns if rule == "both" else rows | columns


def product_of(rule: str, left: Any, right: Any) -> Layout:
    """`product_layout` for a valid rule. The left layout remembers the result."""
    before, after = layout_shape("the left layout", left), layout_shape("the right layout", right)
    check_same("device", "the left layout", left.device, "the right", right.device)
    if before[-1] != after[-2]:
        raise ValueError(f"the left layout's columns must be the right's rows, got shapes {before} and {after}")
    grid = *broadcast("the left layout", before[:-2], "the right", after[:-2]), before[-2], after[-1]
    check_room(grid)
    first, second = as_layout("the left layout", left), as_layout("the right layout", right)

    def make() -> Layout:
        reserve(grid, first.device)
        return Layout(_product_mask(rule, first.mask, second.mask))

    return first._recall(rule, make, second)
