"""A kernel's parameters and symbols, under names that depend on the program alone."""

from __future__ import annotations

import builtins
import dataclasses
import keyword
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._algebra.expressions import ONE, ZERO, Expr, Kind, Var, of
from .._algebra.layout import Axis, Layout
from .._names import Names
from .._symbol import Symbol
from .._tensor import Tensor
from .functions import Origin

_INTERPRETERS = "interpreter_semantic", "_logical", "_not", "_lone_element", "_every_element", "_declared", "_bfloat16"
_RESERVED = {"triton", "tl", "libdevice", *_INTERPRETERS, *dir(builtins), *keyword.kwlist} - {"input", "filter"}


class Jagged(NamedTuple):
    dim: int
    length: Var
    """Of the program's sequence."""
    longest: Var
    total: Var
    offsets: str


@dataclass(frozen=True, eq=False)
class Parameter:
    name: str
    variable: str
    """In the generated source: a pointer, or a scalar."""
    origin: Origin
    root: Tensor
    shape: tuple[Expr, ...]
    strides: tuple[Var, ...]
    layout: Layout
    jagged: Jagged | None

    @property
    def is_scalar(self) -> bool:
        return not self.shape

    @property
    def grid(self) -> tuple[Axis, ...]:
        return self.layout.levels[0]

    @property
    def middle(self) -> tuple[Axis, ...]:
        return tuple(axis for level in self.layout.levels[1:-1] for axis in level)

    @property
    def block(self) -> tuple[Axis, ...]:
        return self.layout.levels[-1] if len(self.layout.levels) > 1 else ()


class Dimension(NamedTuple):
    """Of an argument, and the size that the arrangement takes it to have."""

    parameter: int
    dim: int
    size: Expr


class Interface:
    def __init__(self, name: str, arranged: Sequence[tuple[str, Origin, Tensor]], hints: Mapping[str, Any]) -> None:
        """`hints` are the user's globals, in which an unnamed block size may have a name."""
        self.names = Names(_RESERVED)
        self.name = self.names.new(name)
        self.metas: list[Var] = []
        self.constexprs: dict[str, Var] = {}
        """By the keyword that gives each."""
        self.read: list[Dimension] = []
        """Where each size variable gets its value."""
        self.checked: list[Dimension] = []
        self._renamed: dict[Var, Var] = {}
        self._hints = {value._expr.atom: key for key, value in list(hints.items()) if isinstance(value, Symbol)}
        layouts = [_layout(*each) for each in arranged]
        variables = {each for layout in layouts for expr in layout.expressions() for each in expr.variables}
        variables |= {each for _, _, tensor in arranged for size in _sizes(tensor) for each in size.variables}
        for variable in sorted(variables, key=lambda each: (each.serial, each.name, each.kind.name)):
            if variable.kind is Kind.META or (variable.kind is Kind.CONSTEXPR and not variable.serial):
                self._adopt_symbol(variable)
        jaggeds = [self._bind(at, name, tensor.source) for at, (name, _, tensor) in enumerate(arranged)]
        self.parameters = [
            self._parameter(at, *each, layout, jagged)
            for at, (each, layout, jagged) in enumerate(zip(arranged, layouts, jaggeds, strict=True))
        ]

    def adopt(self, expr: Expr, origin: Origin) -> Expr:
        """A user's expression, in the kernel's own variables."""
        values = {}
        for variable in sorted(expr.variables, key=lambda each: (each.serial, each.name)):
            if variable.kind is not Kind.INDEX:
                values[variable] = of(self._renamed.get(variable) or self._adopt_new(variable, origin))
        return expr.substitute(values)

    def on_host(self, expr: Expr) -> Expr:
        """With the longest sequence in place of each program's own."""
        jaggeds = (each.jagged for each in self.parameters if each.jagged)
        return expr.substitute({each.length: of(each.longest) for each in jaggeds})

    def _adopt_new(self, variable: Var, origin: Origin) -> Var:
        if variable.kind is Kind.META or (variable.kind is Kind.CONSTEXPR and not variable.serial):
            return self._adopt_symbol(variable)
        if variable.kind is not Kind.FREE:
            raise origin.error(f"{variable.name} is a size of a tensor that is no parameter of the kernel")
        namesakes = (self._renamed.get(Var(variable.name, kind)) for kind in (Kind.CONSTEXPR, Kind.META))
        namesake = next(filter(None, namesakes), None)
        if namesake is None:
            raise origin.error(f"the symbol {variable.name} has no value: make it constexpr or meta")
        return namesake

    def _adopt_symbol(self, variable: Var) -> Var:
        wish = self._hints.get(variable, "BLOCK") if variable.serial else variable.name
        name = self.names.new(wish if wish.isidentifier() else "BLOCK")
        renamed = self._renamed[variable] = dataclasses.replace(variable, name=name, serial=0)
        if variable.kind is Kind.META:
            self.metas.append(renamed)
        else:
            self.constexprs[variable.name] = renamed
        return renamed

    def _bind(self, at: int, name: str, root: Tensor) -> Jagged | None:
        jagged = None
        for dim, sizes in enumerate(zip(root._declared, (axis.size for axis in root._axes), strict=True)):
            if dim == root.jagged_dim:
                length = Var(f"{name}_length", Kind.LENGTH)
                longest, total = (Var(self.names.new(f"{name}_{what}"), Kind.SIZE) for what in ("longest", "total"))
                jagged = Jagged(dim, length, longest, total, self.names.new(f"{name}_offsets"))
                assert isinstance(sizes[0].atom, Var)
                self._renamed.setdefault(sizes[0].atom, length)
                self.read.append(Dimension(at, dim, of(longest)))
                continue
            for size in sizes:
                variable = size.atom
                is_own = size is sizes[0] and isinstance(variable, Var) and variable.kind is not Kind.LENGTH
                if isinstance(variable, Var) and variable not in self._renamed and (is_own or not variable.serial):
                    kind = Kind.SIZE if variable.kind is Kind.FREE else variable.kind
                    new = self.names.new(f"{name}_size_{dim}")
                    self._renamed[variable] = dataclasses.replace(variable, name=new, kind=kind, serial=0)
                    self.read.append(Dimension(at, dim, of(self._renamed[variable])))
        return jagged

    def _parameter(
        self, at: int, name: str, origin: Origin, tensor: Tensor, layout: Layout, jagged: Jagged | None
    ) -> Parameter:
        root, own = tensor.source, {}
        if root.other is not None and not isinstance(root.other, numbers.Real):
            raise origin.error(f"the `other` of {name} must be a number, got {root.other!r}")
        if jagged is not None:  # Each argument has offsets of its own, even if they share a root.
            if root._axes[jagged.dim].size != root._declared[jagged.dim]:
                raise origin.error(f"the jagged size of {name} cannot be pinned")
            own = {each: of(jagged.length) for each in root._declared[jagged.dim].variables}
            self._renamed[jagged.length] = jagged.length

        def adopt(expr: Expr) -> Expr:
            return self.adopt(expr.substitute(own), origin)

        for dim, size in dict.fromkeys((at % root.ndim, size) for at, size in enumerate(_sizes(tensor))):
            if dim != root.jagged_dim and Dimension(at, dim, adopt(size)) not in self.read:
                self.checked.append(Dimension(at, dim, adopt(size)))
        variable = self.names.new(f"{name}_ptr" if root.ndim else name)
        strides = (Var(self.names.new(f"{name}_stride_{dim}"), Kind.SIZE, least=None) for dim in range(root.ndim))
        shape = tuple(adopt(axis.size) for axis in root._axes)
        layout = layout.map(adopt)
        if jagged is not None:
            units = {index: ZERO for level in layout.levels for index, size in level if size == ONE}
            batch = layout.coordinates[0].substitute(units)
            moving = {each for each in batch.variables if each.kind in (Kind.INDEX, Kind.LENGTH)}
            if not moving <= {axis.index for axis in layout.levels[0]}:
                raise origin.error(f"{name} is jagged, so each program must stay within one entry of its batch")
            layout = layout._replace(coordinates=(batch, *layout.coordinates[1:]))
        return Parameter(name, variable, origin, root, shape, tuple(strides), layout, jagged)


def _sizes(tensor: Tensor) -> list[Expr]:
    """Those that its root was declared with, and then those that it has now."""
    return [*tensor.source._declared, *(axis.size for axis in tensor.source._axes)]


def _layout(name: str, origin: Origin, tensor: Tensor) -> Layout:
    try:
        return tensor._layout()
    except ValueError as error:
        raise origin.error(f"{name}: {error}") from None
