"""The configurations that autotuning chooses among."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from .._algebra.expressions import Expr, Kind, Var, of, product
from .._algebra.printing import evaluator
from .._program import Program, padded
from .._symbol import integer

_LARGEST_BLOCK = 32768  # Half of a program's registers.
_USUAL_BLOCK = 4096
_MOST_COMBINATIONS = 1 << 20
_WARPS = (1, 2, 4, 8, 16, 32)


class Candidate(NamedTuple):
    metas: tuple[tuple[str, int], ...]
    warps: int
    stages: int | None
    oddity: float
    """How far its blocks are from a size that is never very slow. The least odd runs where nothing can be timed."""

    def __str__(self) -> str:
        choices = (*self.metas, ("num_warps", self.warps), ("num_stages", self.stages))
        return ", ".join(f"{name}={value}" for name, value in choices)


def candidates(program: Program, num_warps: Any, num_stages: Any, max_num_configs: Any) -> list[Candidate]:
    warps = _choices("num_warps", num_warps) or [8]
    stages: list[int | None] = [*_choices("num_stages", num_stages)] or [None]
    if not set(warps) <= set(_WARPS):
        raise ValueError(f"num_warps must be among {_WARPS}, got {num_warps}")
    found = [
        Candidate(metas, *options, oddity)
        for metas, oddity in _survivors(program)
        for options in itertools.product(warps, stages)
    ]
    if max_num_configs is None:
        return found
    most = min(_positive("max_num_configs", max_num_configs), len(found))
    return [found[at * len(found) // most] for at in range(most)]


def _positive(what: str, value: Any) -> int:
    if integer(what, value) < 1:
        raise ValueError(f"{what} must be at least 1, got {value}")
    return int(value)


def _choices(what: str, given: Any) -> list[int]:
    if given is None:
        return []
    choices = [_positive(what, each) for each in (given if isinstance(given, Iterable) else (given,))]
    if not choices:
        raise ValueError(f"{what} must list at least one value")
    return list(dict.fromkeys(choices))


def _allowed(meta: Var) -> range | list[int]:
    span = range(meta.least or 0, (meta.most or 0) + 1)
    return [1 << shift for shift in range(span.stop.bit_length()) if 1 << shift in span] if meta.power_of_two else span


def _survivors(program: Program) -> list[tuple[tuple[tuple[str, int], ...], float]]:
    metas = program.interface.metas
    if not metas:
        return [((), 0.0)]
    choices = [_allowed(meta) for meta in metas]
    for meta, allowed in zip(metas, choices, strict=True):
        if not allowed:
            raise program.origin.error(
                f"no power of two lies between {meta.name}'s bounds {meta.least} and {meta.most}"
            )
    if (count := math.prod(map(len, choices))) > _MOST_COMBINATIONS:
        raise program.origin.error(
            f"the meta symbols have {count} combinations, over {_MOST_COMBINATIONS}: narrow their bounds"
        )
    blocks = ([axis.size for axis in each.block if axis.size in program.padded] for each in program.guards)
    elements = evaluator([_at_most(product(sizes)) for sizes in blocks if sizes])
    survivors = []
    for combination in itertools.product(*choices):
        values = dict(zip((meta.name for meta in metas), combination, strict=True))
        sizes = elements(values)
        if max(sizes, default=0) <= _LARGEST_BLOCK:
            oddity = sum(abs(math.log2(padded(size) / _USUAL_BLOCK)) for size in sizes)
            survivors.append((tuple(values.items()), oddity))
    if not survivors:
        raise program.origin.error(
            f"no values of {', '.join(meta.name for meta in metas)} keep every block within {_LARGEST_BLOCK} elements:"
            " give them a lower_bound, or give constexpr sizes and symbols an upper_bound"
        )
    return survivors


def _at_most(size: Expr) -> Expr:
    return size.substitute({each: of(each.most or 1) for each in size.variables if each.kind is Kind.CONSTEXPR})
