"""The compile-time choices of the 8-bit kernel."""

from __future__ import annotations

from dataclasses import dataclass

from ....planning.plan import Tiling
from ....planning.problem import Problem
from ....planning.selected import fitted_boxes
from ...common.quantising import is_mixed
from ...common.score_mod import score_mod_fields
from ..config import Shared, cached_columns, is_narrow, split_box


@dataclass(frozen=True)
class EightBit(Shared):
    boxes_on_grid = True

    is_mixed: bool
    """Whether a box may hold several packed sequences, each with its own scales."""
    packed_heads: int = 1
    stages: int = 4
    query_stages: int = 2

    @property
    def value_pieces(self) -> tuple[int, ...]:
        return (self.value_width,)

    @property
    def takes_turns(self) -> bool:
        """Whether two warpgroups start their products in turn, so that each one's softmax runs under the other's."""
        return self.warpgroups == 2


def config_for(problem: Problem) -> tuple[EightBit, Tiling]:
    warpgroups, columns = (1, 64) if is_narrow(problem) else (2, 128)
    row_box, column_box = fitted_boxes(problem, 64 * warpgroups, columns, on_grid=True)
    config = EightBit(
        problem.dtype,
        warpgroups,
        *split_box(row_box, warpgroups),
        column_box,
        columns,
        problem.dim,
        problem.value_dim,
        (problem.dim,),
        is_split=False,
        rows_are_keys=False,
        explicit=True,
        streamed=-1,
        by_head=False,
        banded=(problem.band or problem.reach) is not None,
        is_mixed=is_mixed(problem),
        **score_mod_fields(problem),
    )
    return config, Tiling(problem.geometry, row_box, column_box, cached=cached_columns(problem), on_grid=True)
