"""The variants of an export: what each takes for granted, and the conditions that grant it."""

from __future__ import annotations

from typing import Any, NamedTuple

from ... import _export as export
from ..._runtime import expressions as ex
from .._algebra.expressions import ONE, Kind, of
from .._lowering.interface import Parameter
from .._program import NARROW, Variant
from .._runtime.compiling import VECTOR_BYTES, Constant, Specialization, itemsize
from .._runtime.loading import Loaded, load
from .._source.writer import write
from .arithmetic import Arithmetic
from .boxes import Described, described
from .design import Design

_ROUND_SIZE = 2**16 * 9 * 5 * 7  # Usual tiles divide it.
_MOST_TRANSPOSED = 2


class Tier(NamedTuple):
    """The default serves any strides, in 32 bits."""

    units: tuple[tuple[int, int], ...] = ()
    """The parameters that are read and written as vectors, each with its contiguous dimension."""
    has_boxes: bool = False
    is_settled: bool = False
    """Whether it leaves out the masks that sizes made of whole tiles do not need."""
    is_wide: bool = False


class Plan(NamedTuple):
    tier: Tier
    loaded: Loaded
    specialization: Specialization
    conditions: tuple[ex.Integer, ...]
    arguments: tuple[Any, ...]
    """For the kernel's slots."""

    @property
    def identity(self) -> tuple[Any, ...]:
        """Equal for plans that compile to the same code."""
        return self.loaded.source.text, self.tier.is_wide, *self.specialization[1:]


def _runs_along(parameter: Parameter, dim: int) -> bool:
    lanes = {axis.index for axis in parameter.block if axis.size != ONE}
    return not lanes.isdisjoint(parameter.layout.coordinates[dim].variables)


class Planner:
    def __init__(self, design: Design, architecture: export.Architecture) -> None:
        self._design, self._program, self.arithmetic = design, design.program, Arithmetic(design)
        self._has_engine = architecture.capability // 10 == 9
        self._plans: dict[Tier, Plan | None] = {}

    def plans(self, has_boxes: bool = True) -> list[Plan]:
        """Fastest first, without those that can never be chosen or that repeat a later one."""
        plans = [plan for tier in self._tiers(has_boxes and self._has_engine) if (plan := self._plan(tier))]
        last = {plan.identity: at for at, plan in enumerate(plans)}
        plans = [plans[at] for at in sorted(last.values())]
        return plans[: 1 + next(at for at, plan in enumerate(plans) if not plan.conditions)]

    def _tiers(self, has_boxes: bool) -> list[Tier]:
        program = self._program
        accessed = {at: each for at, each in enumerate(program.parameters) if each in program.guards}
        accessed = {at: each for at, each in accessed.items() if each not in self._design.idle}
        rows = {at: len(each.shape) - 1 for at, each in accessed.items() if _runs_along(each, -1)}
        units = tuple(rows.items())
        tiers = [Tier(units, has_boxes, is_settled=True), Tier(units, has_boxes), Tier(units)]
        if len(self._boxes(tiers[0])) == len(accessed):  # The copy engine needs no masks.
            del tiers[0]
        # The operands of a matrix product are often transposed, and slow to load unless that is known.
        operands = [at for at in rows if rows[at] == 1 and accessed[at].middle and _runs_along(accessed[at], 0)]
        if program.body.has_product and len(operands) <= _MOST_TRANSPOSED:
            tiers += [Tier(tuple((rows | {at: 0}).items()), has_boxes) for at in operands]
        return [*tiers, Tier(), Tier(is_wide=True)]

    def _boxes(self, tier: Tier) -> dict[tuple[int, int], Described]:
        found = {unit: described(self._design, self.arithmetic, *unit) for unit in tier.units if tier.has_boxes}
        return {unit: box for unit, box in found.items() if box}

    def _plan(self, tier: Tier) -> Plan | None:
        if tier not in self._plans:
            self._plans[tier] = self._planned(tier)
        return self._plans[tier]

    def _planned(self, tier: Tier) -> Plan | None:
        design, program, arithmetic, boxes = self._design, self._program, self.arithmetic, self._boxes(tier)
        doubts = {at: arithmetic.is_nonnegative(doubt) for at, doubt in enumerate(program.doubts)}
        settled = [
            at
            for at, holds in doubts.items()
            if holds == 1 or (tier.is_settled and design.at_size(program.doubts[at], _ROUND_SIZE) >= 0)
        ]
        booleans = tuple(at for at in program.written if design.types[at] == "*u1")
        others = program.others(design.types)
        variant = Variant(frozenset(settled), tier.is_wide, tier.is_wide, tuple(boxes), booleans, others=others)
        variant = variant._replace(precision=program.precision(design.types, is_nvidia=True))
        loaded = load(write(program, variant))
        integers = {each.name: arithmetic(of(each)) for each in loaded.source.variables}
        values = {
            each.variable: ex.pointer(at) if isinstance(kind, export.Tensor) else export.ScalarValue(at)
            for at, (each, kind) in enumerate(zip(program.parameters, design.kinds, strict=True))
        }
        ones, multiples = self._vectors([unit for unit in tier.units if unit not in boxes], integers)

        known: dict[str, Any] = values | integers
        conditions = [ex.equal(known[name], 1) for name in ones]
        conditions += [ex.is_multiple(known[name], multiple) for name, multiple in multiples.items()]
        conditions += [condition for box in boxes.values() for condition in box.conditions]
        conditions += [doubts[at] for at in settled]
        conditions += [arithmetic.is_nonnegative(-each + (NARROW - 1)) for each in program.reaches if not tier.is_wide]
        if 0 in conditions:
            return None

        constants = design.constants | dict.fromkeys(ones, 1)
        constants |= {each.name: integers[each.name] for each in loaded.source.variables if each.kind is not Kind.SIZE}
        specialization = Specialization(
            variant,
            (*design.types, *(box.type for box in boxes.values())),
            tuple((name, Constant(repr(value), value)) for name, value in constants.items()),
            tuple(sorted(multiples.items())),
            design.candidate.warps,
            design.candidate.stages,
        )
        descriptors = dict(zip(loaded.source.descriptors, (box.descriptor for box in boxes.values()), strict=True))
        arguments = (value for name, value in {**values, **descriptors, **integers}.items() if name not in constants)
        return Plan(tier, loaded, specialization, tuple(each for each in conditions if each != 1), tuple(arguments))

    def _vectors(self, units: list[tuple[int, int]], needed: dict[str, ex.Integer]) -> tuple[list[str], dict[str, int]]:
        """The strides that must be 1, and what addresses and the other integers must be multiples of."""
        ones, multiples = [], dict[str, int]()
        for at, contiguous in units:
            parameter, vector = self._program.parameters[at], VECTOR_BYTES // itemsize(self._design.types[at])
            unit, size = parameter.strides[contiguous], parameter.shape[contiguous]
            ones += [unit.name] if unit.name in needed else []
            if (self._design.fixed(size).constant or 0) % vector:  # Its rows are not whole vectors.
                continue
            multiples[parameter.variable] = VECTOR_BYTES
            for variable in sorted({*parameter.strides, *size.variables} - {unit}, key=lambda each: each.name):
                if isinstance(needed.get(variable.name), ex.Expression):
                    multiples[variable.name] = max(vector, multiples.get(variable.name, 1))
        return ones, multiples
