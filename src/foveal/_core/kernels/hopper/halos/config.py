"""The compile-time choices of the halo kernel, and how its work is assigned."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch

from ....planning.halos import problem_width
from ....planning.plan import Tiling
from ....planning.problem import Problem
from ....planning.shared_halos import ROW_BOX, STRIP, lines_seen, shared_tiling
from ...common.score_mod import ScoreModConfig, score_mod_fields

Pass = Literal["forward", "keys", "queries", "table and queries", "scores", "apply"]
"""Those of backward are named after their rows."""

ROWS = math.prod(ROW_BOX)
SUMMED_ROWS = ROWS // 2  # In a program's sums for a table.
_ROOM = 224 << 10  # Bytes of shared memory, for all of a multiprocessor's programs.
_MOST_STAGES = 2
_FEW_LINES = 8
_MOST_BATCH_HEADS = 32  # Per program.
_START = 2  # A program takes about as long to start as for that many batch-heads.


@dataclass(frozen=True)
class Config(ScoreModConfig):
    dtype: torch.dtype
    which: Pass
    width: int
    strips: int
    usual_lines: int
    most_lines: int
    """That a warp sees. Keys near an edge are seen by more than most, and only their warps take the rest."""
    explicit: bool
    has_grad_lse: bool
    """Only the queries' pass reads it."""
    saves: bool
    has_residual: bool
    """Whether forward writes the rows' statistics, and the residual too."""

    aligned: ClassVar[bool] = True

    @property
    def programs(self) -> int:
        """Per multiprocessor. `apply` waits for its weights, and with narrow heads needs few registers."""
        return 3 if self.which == "apply" and self.width == 32 and self.most_lines <= _FEW_LINES else 2

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": 4, "maxnreg": 32 // self.programs * 8}

    @property
    def rows_are_keys(self) -> bool:
        return self.which == "keys"

    @property
    def is_unfused(self) -> bool:
        return self.which in ("scores", "apply")

    @property
    def for_table(self) -> bool:
        return self.which == "table and queries"

    @property
    def row_tensors(self) -> int:
        """That are read."""
        return {"apply": 0, "scores": 1, "forward": 1}.get(self.which, 2)

    @property
    def column_tensors(self) -> int:
        return 2 - self.is_unfused

    @property
    def results(self) -> int:
        return 1 + self.rows_are_keys

    @property
    def statistics(self) -> int:
        return 0 if self.which == "forward" or self.is_unfused else 3

    @property
    def columns(self) -> int:
        return self.strips * math.prod(STRIP)

    @property
    def query_strips(self) -> int:
        return self.strips if self.rows_are_keys else 1

    @property
    def stage_bytes(self) -> int:
        """That TMA brings for a batch-head."""
        return (self.row_tensors * ROWS + self.column_tensors * self.columns) * self.width * self.dtype.itemsize

    @property
    def producer_registers(self) -> int:
        """The addresses of a halo's statistics need more, which only the lightest pass can spare."""
        return 40 if self.rows_are_keys and not self.biases and self.width == 32 else 24

    @property
    def stages(self) -> int:
        results = self.results * ROWS * self.width * self.dtype.itemsize
        numbers = self.statistics * 4 * (self.columns if self.rows_are_keys else ROWS)
        return min((_ROOM // self.programs - results) // (self.stage_bytes + numbers), _MOST_STAGES + self.is_unfused)


def config_for(
    problem: Problem, which: Pass, has_grad_lse: bool = False, saves: bool = False, has_residual: bool = False
) -> tuple[Config, Tiling]:
    tiling = shared_tiling(problem.geometry.transposed() if which == "keys" else problem.geometry)
    assert tiling is not None, "the caller has checked that the halos fit"
    usual, most = lines_seen(tiling.geometry)
    config = Config(
        **score_mod_fields(problem, rows_are_keys=which == "keys"),
        dtype=problem.dtype,
        which=which,
        width=problem_width(problem),
        strips=tiling.column_box[1] // STRIP[1],
        usual_lines=usual if which == "keys" else most,
        most_lines=most,
        explicit=not problem.folds_scale,
        has_grad_lse=has_grad_lse,
        saves=saves,
        has_residual=has_residual,
    )
    return config, tiling


def batch_heads_per_program(batch_heads: int, lanes: int, at_once: int) -> int:
    """Choose how many batch-heads a program takes, given that a launch lasts a whole number of waves.

    Each such chunk of batch-heads needs `lanes` programs.
    """

    def time(count: int) -> int:
        return -(-lanes * -(-batch_heads // count) // at_once) * (count + _START)

    return min(range(1, _MOST_BATCH_HEADS + 1), key=time)
