"""The compile-time choices of the Hopper kernels.

A warpgroup multiplies 64 rows. Registers (64K per multiprocessor) and shared memory (227 KB) set everything else.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch

from ...._runtime import memoize
from ...patterns.geometry import Triple
from ...planning.cuts import Reach
from ...planning.halos import count_steps
from ...planning.plan import Tiling
from ...planning.problem import Problem, width_of
from ...planning.selected import fitted_boxes, has_narrow_blocks
from ..common.score_mod import ScoreModConfig, score_mod_fields
from ..support import heads_per_tile

_ROWS = 64
_NARROWEST = 32
_NARROWEST_SUMMED = 16  # Of a piece whose channels a product sums over.
_SHORT_ROW = 400  # Keys that the average query sees, up to which narrow programs are faster on an H200.
_NARROW_GAINS = 1.2, 1.35  # The factors on a window's pairs that pay for narrow programs: forward, and backward.
_MOST_HELD = 192  # Of a thread's registers, for matrices.
_CACHE = 50 << 20  # Bytes of L2.
_MOST_PAIRS_FOR_THREE = 2**48
"""A pipeline of three stages loses its place if a program's count of boxes passes 2**32."""


def split_box(box: Triple, pieces: int) -> tuple[Triple, Triple]:
    """Split a box into equal pieces of consecutive tokens. Return a piece's shape and the step between pieces."""
    axis = next(a for a, size in enumerate(box) if size > 1)
    piece = tuple(size // pieces if a == axis else size for a, size in enumerate(box))
    return piece, tuple(size if a == axis else 0 for a, size in enumerate(piece))


def channel_pieces(dim: int, narrowest: int) -> tuple[int, ...]:
    """Cut a head dim into one or two powers of two: see `channels`. Up to 64, exponentials set the speed."""
    width = width_of(dim, _NARROWEST)
    rest = width_of(max(dim - width // 2, 1), narrowest)
    return (width // 2, rest) if width > 64 and rest < width // 2 else (width,)


def cached_columns(problem: Problem, heads: int = 1, is_summed: bool = False) -> int | None:
    """Return how many columns fit the L2 cache, with these heads each and perhaps a float32 sum of their gradient."""
    if problem.geometry.is_sequence or problem.rule is not None:  # They have one order, so dims share their plans.
        return None
    read = (problem.dim + problem.value_dim) * problem.dtype.itemsize
    return max(_CACHE // (heads * (2 * read + 4 * problem.dim * is_summed)), 1)  # Each half copies what it reads.


def _has_short_rows(problem: Problem) -> bool:
    typical = problem.rounded
    return typical.pairs <= _SHORT_ROW * typical.queries


def _wastes_less_in_small_boxes(problem: Problem, gain: float) -> bool:
    return 4 * count_steps(problem.geometry, 128, 128)[1] >= gain * count_steps(problem.geometry, 64, 64)[1]


def is_narrow(problem: Problem, is_backward: bool = False) -> bool:
    """Whether each warpgroup gets a program of its own, with boxes of 64.

    That pays if two would see different keys, and for short sequences and modest windows on a map: they waste less of
    a small tile, and one program's start and end run under the other's products. Dense calls go without, so that new
    lengths compile nothing.
    """
    scoring, geometry, is_slim = problem.scoring, problem.geometry, max(problem.dim, problem.value_dim) <= 128
    if problem.reach is not None:
        return is_slim and not _is_heavy(problem) and not scoring.extras and problem.decide(_has_short_rows)
    if problem.rule is not None:
        return has_narrow_blocks(problem.rule)
    if geometry.is_split:  # The pass for the gradients of extra tokens.
        return is_slim and bool(scoring.extras <= _ROWS)
    is_window = not geometry.is_sequence and geometry.window is not None and not problem.is_empty
    gain = _NARROW_GAINS[is_backward]
    return is_window and is_slim and problem.decide(lambda each: _wastes_less_in_small_boxes(each, gain))


class Streaming(NamedTuple):
    bias: int
    """The number of the bias that TMA brings, or -1."""
    by_head: bool
    """Whether the batch shares it. Work then goes head by head, which keeps it cached."""
    pair_unit: int = 0


NOT_STREAMED = Streaming(-1, False)


@dataclass(frozen=True)
class Shared(ScoreModConfig):
    least_pair_unit = 1

    dtype: torch.dtype
    warpgroups: int
    row_box: Triple
    """Of one warpgroup."""
    row_step: Triple
    column_box: Triple
    columns: int
    width: int
    value_width: int
    pieces: tuple[int, ...]
    """Of the head dim, in the product that gives the scores."""
    is_split: bool
    """Whether several programs share a tile's columns: see `common.splits`."""
    rows_are_keys: bool
    explicit: bool
    streamed: int
    by_head: bool

    @property
    def positional(self) -> bool:
        """Whether the score mod needs to know where every box lies."""
        return self.dropout or self.has_function or len(self.biases) > (self.streamed >= 0)

    @property
    def tile_rows(self) -> int:
        return _ROWS * self.warpgroups

    @property
    def bias_stages(self) -> int:
        return 2

    @property
    def aligned(self) -> bool:
        return True

    @property
    def widest(self) -> int:
        return max(self.width, self.value_width)

    @property
    def programs(self) -> int:
        """Per multiprocessor. Narrow ones pair up, so that one's products run under the other's exponentials."""
        return 2 if self.warpgroups == 1 and self.widest < 256 else 1

    @property
    def lone_producer_registers(self) -> int:
        """Beside a single warpgroup, which gets the rest: 232, or 248."""
        return 24 if self.programs == 2 else 88

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": 4, "maxnreg": 128 if self.warpgroups == 3 or self.programs == 2 else 168}


@dataclass(frozen=True)
class Forward(Shared):
    value_pieces: tuple[int, ...]
    chunks: int
    """The buffers that a box of queries or keys lies in: see `channels`."""
    packed_heads: int
    """A warpgroup's rows are the queries of its `row_box` in this many heads, one head after another."""
    stages: int
    value_stages: int
    lazy_rescale: bool
    """Whether the softmax takes that form. With a bias or values wider than 128 it is slower."""
    query_stages: int
    """With two, the next tile's loads need not wait for this one's last scores."""
    query_in_registers: bool
    """Saves reading it from shared memory at every step, where registers allow."""
    out_over_query: bool
    """The output leaves through the query's buffer, for lack of room."""
    saves: bool
    """Whether it also writes what backward needs."""
    is_paged: bool

    @property
    def loading_warps(self) -> int:
        return 2 if self.is_paged else 1

    @property
    def tile_rows(self) -> int:
        return super().tile_rows // self.packed_heads

    @property
    def chunk_width(self) -> int:
        return self.width if self.chunks == 1 else self.pieces[0]

    @property
    def starts_ahead(self) -> bool:
        """Whether a tile's first scores run under the last one's output. Its queries must have arrived by then."""
        return self.query_in_registers

    @property
    def halves_pv(self) -> bool:
        """Whether the scores' product runs between the halves of `P @ V`, and half of the softmax under the second.

        Three warpgroups have enough to overlap without it, and values in two pieces are slower that way.
        """
        return self.lazy_rescale and self.warpgroups < 3 and len(self.value_pieces) == 1

    @property
    def frees_together(self) -> bool:
        """Whether releasing a box's keys also releases the values before. It spares each step a barrier."""
        return self.lazy_rescale and not self.extras

    @property
    def values_ahead(self) -> bool:
        """Whether a step waits for the next one's values, while it has to wait for its products anyway."""
        return self.lazy_rescale and self.value_stages > 2


class _Form(NamedTuple):
    """Of a forward program. Its costs are microseconds of a multiprocessor, fitted on an H100 at dim 64."""

    warpgroups: int
    columns: int
    per_tile: float
    per_box: float
    per_mask: float
    per_varlen_tile: float = 0.0
    """More, under `Packed` and `Lengths`."""

    def cost(self, problem: Problem, is_varlen: bool) -> float:
        axis, heads = problem.geometry.parts[0].axes[-1], heads_per_tile(problem)
        boxes, _, full = Reach.of(axis, _ROWS * self.warpgroups // heads, hide_padding=False).boxes(self.columns)
        per_tile = self.per_tile + self.per_varlen_tile * is_varlen
        return per_tile * len(boxes) + self.per_box * boxes.sum() + self.per_mask * (boxes - full).sum()


_FORMS = _Form(1, 64, 0.48, 0.31, 0.06), _Form(2, 128, 1.25, 1.13, 0.2), _Form(3, 128, 1.2, 1.18, 1.8, 6.0)
"""Narrow heads are bound by the exponentials, which three warpgroups keep busy. One wastes least on short rows."""


@memoize
def _cheapest_form(problem: Problem, is_varlen: bool) -> tuple[int, int]:
    return min(_FORMS, key=lambda form: form.cost(problem, is_varlen))[:2]


def _forward_form(problem: Problem, widest: int, is_lean: bool) -> tuple[int, int]:
    """Choose the number of warpgroups, and of columns in a box."""
    if is_narrow(problem) and not problem.is_invariant:
        return 1, 64
    if (
        widest <= 64
        and not problem.is_invariant
        and problem.geometry.is_sequence
        and is_lean
        and not problem.scoring.dropout  # Three copies of its loop would overflow the instruction cache.
        and (problem.rule is None or problem.reach is not None)
    ):
        return problem.decide(lambda each: _cheapest_form(each.rounded, each.reach is not None))
    return 2, 64 if widest == 256 else 128


def forward_for(
    problem: Problem, streaming: Streaming = NOT_STREAMED, saves: bool = False, may_pack: bool = True
) -> tuple[Forward, Tiling]:
    """Choose forward's config. `may_pack` says whether one box of the query can hold several heads."""
    width, value_width = width_of(problem.dim, _NARROWEST), width_of(problem.value_dim, _NARROWEST)
    widest = max(width, value_width)
    is_lean = not problem.scoring.is_positional and not problem.needs_max
    (warpgroups, columns), heads = _forward_form(problem, widest, is_lean), heads_per_tile(problem) if may_pack else 1
    row_box, column_box = fitted_boxes(problem, _ROWS * warpgroups // heads, columns)
    stages, lazy_rescale = 4 if widest <= 64 and streaming.bias < 0 else 2, is_lean and value_width <= 128
    pieces = channel_pieces(problem.dim, _NARROWEST_SUMMED)
    # Boxes of 64 keys pass too quickly for two stages, and padded to 256 channels they leave no room for more.
    is_chunked = lazy_rescale and width == 256 and len(pieces) == 2 and not problem.scoring.extras
    is_short = bool(problem.batch * problem.heads * problem.queries * problem.keys < _MOST_PAIRS_FOR_THREE)
    config = Forward(
        problem.dtype,
        warpgroups,
        *split_box(row_box, warpgroups),
        column_box,
        columns,
        width,
        value_width,
        (64, 64, pieces[1]) if is_chunked else pieces,
        is_split=False,
        rows_are_keys=False,
        explicit=not problem.folds_scale,
        streamed=streaming.bias,
        by_head=streaming.by_head,
        pair_unit=streaming.pair_unit,
        banded=(problem.band or problem.reach) is not None,
        value_pieces=channel_pieces(problem.value_dim, _NARROWEST),
        chunks=3 if is_chunked else 1,
        packed_heads=heads,
        stages=4 if is_chunked else stages,
        value_stages=max(stages, 3) if lazy_rescale and warpgroups == 2 and is_short else stages,
        lazy_rescale=lazy_rescale,
        query_stages=2 if warpgroups == 3 else 1,
        query_in_registers=lazy_rescale and warpgroups < 3,
        out_over_query=width == value_width >= (256 if streaming.bias < 0 else 128),
        saves=saves,
        is_paged=bool(problem.page_size),
        **score_mod_fields(problem),
    )
    return config, Tiling(problem.geometry, row_box, column_box, cached=cached_columns(problem))


Pass = Literal["all", "key and value", "key", "value", "query", "wide query"]
"""The gradients that one launch of the backward kernel computes."""
QUERY_PASSES = "query", "wide query"


@dataclass(frozen=True)
class Backward(Shared):
    """`width` holds either head dim. `value_width` is that of the columns' dO or V alone."""

    dp_pieces: tuple[int, ...]
    qk_grad_pieces: tuple[int, ...]
    dov_grad_pieces: tuple[int, ...]
    qk_grad: bool
    dov_grad: bool
    column_grad: bool
    in_registers: tuple[bool, bool]
    """Whether registers hold the rows' Q/K input, and their dO/V input. That spares shared memory's bandwidth."""
    qk_stages: int
    dov_stages: int
    out_over_rows: bool
    """Gradients leave through the rows' buffers, for lack of room."""
    partial_dq_box: Triple
    """Each warpgroup computes a partial dQ: half of the tokens or half of the head dim."""
    partial_dq_step: Triple
    partial_dq_width: int
    with_remainder: bool
    """Whether the query's gradient leaves as two half-precision tensors, whose sum has twice the bits."""

    @property
    def row_buffers(self) -> int:
        return self.warpgroups * (2 if self.qk_grad else 1)

    @property
    def partial_dq_pieces(self) -> tuple[int, ...]:
        """Each warpgroup's channels, where they split the head dim."""
        is_cut_alike = len(self.qk_grad_pieces) == 2 and self.qk_grad_pieces[0] == self.partial_dq_width
        return self.qk_grad_pieces if is_cut_alike else (self.partial_dq_width,) * 2

    @property
    def in_turn(self) -> bool:
        """Whether the gradients leave registers for one product only. P is then rounded before dP starts."""
        return self.qk_grad and self.dov_grad and self.width == 256

    @property
    def publishes_late(self) -> bool:
        """Whether a step's dS and partial dQ are handed over under the next step's products.

        That gains 3%, but loses as much with a head dim in two pieces.
        """
        is_lean = not (self.biases or self.dropout or self.capped)
        return self.column_grad and len(self.qk_grad_pieces) == 1 and self.width >= 64 and is_lean

    @property
    def skips_padding(self) -> bool:
        """Whether tiles of padding get their zeros without a step."""
        return self.varlen and not (self.out_over_rows or self.extras)

    @property
    def measures_ds(self) -> bool:
        return self.column_grad and self.capped

    @property
    def is_tight(self) -> bool:
        """Whether a streamed bias leaves room for only one stage of itself, and one buffer for both partial dQs."""
        return self.column_grad and self.streamed >= 0 and self.width == 128

    @property
    def bias_stages(self) -> int:
        return 1 if self.is_tight else 2


def _is_heavy(problem: Problem) -> bool:
    """Whether the score mod needs so many registers that boxes must be narrow.

    The partial dQs then split the head dim.
    """
    scoring = problem.scoring
    return scoring.is_positional or scoring.dropout > 0 or scoring.softcap is not None


def backward_width(problem: Problem) -> int:
    return width_of(max(problem.dim, problem.value_dim), 64 if _is_heavy(problem) else _NARROWEST)


def holds_both_gradients(problem: Problem) -> bool:
    """Whether registers hold those of the key and the value at once."""
    is_lean = not _is_heavy(problem) and not is_narrow(problem, True)
    return backward_width(problem) < 256 or (is_lean and problem.dim <= 192 and problem.value_dim <= 128)


def _rows_in_registers(config: Backward) -> tuple[bool, bool]:
    """Choose `Backward.in_registers`: both inputs if they fit beside the sums and the products, or else either."""
    sums = sum(config.qk_grad_pieces) * config.qk_grad + sum(config.dov_grad_pieces) * config.dov_grad
    spare = _MOST_HELD - sums // 2 - config.columns // 2 * (1 + config.qk_grad)
    qk, dov = sum(config.pieces) // 4, sum(config.dp_pieces) // 4 * config.qk_grad
    return (True, config.qk_grad) if qk + dov <= spare else (qk <= spare, 0 < dov <= spare < qk)


def backward_for(problem: Problem, which: Pass, streaming: Streaming) -> tuple[Backward, Tiling]:
    width, value_width = backward_width(problem), width_of(problem.value_dim, _NARROWEST)
    warpgroups = 1 if which != "all" and is_narrow(problem, True) else 2
    has_registers = width <= (128 if which in QUERY_PASSES else 64)  # For two products of 128 columns.
    columns = 128 if has_registers and not _is_heavy(problem) and warpgroups == 2 else 64
    rows_are_keys = which not in QUERY_PASSES
    geometry = problem.geometry.transposed() if rows_are_keys else problem.geometry
    row_box, column_box = fitted_boxes(problem, warpgroups * _ROWS, columns, rows_are_keys=rows_are_keys)
    partial_dq_box, partial_dq_step = split_box(column_box, 2) if columns == 128 else (column_box, (0, 0, 0))
    config = Backward(
        problem.dtype,
        warpgroups,
        *split_box(row_box, warpgroups),
        column_box,
        columns,
        width,
        value_width,
        channel_pieces(problem.dim, _NARROWEST_SUMMED),
        is_split=False,
        rows_are_keys=rows_are_keys,
        explicit=not problem.folds_scale,
        streamed=streaming.bias,
        by_head=streaming.by_head,
        pair_unit=streaming.pair_unit,
        banded=(problem.band or problem.reach) is not None,
        dp_pieces=channel_pieces(problem.value_dim, _NARROWEST_SUMMED),
        qk_grad_pieces=channel_pieces(problem.dim, _NARROWEST),
        dov_grad_pieces=channel_pieces(problem.value_dim, _NARROWEST),
        qk_grad=which != "value",
        dov_grad=which in ("all", "key and value", "value"),
        column_grad=which == "all",
        in_registers=(False, False),
        qk_stages=2,
        dov_stages=1 if value_width == 256 and which != "value" else 2,
        out_over_rows=which != "all" and width >= (256 if streaming.bias < 0 and warpgroups == 2 else 128),
        partial_dq_box=partial_dq_box,
        partial_dq_step=partial_dq_step,
        partial_dq_width=width if columns == 128 else width // 2,
        with_remainder=which == "wide query",
        **score_mod_fields(problem, rows_are_keys=rows_are_keys),
    )
    is_crowded = problem.scoring.is_positional or problem.scoring.softcap is not None or (config.dropout and width > 64)
    if not is_crowded and not (config.column_grad and columns == 128):  # Those would spill.
        config = replace(config, in_registers=_rows_in_registers(config))
    cached = cached_columns(problem, problem.group if config.rows_are_keys else 1, config.column_grad)
    # Padded keys must see nothing: their scores of 0 would overflow against a very negative lse.
    return config, Tiling(geometry, row_box, column_box, hide_padding=config.rows_are_keys, cached=cached)
