"""The compile-time choices of the portable kernels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from ...._runtime import memoize
from ...patterns.geometry import Triple
from ...planning.device_plan import has_long_runs
from ...planning.halos import halo_for, lone_reach, may_hoist, multiplies_parts, problem_width
from ...planning.plan import EACH_ALONE, Tiling
from ...planning.problem import Hardware, Problem, width_of
from ...planning.selected import fitted_boxes, follows_formula
from ..common.functions import Compiled
from ..common.score_mod import ScoreModConfig, score_mod_fields
from ..pages import takes_halos
from ..support import WIDEST

Pass = Literal[
    "forward",
    "decode",
    "keys",
    "values",
    "queries",
    "key sums",
    "captured",
    "query sums",
    "slopes",
    "tensor",
    "table",
    "table and queries",
    "scores",
    "apply",
    "spread",
]
"""Forward has a second form for decoding. Backward is two passes, named after their rows, so that neither needs
atomics. With wide heads registers hold one gradient, so the value's gets a third. The next seven are for the
gradients of terms, and the last three are the unfused operations."""

KEY_PASSES = ("keys", "values", "spread")
"""Those whose batch-heads are key heads."""
TRANSPOSED = (*KEY_PASSES, "key sums")
_UNFUSED = ("scores", "apply", "spread")
_FORWARD = ("forward", "decode")
_TABLES = ("table", "table and queries")
BOX_SUMS = ("tensor", *_TABLES)

INTERPRETER = Hardware("interpreter", 4, 228 << 10)
_WARPGROUPS = ("sm_90", "interpreter")
_ROOMY = 160 << 10  # Bytes of shared memory: data-centre NVIDIA GPUs have more, others 64 to 100 KB.
_VAST = 200 << 10
_BACKWARD_PIECE = 32  # Columns.
_WORTH_A_LOOP = 0.15  # Of the work.
_SHORTEST_RUN = 4  # Each run starts a pipelined loop of its own.


class _Step(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    registers: int | None = None
    """The most per thread, where more warps at a time gain more than the spills cost."""
    splits_columns: bool = False
    value_width: int = 0
    """The most channels of the value that a program takes, or 0 for all."""


# By pass and the widest head dim served.
_HALF_ROOMY: dict[str, dict[int, _Step]] = {
    "forward": {64: _Step(64, 64, 4, 3), 128: _Step(64, 64, 4, 3), 256: _Step(128, 32, 8, 3)},
    "keys": {64: _Step(64, 64, 4, 3), 128: _Step(64, 32, 4, 3), 256: _Step(64, 32, 8, 2)},
    "queries": {64: _Step(64, 64, 4, 3), 128: _Step(64, 64, 4, 2), 256: _Step(64, 32, 4, 2)},
    "tensor": {64: _Step(64, 64, 4, 2), 128: _Step(64, 64, 4, 1), 256: _Step(64, 32, 4, 1)},
}
_HALF_TIGHT: dict[str, dict[int, _Step]] = {
    "forward": {64: _Step(128, 64, 4, 2), 128: _Step(64, 32, 4, 2), 256: _Step(64, 16, 4, 2)},
    "keys": {64: _Step(64, 64, 4, 2), 128: _Step(64, 32, 4, 2), 256: _Step(32, 16, 4, 1)},
    "queries": {64: _Step(64, 64, 4, 2), 128: _Step(64, 32, 4, 2), 256: _Step(32, 16, 4, 1)},
    "tensor": {64: _Step(64, 64, 4, 1), 128: _Step(64, 32, 4, 1), 256: _Step(32, 16, 4, 1)},
}
_SINGLE: dict[str, dict[int, _Step]] = {
    "forward": {64: _Step(64, 32, 4, 2), 128: _Step(32, 32, 4, 1), 256: _Step(16, 16, 4, 1)},
    "keys": {64: _Step(32, 32, 4, 1), 128: _Step(32, 16, 4, 1), 256: _Step(16, 16, 8, 1)},
    "queries": {64: _Step(32, 32, 4, 1), 128: _Step(32, 16, 4, 1), 256: _Step(16, 16, 8, 1)},
    "tensor": {64: _Step(32, 32, 4, 1), 128: _Step(32, 16, 4, 1), 256: _Step(16, 16, 8, 1)},
}
_SINGLE_BY_PARTS: dict[str, dict[int, _Step]] = {
    "forward": {64: _Step(128, 64, 8, 2), 128: _Step(128, 32, 8, 2)},
    "keys": {64: _Step(64, 64, 4, 1), 128: _Step(64, 64, 8, 1, splits_columns=True)},
    "queries": {64: _Step(64, 64, 4, 1), 128: _Step(64, 64, 8, 1, splits_columns=True)},
    "tensor": {**_SINGLE["tensor"], 64: _Step(64, 64, 4, 1)},
}
_MAP_BY_PARTS = _Step(64, 64, 4, 2)  # Forward, up to dim 64. On a map, taller tiles would see far more keys.
# Wide heads on Hopper. A sum of 64 x 512 takes half of all registers, and each warpgroup holds half of its channels.
_WIDE_HOPPER = {
    "forward": _Step(64, 32, 8, 2, splits_columns=True),
    "latent": _Step(64, 64, 8, 2, splits_columns=True),
    "values": _Step(64, 32, 8, 2, splits_columns=True),
    "keys": _Step(64, 32, 8, 1, splits_columns=True),
    "queries": _Step(64, 32, 8, 1, splits_columns=True),
    "tensor": _Step(64, 16, 8, 1, splits_columns=True),
}
# Where 128 rows fit, a program takes half of the value's channels instead. Both halves compute the scores, but a pair
# costs a quarter less L2 traffic, and the warpgroups exchange nothing.
_SLICED = _Step(128, 32, 8, 2, value_width=256)
_SLICED_PASSES = ("forward", "values")
_WIDE = _Step(16, 16, 8, 1)  # Elsewhere, and in float32.
_WIDE_SINGLE_TIGHT = _Step(4, 16, 4, 1)  # NVIDIA keeps all four inputs of backward in shared memory.
_HALF_VAST = _Step(128, 64, 8, 2)  # For a tensor's gradient, up to dim 128.
_MOST_PACKED_ROWS = 64  # Of decoding.
_THREE_PROGRAMS = 168  # The registers with which that many of four warps fit a multiprocessor.
_LIKE = {"decode": "forward", "key sums": "keys", "query sums": "queries", "slopes": "queries", "table": "tensor"}
_LIKE["captured"] = "queries"
_MOST_CROWDED = 32  # Columns, where a user's function needs the registers.


@dataclass(frozen=True)
class Config(ScoreModConfig):
    least_pair_unit = 8

    dtype: torch.dtype
    rows_are_keys: bool
    sums_groups: bool
    """Whether a batch-head is a key head, whose rows meet the columns of each query head that reads it."""
    gathered: bool
    """Whether boxes are shaped at run time, all are masked, and a program takes several batch-heads."""
    lone: bool
    """Whether every tile has one box, whose mask and biases are the same in all of a program's batch-heads."""
    flat: bool
    """Whether one stride steps through the tokens of every operand, and offsets within a batch-head fit an int32."""
    alone: bool
    """Whether every run is a single box."""
    enveloped: bool
    """Whether the plan is a rule's envelope, whose masks follow the order of its runs."""
    decodes: bool
    """Whether the rows are the queries of several heads."""
    row_box: Triple
    column_box: Triple
    """Empty if gathered."""
    pieces: tuple[int, ...]
    """Where each piece of a box starts, and where the last one ends."""
    usual_pieces: int
    """Tiles that see no more than these get a loop of their own: keys near an edge have far more queries than most."""
    extra_columns: int
    rows: int
    columns: int
    dim: int
    value_dim: int
    width: int
    tail: int
    """A wide Q/K input comes in two parts, such as 512 and 64 channels for 576. `width` is the first's, and this is
    the second's or 0."""
    value_width: int
    value_slices: int
    """How many programs share a tile, each with `value_width` channels."""
    is_crowded: bool
    """Whether wide heads fill Hopper's registers, and leave shared memory for two boxes at most."""
    is_latent: bool
    """Whether forward takes the keys' first part as the values."""
    splits_columns: bool
    """Whether two warpgroups each compute half of a box's columns."""
    gives_qk: bool
    gives_value: bool
    """Whether backward's kernel writes the rows' dQ or dK, and their dV."""
    unit: int
    """Elements in 16 bytes if every operand is aligned to that and contiguous in `dim`; otherwise 1."""
    explicit: bool
    refined: bool
    """Whether the statistics are those that `refine_kernel` measures, as in float32."""
    precision: str
    """Of a float32 product: one of Triton's, or "parts"."""
    warps: int
    stages: int
    registers: int | None
    writes_slots: bool
    for_table: bool
    with_queries: bool
    """Whether the pass for a table also gives the query's gradient."""
    bias: int = -1
    """The number of the bias that a pass is for, where that matters: slopes weigh their sums, and a tensor's
    gradient has its dtype."""
    saves: bool = False
    """Whether forward also writes what backward needs."""
    is_paged: bool = False
    """Whether the columns lie in pages."""
    has_near_pages: bool = False
    """Whether a token lies at the same offset in both pools, and a uint32 holds that."""
    planes: int = 0
    """If the columns are float8, the channels in one of their elements: 1 in a byte, or 2 in an int16."""
    converts_float8: bool = False
    """Whether the GPU has an instruction that converts float8."""
    wide_query: bool = False
    """Whether the query's gradient is written in float32."""
    partials: Compiled | None = None
    targets: tuple[int, ...] = ()
    """For the gradients of captured tensors: their `partials_source`, and the tensor of each of its results."""
    summing: int = 0
    """As `captured_kernel` numbers its launches."""

    @property
    def has_residual(self) -> bool:
        return self.saves and not self.refined

    @property
    def centers(self) -> bool:
        """Whether a pass for the query's gradient must keep the keys' mean out of it."""
        return not self.refined and not self.rows_are_keys

    @property
    def loads_first(self) -> bool:
        """Whether a step starts the next box's loads before its own arithmetic: see `mainloop.after_loads`."""
        return self.is_crowded and self.stages > 1

    @property
    def shares_rows(self) -> bool:
        """Whether several warps hold parts of a row of scores, so that a sum along it takes barriers."""
        return self.splits_columns or (self.decodes and self.rows < 64)

    @property
    def is_float8(self) -> bool:
        return self.planes > 0

    @property
    def loop_stages(self) -> int | None:
        return self.stages if self.loads_first else None

    @property
    def tile_rows(self) -> int:
        return self.rows

    @property
    def padded_columns(self) -> int:
        return width_of(self.columns)

    @property
    def aligned(self) -> bool:
        return self.unit > 1

    @property
    def options(self) -> dict[str, int]:
        limit = {"maxnreg": self.registers} if self.registers and self.ptx else {}
        return {"num_warps": self.warps, "num_stages": self.stages, **limit}


class Cut(NamedTuple):
    tiling: Tiling
    step: _Step
    gathered: bool
    lone: bool
    by_parts: bool


def is_wide(problem: Problem) -> bool:
    return problem.dim > WIDEST


def _is_crowded(problem: Problem) -> bool:
    return is_wide(problem) and problem.is_half and (problem.hardware or INTERPRETER).architecture in _WARPGROUPS


def _widths(dim: int) -> tuple[int, int]:
    """Return the widths of a Q/K input's parts."""
    whole = width_of(dim, 16)
    tail = width_of(max(dim - whole // 2, 1), 64)
    return (whole // 2, tail) if dim > WIDEST and tail < whole // 2 else (whole, 0)


def _is_latent(problem: Problem) -> bool:
    return problem.is_latent and _widths(problem.dim)[0] == width_of(problem.value_dim) and not problem.scoring.extras


def _wide_step(problem: Problem, which: Pass) -> _Step:
    hardware = problem.hardware or INTERPRETER
    if not _is_crowded(problem):
        is_tight = not problem.is_half and has_tf32(problem) and hardware.shared_memory < _ROOMY
        return _WIDE_SINGLE_TIGHT if is_tight and which not in _FORWARD else _WIDE
    if not problem.scoring.biases:  # Those need room too.
        if which in _FORWARD and _is_latent(problem):
            return _WIDE_HOPPER["latent"]
        if which in _SLICED_PASSES and problem.dim <= 512:
            return _SLICED
    return _WIDE_HOPPER[_LIKE.get(which, which)]


def _tiled_step(problem: Problem, which: Pass, by_parts: bool = False) -> _Step:
    if is_wide(problem):
        return _wide_step(problem, which)
    room, width = (problem.hardware or INTERPRETER).shared_memory, max(problem_width(problem), 64)
    single = _SINGLE_BY_PARTS if by_parts else _SINGLE
    table = single if problem.dtype == torch.float32 else _HALF_ROOMY if room >= _ROOMY else _HALF_TIGHT
    is_vast = table is _HALF_ROOMY and room >= _VAST and width <= 128
    if which == "tensor" and is_vast and len(problem.scoring.biases) == 1:
        return _HALF_VAST
    is_on_map = by_parts and which == "forward" and width == 64 and not problem.geometry.is_sequence
    step = _MAP_BY_PARTS if is_on_map else table[_LIKE.get(which, which)][width]
    is_crowded = which == "captured" or problem.scoring.has_many_loads
    return step._replace(columns=min(step.columns, _MOST_CROWDED)) if is_crowded else step


def packed_heads(problem: Problem) -> int:
    """Return how many query heads share a program in decoding."""
    if problem.rule is not None and problem.rule.by_head:
        return 1
    most = _MOST_PACKED_ROWS if problem.is_half and not is_wide(problem) else _tiled_step(problem, "decode").rows
    return max(n for n in range(1, most // problem.queries + 1) if problem.group % n == 0)


def _decoding_step(problem: Problem) -> _Step:
    tiled = _tiled_step(problem, "decode")
    if is_wide(problem):  # With fewer rows Hopper would hold the queries in registers.
        return tiled
    rows = width_of(packed_heads(problem) * problem.queries, 16)
    is_small = rows == 16 and problem.is_half and problem_width(problem) <= 128
    columns = tiled.columns * (2 if problem.is_float8 and is_small else 1)  # As many bytes in flight.
    return _Step(rows, columns, 4, tiled.stages, _THREE_PROGRAMS if is_small else None)


def _halo_step(problem: Problem, rows: int, columns: int, which: Pass, by_parts: bool) -> _Step:
    if problem.dtype == torch.float32:
        return _Step(rows, columns, rows // 16 if by_parts else 4, 1)
    if which in ("apply", "spread") and problem_width(problem) == 32:
        # Weights are too narrow to load ahead, so more warps must take turns.
        return _Step(rows, columns, rows // 16, 2, 168)
    return _Step(rows, columns, rows // 16, 3 if which == "scores" else 2)


@memoize
def cut_for(problem: Problem, which: Pass, allows_parts: bool = True) -> Cut:
    """Choose a pass's boxes. A kernel `allows_parts` if it multiplies through `products`."""
    geometry = problem.geometry.transposed() if which in TRANSPOSED else problem.geometry
    by_parts = allows_parts and multiplies_parts(problem)
    if which in _UNFUSED or (which != "decode" and takes_halos(problem, allows_parts)):
        hoist = may_hoist(problem) and problem.scoring.function is None
        hoist = hoist and (which not in KEY_PASSES or problem.group == 1)
        halo = halo_for(geometry, problem_width(problem), problem.dtype, hoist, by_parts)
        tiling = Tiling(geometry, halo.row_box, halo.column_box, True, EACH_ALONE, (halo.rows, halo.columns))
        return Cut(tiling, _halo_step(problem, halo.rows, halo.columns, which, by_parts), True, halo.is_lone, by_parts)
    step = _decoding_step(problem) if which == "decode" else _tiled_step(problem, which, by_parts)
    sums_boxes = which in BOX_SUMS
    tiling = Tiling(
        geometry,
        *fitted_boxes(problem, step.rows, step.columns, rows_are_keys=which in TRANSPOSED),
        hide_padding=which in TRANSPOSED or sums_boxes,
        shortest_run=EACH_ALONE if sums_boxes else 1 if geometry.is_sequence else _SHORTEST_RUN,
    )
    return Cut(tiling, step, False, False, by_parts)


def has_tf32(problem: Problem) -> bool:
    return (problem.hardware or INTERPRETER).architecture.startswith("sm_")


def _pieces(columns: int, widest: int) -> tuple[int, ...]:
    """Cut a box's columns into pieces that are powers of two, the widest first."""
    ends = [0]
    while ends[-1] < columns:
        ends.append(ends[-1] + min(widest, 1 << (columns - ends[-1]).bit_length() - 1))
    return tuple(ends)


def _usual_pieces(tiling: Tiling, pieces: tuple[int, ...]) -> int:
    reach = lone_reach(tiling.geometry, tiling.row_box, tiling.column_box)
    savings = [(reach <= end).mean() * (1 - end / pieces[-1]) for end in pieces[1:]]
    return savings.index(max(savings)) + 1 if max(savings) > _WORTH_A_LOOP else len(savings)


def config_for(problem: Problem, which: Pass, cut: Cut, unit: int, flat: bool, pair_unit: int, tf32: bool) -> Config:
    tiling, step, gathered, lone, by_parts = cut
    score_mod = score_mod_fields(problem, rows_are_keys=which in TRANSPOSED)
    widest = 128 if which in ("forward", *_UNFUSED) or not gathered else _BACKWARD_PIECE
    pieces, (width, tail) = _pieces(step.columns, widest), _widths(problem.dim)
    value_width = width_of(problem.value_dim, 16)
    slice_width = min(step.value_width or value_width, value_width)
    has_branch = _is_crowded(problem) and which in ("forward", "keys", "values", "queries")
    loads_bias_ahead = pair_unit > 1 and which not in BOX_SUMS and not has_branch
    if which not in ("forward", "decode", "queries", "slopes"):
        score_mod |= {"extras": False, "sink": False}
    return Config(
        **score_mod,
        dtype=problem.dtype,
        rows_are_keys=which in TRANSPOSED,
        sums_groups=which in KEY_PASSES,
        pieces=pieces,
        usual_pieces=_usual_pieces(tiling, pieces) if lone and which in TRANSPOSED else len(pieces) - 1,
        with_queries=which == "table and queries",
        pair_unit=0 if gathered else pair_unit,
        banded=follows_formula(problem, tiling),
        gathered=gathered,
        lone=lone,
        flat=flat,
        alone=problem.rule is not None and not has_long_runs(problem.rule),
        enveloped=problem.rule is not None and which in BOX_SUMS,
        decodes=which == "decode",
        row_box=() if gathered else tiling.row_box,
        column_box=() if gathered else tiling.column_box,
        extra_columns=16 if problem.scoring.extras <= 16 and not is_wide(problem) else min(step.columns, 64),
        rows=step.rows,
        columns=step.columns,
        dim=problem.dim,
        value_dim=problem.value_dim,
        width=width,
        tail=tail,
        is_crowded=_is_crowded(problem),
        is_latent=_is_latent(problem),
        splits_columns=step.splits_columns,
        gives_qk=which != "values",
        gives_value=which == ("values" if is_wide(problem) else "keys"),
        value_width=slice_width,
        value_slices=value_width // slice_width,
        unit=unit,
        explicit=not problem.folds_scale,
        refined=not problem.is_half,
        precision="tf32" if tf32 else "parts" if by_parts else "ieee",
        warps=step.warps,
        stages=max(step.stages - 1, 1) if loads_bias_ahead else step.stages,  # Room for the bias.
        registers=step.registers,
        writes_slots=which == "scores",
        for_table=which in _TABLES,
    )
