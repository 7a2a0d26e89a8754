"""Plans as tables in a launcher, for a batch that comes with the call."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from ..._core.kernels.common.device_tables import TAIL_WAVES, BlockSchedule, Encoder, Planes, tables_of, unevenness_of
from ..._core.patterns.selection import Selection
from ..._core.planning.plan import Tiling, make_plans
from ..._export import expressions as ex
from ..._export.expressions import Integer
from .listing import listed_tables
from .operands import BATCH

_ALIGNMENT = 16


def _addresses(tables: tuple[np.ndarray, ...]) -> list[Integer]:
    """In one allocation."""
    contents = [table.astype("<i4").tobytes() for table in tables]
    contents = [each + bytes(-len(each) % _ALIGNMENT) for each in contents]
    start = ex.address(ex.Table(b"".join(contents)))
    return [start + offset for offset in itertools.accumulate(map(len, contents[:-1]), initial=0)]


def schedules(
    tiling: Tiling, selection: Selection | None, encode: Encoder, heads: int, programs: Integer
) -> Iterator[BlockSchedule]:
    """One for each part, with expressions as fields. `programs` is how many run at a time."""
    geometry, batch_heads = tiling.geometry, BATCH * heads
    if selection is None:
        parts = [tables_of(plan, tiling, encode) for plan in make_plans(tiling)]
    else:
        parts = [listed_tables(selection, tiling, encode)]
    for part, tables in zip(geometry.parts, parts, strict=True):
        share = Fraction(TAIL_WAVES * unevenness_of(tables[0], tiling)).limit_denominator(2**40)
        tail = ex.minimum(ex.ceil_div(programs * share.numerator, share.denominator), batch_heads) if share else 0
        tiles, planes = len(tables[0]), () if selection is None else Planes(0, 0, 0)
        fields: Any = *_addresses(tables), part.rows, part.columns, geometry.dilation, tiles, heads, tiles * batch_heads
        yield BlockSchedule._make((*fields, tail, planes))
