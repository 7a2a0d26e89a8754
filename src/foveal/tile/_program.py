"""A lowered kernel, and what a launch has to work out about it from its arguments' sizes and strides."""

from __future__ import annotations

import ast
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from . import _reaches
from ._algebra.expressions import ONE, ZERO, Expr, Kind, Var, apply, of, product
from ._algebra.layout import PROGRAM, Guard
from ._algebra.printing import evaluator, text
from ._lowering import lower
from ._lowering.boxes import box_of
from ._lowering.functions import Bound, KernelError, Origin
from ._lowering.interface import Interface, Parameter
from ._lowering.pointers import may_write_through
from ._lowering.premises import may_hold
from ._tensor import Tensor
from ._triton import allows_tf32, lock

NARROW = 2**31
"""Offsets below this are computed in 32 bits. It also bounds the number of programs."""

Values = dict[str, Any]
"""Of sizes, strides and symbols, by their names in the generated source."""


class Variant(NamedTuple):
    """What the generated source may take for granted. The default serves every launch."""

    settled: frozenset[int] = frozenset()
    """The doubts that are not negative, whose masks it leaves out."""
    is_wide: bool = True
    """Whether strides and addresses have 64 bits."""
    is_long: bool = True
    """Whether sizes and indices have too."""
    boxes: tuple[tuple[int, int], ...] = ()
    """The parameters that go through descriptors, each with its contiguous dimension."""
    booleans: tuple[int, ...] = ()
    """The outputs of dtype bool, to which Triton would store a number's lowest byte."""
    bytes_of_floats: tuple[int, ...] = ()
    """The tensors of 8-bit floats, to which Triton cannot cast an integer."""
    others: tuple[tuple[int, int], ...] = ()
    """The tensors of integers whose `other` is a float beyond their range, each with the nearest integer."""
    precision: str | None = None
    """The `input_precision` of products that name none. None leaves it to Triton, which takes TF32."""

    def type_of(self, variable: Var) -> str:
        """Triton's, for a size, a stride or a symbol."""
        if variable.kind is not Kind.SIZE:
            return "constexpr"
        is_stride = variable.least is None
        return "i64" if self.is_long or (self.is_wide and is_stride) else "i32"


def padded(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def _is_power_of_two(size: Expr) -> bool:
    if len(size.terms) != 1:
        return False
    return padded(size.terms[0][1]) == size.terms[0][1] and all(getattr(a, "power_of_two", False) for a in size.atoms())


class Program:
    def __init__(
        self,
        name: str,
        application: Bound,
        origin: Origin,
        arranged: Sequence[tuple[str, Origin, Tensor]],
        hints: Mapping[str, Any],
    ) -> None:
        self.origin = origin
        self.interface = interface = Interface(name, arranged, hints)
        self.parameters = interface.parameters
        with lock:
            self.body, self.names = lower(application, interface, origin)
        self.padded = {size: self._padded(size) for size in self.body.padded}
        """The sizes of blocks as powers of two, which may be variables of their own."""
        self.derived = {
            wide.atom: size
            for size, wide in self.padded.items()
            if wide != size and isinstance(wide.atom, Var)
        }  # fmt: skip
        tensors = [each for each in self.parameters if not each.is_scalar]
        placed = {place.parameter for _, place in self.body.places if not place.is_root}
        self.grids = {
            each: tuple(interface.on_host(axis.size) for axis in each.grid)
            for each in tensors
            if each is tensors[0] or each in placed or each.jagged
        }
        """Of the parameters that are placed by a program's number."""
        self.grids_may_differ = bool(tensors) and tensors[0].root._sets_grid
        """Otherwise they must agree in their number of programs."""
        self.programs = product(self.grids[tensors[0]]) if tensors else ONE
        self.needs = list(
            dict.fromkeys(
                (each, need._replace(value=interface.on_host(need.value)))
                for each in tensors
                for need in each.layout.needs
            )
        )
        self.guards = {each: tuple(self._guards(each)) for each in tensors if each in placed or each.jagged}
        every = [guard for guards in self.guards.values() for guard in guards]
        every += [guard for _, place in self.body.places for guard in place.guards]
        self.grid = self.grids[tensors[0]] if tensors else ()
        self.likeness = {each: _likeness(grid, self.grid) for each, grid in self.grids.items()}
        """Is not negative where a parameter's grid has the shape of the first one's."""
        slacks = [*(guard.slack for guard in every), *self.likeness.values()]
        self.doubts = list(dict.fromkeys(slack for slack in slacks if slack and _is_doubt(slack)))
        """Each says, if it is not negative, that some masks or some arithmetic are needless."""
        ends = {each: self.end_of(each) for each in self.guards}
        indexing = _reaches.Indexing(interface, self.body, self.padded, ends)
        indices = dict.fromkeys(_reaches.of_indices(indexing))
        self.reaches = list(indices | dict.fromkeys(_reaches.of_addresses(indexing)))
        """If all are below `NARROW`, 32 bits hold every index and offset."""
        self._index_count = len(indices)
        self.boxes = {at: box for at, each in enumerate(self.parameters) if (box := box_of(each, self.body))}
        self.written = [at for at, each in enumerate(self.parameters) if self.body.used(each, "store", "pointer")]
        """The tensors that a launch may conceivably write. `changed` is closer."""
        self._writes = {at: list(self._premises_of_writes(self.parameters[at])) for at in self.written}

        self._derive = evaluator(list(self.derived.values()))
        self._needs = evaluator([need.value for _, need in self.needs])
        self._counts = evaluator([product(grid) for grid in self.grids.values()])
        self._doubts, self._extents = evaluator(self.doubts), evaluator(self.reaches)
        self.checked_sizes = evaluator([interface.on_host(each.size) for each in interface.checked])
        if not self.grids_may_differ:
            self._refuse_constant_grids()

    def _padded(self, size: Expr) -> Expr:
        if size.constant is not None:
            return of(padded(size.constant))
        if _is_power_of_two(size):
            return size
        name = self.names.new(f"{size.atom.name}_padded" if isinstance(size.atom, Var) else "PADDED")
        return of(Var(name, Kind.CONSTEXPR, least=1))

    def end_of(self, parameter: Parameter) -> Guard | None:
        """The guard that keeps programs past the end of a parameter's grid away from it, if there can be any."""
        count = product(self.grids[parameter])
        if not self.grids_may_differ or (count - self.programs).is_nonnegative:
            return None
        return Guard(of(PROGRAM), count, count - self.programs)

    def _guards(self, parameter: Parameter) -> Iterator[Guard]:
        if (end := self.end_of(parameter)) is not None:
            yield end
        yield from (Guard(of(index), size, None) for index, size in parameter.grid if size.has(Kind.LENGTH))
        for index, size in parameter.block:
            if self.padded.get(size, size) != size:
                yield Guard(of(index), size, size - self.padded[size])
        yield from parameter.layout.guards

    def _refuse_constant_grids(self) -> None:
        counts = {each: product(grid).constant for each, grid in self.grids.items()}
        for each, count in counts.items():
            is_optional = each in self.body.premises and all(tests for _, tests in self.body.premises[each])
            if None not in (count, self.programs.constant) and count != self.programs.constant and not is_optional:
                raise self._disagreement(each, {})

    def idle(self, constants: Mapping[str, Any]) -> frozenset[Parameter]:
        """The tensors that go unused with these constexpr scalars, so that any placeholder will do for them."""
        tensors = [each for each in self.parameters if not each.is_scalar]
        return frozenset(
            each
            for each in tensors[1:]
            if not each.jagged and not any(may_hold(tests, constants) for _, tests in self.body.premises.get(each, ()))
        )

    def _premises_of_writes(self, parameter: Parameter) -> Iterator[tuple[ast.expr, ...]]:
        is_pointer_written = self.body.used(parameter, "pointer") and may_write_through(parameter, self.body)
        for use, tests in self.body.premises[parameter]:
            if use == "store" or (use == "pointer" and is_pointer_written):
                yield tests

    def changed(self, constants: Mapping[str, Any]) -> tuple[int, ...]:
        """The positions of the tensors that are written with these constexpr scalars."""
        return tuple(at for at, writes in self._writes.items() if any(may_hold(tests, constants) for tests in writes))

    def complete(self, values: Values) -> Values:
        """With the padded sizes."""
        sizes = map(padded, self._derive(values))
        return values | {variable.name: size for variable, size in zip(self.derived, sizes, strict=True)}

    def broken_need(self, values: Values, idle: frozenset[Parameter]) -> KernelError | None:
        for (parameter, need), value in zip(self.needs, self._needs(values), strict=True):
            if value < need.least and parameter not in idle:
                return parameter.origin.error(f"{parameter.name}: {need.complaint(value)} for {text(need.value)}")
        return None

    def count(self, values: Values, idle: frozenset[Parameter]) -> int:
        """The number of programs. Raises if grids that must agree on it do not."""
        if error := self.broken_need(values, idle):
            raise error
        counts = self._counts(values) or [1]
        for each, count in zip(self.grids, counts, strict=False):
            if count != counts[0] and each not in idle and not self.grids_may_differ:
                raise self._disagreement(each, values)
        if counts[0] >= NARROW:
            raise self.origin.error(f"a launch has at most {NARROW - 1} programs, got {counts[0]}: use larger tiles")
        return counts[0]

    def _disagreement(self, parameter: Parameter, values: Values) -> KernelError:
        first = next(iter(self.grids))

        def shown(each: Parameter) -> str:
            grid = self.grids[each]
            is_known = all(variable.name in values for size in grid for variable in size.variables)
            return (
                f"{each.name} has the outermost shape {tuple(evaluator(grid)(values) if is_known else map(text, grid))}"
            )

        return parameter.origin.error(
            f"the grids disagree in their number of programs: {shown(first)}, but {shown(parameter)}"
        )

    def variant(self, values: Values, types: Sequence[str]) -> Variant:
        """The leanest without descriptors, for complete values."""
        settled = frozenset(at for at, slack in enumerate(self._doubts(values)) if slack >= 0)
        booleans = tuple(at for at in self.written if types[at] == "*u1")
        bytes_of_floats = tuple(at for at, type_ in enumerate(types) if type_.startswith("*fp8"))
        overflows = [extent >= NARROW for extent in self._extents(values)]
        is_wide, is_long = any(overflows), any(overflows[: self._index_count])
        return Variant(settled, is_wide, is_long, (), booleans, bytes_of_floats, self.others(types))

    def precision(self, types: Sequence[str], is_nvidia: bool) -> str | None:
        """For `Variant.precision`: float32 input loses no digits in a product, unless PyTorch's switch allows TF32.

        Three TF32 products come close to float32 on NVIDIA's tensor cores. "ieee" would not use those.
        """
        pairs = zip(self.parameters, types, strict=False)
        reads_float32 = any(type_ == "*fp32" and self.body.used(each, "load", "pointer") for each, type_ in pairs)
        if not (self.body.has_product and reads_float32) or allows_tf32():
            return None
        return "tf32x3" if is_nvidia else "ieee"

    def others(self, types: Sequence[str]) -> tuple[tuple[int, int], ...]:
        """Triton's cast of such a float is undefined."""
        found = []
        for at, (parameter, type_) in enumerate(zip(self.parameters, types, strict=False)):
            other = parameter.root.other
            if other is not None and not isinstance(other, numbers.Integral) and type_.startswith(("*i", "*u")):
                count = 1 << int(type_[2:])
                least = -count // 2 if type_[1] == "i" else 0
                if other < least or other >= least + count:
                    found.append((at, least if other < least else least + count - 1))
        return tuple(found)


def _likeness(grid: Sequence[Expr], other: Sequence[Expr]) -> Expr | None:
    if len(grid) != len(other):
        return None
    return -sum((apply("<", a, b) + apply("<", b, a) for a, b in zip(grid, other, strict=True) if a != b), ZERO)


def _is_doubt(slack: Expr) -> bool:
    return slack.constant is None and not slack.has(Kind.INDEX, Kind.LENGTH)
