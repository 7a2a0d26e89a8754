"""`Tensor`: a level of an arrangement."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _operations as operations
from ._algebra.expressions import Expr, Kind, Var, of, serials
from ._algebra.layout import Axis, Layout, Need, Step, resolve
from ._algebra.printing import text
from ._names import checked
from ._symbol import Symbol, expression, integer, shown, symbol

Size = int | Symbol
Substitutions = Mapping[Any, Any]


class Tensor:
    """A tensor without data. Meta-operations return a new one, and act on this level only; `dtype` is the next inwards.

    Args:
        ndim, shape: one of the two. Integer sizes are compiled in, and `None` sizes are read from the argument.
        dtype: the element type, which only export needs.
        jagged_dim: the dimension in which the argument, a nested tensor of layout `torch.jagged`, is ragged.
        other: what an invalid element loads as. The default is 0.
        shape_options: `Symbol` keywords for the sizes that are read: one dict for all, or a dict or `None` for each.
        constexpr: makes a scalar, `Tensor(0)`, a compile-time value.
        value: that scalar's value in an exported kernel.
        name: for the sizes' symbols.
    """

    _sets_grid = False
    """Whether, as a kernel's first tensor, it allows the others any number of programs. Only ninetoothed's does."""

    def __init__(
        self,
        ndim: int | None = None,
        shape: Iterable[Size | None] | None = None,
        dtype: Any = None,
        jagged_dim: int | None = None,
        other: float | None = None,
        shape_options: Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None = None,
        constexpr: bool | None = None,
        value: Any = None,
        name: str | None = None,
    ) -> None:
        given = _given_shape(ndim, shape)
        if constexpr and given:
            raise ValueError(f"only a scalar can be constexpr, got ndim {len(given)}")
        if value is not None and not constexpr:
            raise ValueError(f"value needs constexpr=True, got value={value!r} without it")
        if jagged_dim is not None:
            jagged_dim = operations.dimension(jagged_dim, len(given))
            if jagged_dim == 0 or given[jagged_dim] is not None:
                raise ValueError(f"jagged_dim must follow the batch and have no fixed size, got {jagged_dim}")
        self.name = f"tensor_{next(serials)}" if name is None else checked("name", name)
        self.dtype, self.jagged_dim, self.other = dtype, jagged_dim, other
        self.constexpr, self.value, self.source = bool(constexpr), value, self
        if shape_options is None or isinstance(shape_options, Mapping):
            shape_options = [shape_options] * len(given)
        options = operations.per_axis("shape_options", shape_options, len(given))
        self._declared = tuple(self._size(dim, size, options[dim]) for dim, size in enumerate(given))
        self._axes = tuple(map(operations.axis, self._declared))
        self._steps: tuple[Step, ...] = ()
        self._needs = _open(Need(size, 0, "a size") for size in self._declared)

    def _size(self, dim: int, size: Size | None, options: Mapping[str, Any] | None) -> Expr:
        if size is not None:
            return expression("a size", size)
        kind = Kind.LENGTH if dim == self.jagged_dim else Kind.SIZE
        variable = of(Var(f"{self.name}_size_{dim}", kind, next(serials)))
        if not options or kind is Kind.LENGTH:
            return variable
        if options.get("meta"):
            raise ValueError("a size is read from the argument, so shape_options cannot make it meta")
        return Symbol(symbol(variable), **options)._expr

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(shown(axis.size) for axis in self._axes)

    @shape.setter
    def shape(self, shape: Iterable[Size]) -> None:
        sizes = operations.sizes("shape", shape, self.ndim)
        self._needs += _open(Need(size, 0, "a size") for size in sizes)
        self._axes = tuple(self._resized(axis, size) for axis, size in zip(self._axes, sizes, strict=True))

    def _resized(self, old: Axis, size: Expr) -> Axis:
        """A root's new size is checked at launch. Any other must not reach elements that no step would test."""
        unguarded = {each for step in self._steps if step.is_exact for each in step.value.variables}
        unguarded |= {axis.index for axis in self.source._axes if self.source is not self}
        if size == old.size or old.index not in unguarded:
            return Axis(old.index, size)
        new = operations.axis(size)
        self._steps += (Step(old, of(new.index)),)
        return new

    @property
    def ndim(self) -> int:
        return len(self._axes)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[operations.dimension(dim, self.ndim)]

    def innermost(self) -> Tensor:
        return self._levels()[-1]

    def tile(
        self,
        tile_shape: Iterable[Size],
        strides: Iterable[Size] | None = None,
        dilation: Iterable[Size] | None = None,
        floor_mode: bool = False,
    ) -> Tensor:
        """Cut into windows, which become a new level beneath. -1 is the whole size, or as a stride the tile's size.

        `floor_mode` drops a last window that is cut off.
        """
        return self._changed(operations.tile(self._axes, tile_shape, strides, dilation, floor_mode))

    def expand(self, shape: Iterable[Size]) -> Tensor:
        """Repeat index 0 along each dimension, but for those given as -1."""
        return self._changed(operations.expand(self._axes, shape))

    def squeeze(self, dim: int | Iterable[int]) -> Tensor:
        """Remove dimensions, taking their index 0."""
        return self._changed(operations.squeeze(self._axes, dim))

    def unsqueeze(self, dim: int) -> Tensor:
        return self._changed(operations.unsqueeze(self._axes, dim))

    def permute(self, dims: Iterable[int]) -> Tensor:
        return self._changed(operations.permute(self._axes, dims))

    def flatten(self, start_dim: int | None = None, end_dim: int | None = None) -> Tensor:
        """Merge `shape[start_dim:end_dim]`. Unlike PyTorch's, the end is exclusive."""
        return self._changed(operations.flatten(self._axes, start_dim, end_dim))

    def ravel(self) -> Tensor:
        """Join all levels into one, outermost dimensions first."""
        levels, result = self._levels(), copy.copy(self)
        result._axes = tuple(axis for level in levels for axis in level._axes)
        result._steps = tuple(step for level in levels for step in level._steps)
        result._needs = tuple(need for level in levels for need in level._needs)
        result.dtype = levels[-1].dtype
        return result

    def pad(self, pad: Iterable[Sequence[Size]]) -> Tensor:
        """Add invalid elements: a `(before, after)` pair per dimension, first dimension first."""
        return self._changed(operations.pad(self._axes, pad))

    def __getitem__(self, key: Any) -> Tensor:
        """NumPy's basic indexing, except that slices are not clamped: their excess is invalid."""
        return self._changed(operations.index(self._axes, key))

    __iter__ = None  # Python would otherwise index for ever.

    def subs(self, subs: Substitutions) -> Tensor:
        """The same arrangement with values for symbols, and for root tensors `{"shape": ...}` or a `Tensor`."""
        values = _values(subs)
        return self._mapped(lambda expr: expr.substitute(values))

    def eval(self, subs: Substitutions | None = None) -> NDArray[np.int64]:
        """Each element's row-major position in the root, or -1 if it is invalid, in the shape of all levels joined."""
        concrete = self.subs(subs or {})
        return _positions(concrete._layout(), [axis.size for axis in concrete.source._axes])

    def __repr__(self) -> str:
        inner = "" if self.dtype is None else f", dtype={self.dtype!r}"
        return f"Tensor(shape={self.shape}{inner})"

    def _levels(self) -> list[Tensor]:
        levels = [self]
        while isinstance(inner := levels[-1].dtype, Tensor):
            if any(inner is level for level in levels):
                raise ValueError("a tensor cannot be a level of itself")
            levels.append(inner)
        return levels

    def _layout(self) -> Layout:
        whole, root = self.ravel(), [axis.index for axis in self.source._axes]
        return resolve(root, [level._axes for level in self._levels()], whole._steps, whole._needs)

    def _copy(self) -> Tensor:
        """With levels of its own, so that assigning to one changes no other tensor."""
        levels = [copy.copy(level) for level in self._levels()]
        for outer, inner in itertools.pairwise(levels):
            outer.dtype = inner
        return levels[0]

    def _changed(self, change: operations.Change) -> Tensor:
        result = self._copy()
        if change.beneath is not None:
            inner = copy.copy(result)
            inner._axes, inner._steps, inner._needs = tuple(change.beneath), (), ()
            result.dtype = inner
        result._axes = tuple(change.axes)
        result._steps += tuple(change.steps)
        result._needs += _open(change.needs)
        return result

    def _mapped(self, change: Callable[[Expr], Expr]) -> Tensor:
        result = self._copy()
        source = result if self.source is self else self.source._mapped(change)
        for level in result._levels():
            level.source, level._declared = source, tuple(map(change, level._declared))
            level._axes = tuple(Axis(index, change(size)) for index, size in level._axes)
            level._steps = tuple(Step(Axis(a.index, change(a.size)), change(v), exact) for a, v, exact in level._steps)
            level._needs = _open(need._replace(value=change(need.value)) for need in level._needs)
        return result

    def _renewed(self) -> Tensor:
        """A twin whose sizes are its own."""
        sizes = (size.atom for size in self._declared)
        own = [size for size in sizes if isinstance(size, Var) and size.serial]
        fresh = {size: of(dataclasses.replace(size, serial=next(serials))) for size in own}
        return self._mapped(lambda expr: expr.substitute(fresh))


def _given_shape(ndim: int | None, shape: Iterable[Size | None] | None) -> list[Size | None]:
    if shape is None:
        if ndim is None or integer("ndim", ndim) < 0:
            raise ValueError(f"a Tensor needs a shape, or an ndim of 0 or more, got ndim={ndim}")
        return [None] * ndim
    if not isinstance(shape, Iterable):
        raise TypeError(f"shape must be a sequence of sizes, got {shape!r}")
    return list(shape) if ndim is None else operations.per_axis("shape", shape, ndim)


def _open(needs: Iterable[Need]) -> tuple[Need, ...]:
    """Those that only a launch can check. Raises for any that is broken already."""
    undecided = [need for need in needs if not (need.value - need.least).is_nonnegative]
    for need in undecided:
        if need.value.constant is not None:
            raise ValueError(need.complaint(need.value.constant))
    return tuple(undecided)


def _values(subs: Substitutions) -> dict[Var, Expr]:
    if not isinstance(subs, Mapping):
        raise TypeError(f"subs must be a mapping, got {type(subs).__name__}")
    values: dict[Var, Expr] = {}
    for key, value in subs.items():
        if isinstance(key, Tensor):
            shape = value.shape if isinstance(value, Tensor) else isinstance(value, Mapping) and value.get("shape")
            if shape is None or shape is False:
                raise TypeError(f'subs must map a tensor to {{"shape": ...}} or to a Tensor, got {value!r}')
            source = key.source
            sizes = operations.sizes("a substituted shape", shape, source.ndim)
            pairs = [
                *zip(source._declared, sizes, strict=True),
                *zip((a.size for a in source._axes), sizes, strict=True),
            ]
        elif isinstance(key, (Symbol, int)):  # A size from a shape may be an integer.
            pairs = [(expression("a key", key), expression(f"the value of {key}", value))]
        else:
            raise TypeError(f"a key of subs must be a Symbol or a Tensor, got {key!r}")
        for old, new in pairs:
            if isinstance(old.atom, Var):
                values[old.atom] = new
            elif old != new and (old.constant is not None or not isinstance(key, Tensor)):
                raise ValueError(f"only names can be substituted, got {text(new)} for {text(old)}")
    return values


def _positions(layout: Layout, root_shape: Sequence[Expr]) -> NDArray[np.int64]:
    unknown = sorted({each.name for expr in (*layout.expressions(), *root_shape) for each in expr.variables
                      if each.kind is not Kind.INDEX})  # fmt: skip
    if unknown:
        raise ValueError(f"subs must give a value for {', '.join(unknown)}")
    axes = [axis for level in layout.levels for axis in level]
    shape = [axis.size.evaluate({}) for axis in axes]
    indices = dict(zip((axis.index for axis in axes), np.indices(shape, np.int64, sparse=True), strict=True))
    positions = np.zeros(shape, np.int64)
    for coordinate, size in zip(layout.coordinates, root_shape, strict=True):
        positions = positions * size.evaluate({}) + coordinate.evaluate(indices)
    for index, limit, _ in layout.guards:
        value = index.evaluate(indices)
        positions = np.where(value >= 0 if limit is None else value < limit.evaluate({}), positions, -1)
    return np.asarray(positions)


def _require_tensor(tensor: Any) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"tensor must be a foveal.tile.Tensor, got {type(tensor).__name__}")
    return tensor


def eval(tensor: Tensor, subs: Substitutions | None = None) -> NDArray[np.int64]:
    """`tensor.eval(subs)`."""
    return _require_tensor(tensor).eval(subs)


def subs(tensor: Tensor, subs: Substitutions) -> Tensor:
    """`tensor.subs(subs)`."""
    return _require_tensor(tensor).subs(subs)
