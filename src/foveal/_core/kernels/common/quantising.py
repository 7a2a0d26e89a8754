"""The 8-bit copies of queries, keys and values that `precision="8bit"` multiplies.

Queries and keys become int8, with a scale for each query and for each box of keys. The keys first lose their
sequence's mean, which changes no weight. Both are rotated, which changes no product but spreads an
outlier channel over all channels. Values become e4m3, with a scale for each box.

Keys and values are stored box by box, in *slots*, so a plan's boxes of keys must lie on a grid. The slots hold any
extra tokens, and then the boxes of each residue class in row-major order. Where each sequence is a band, the grid
starts with the sequence. Packed sequence `s` then lies `s` slots further on, so that no two share one. Under a plan,
packed sequences do share boxes. They are *mixed*: only their scales lie `s` slots further on.

Padding and numbers that are not finite are stored as zeros. The latter make their box's scale NaN.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from ...._runtime import Buffer, Kernel
from ...._runtime.expressions import ceil_div, maximum, minimum
from ...._runtime.tables import make_tables
from ...patterns.geometry import Band, Geometry, Triple
from ...patterns.selection import Selection
from ...planning.problem import PLAIN, Problem
from ...planning.scoring import EXTRA_MASK
from ..contract import Inputs
from .extras import extra_tensors
from .key_means import VECTOR, KeyMeans, key_means
from .operands import Operand, operand
from .quantising_kernels import QUERIES, Boxes, Real, Slots, quantise_boxes, quantise_queries
from .sequence_bounds import bounds_of

_queries, _boxes = Kernel(quantise_queries), Kernel(quantise_boxes)
_MOST_HEADS, _WAVES = 6, 3  # Of a program, and the programs per multiprocessor before any takes several.
_STRETCH, _GOLDEN = 1.12, (5**0.5 - 1) / 2


class Rows(NamedTuple):
    """What goes with the int8 queries. The first three are laid out as the lse."""

    rates: Buffer
    """With a box's scale, they turn integer products into logits in base 2."""
    shifts: Buffer
    """What the logits lack because the last keys have lost their mean. Those are the extra keys, if there are any."""
    jumps: Buffer | tuple[()]
    """Then: how much more the other keys' logits lack, in base 2."""
    sequences: Buffer | tuple[()]
    """If sequences are mixed, each query's."""


@dataclass(frozen=True)
class _Config:
    dtype: torch.dtype
    dim: int
    is_packed: bool
    value_dim: int = 0
    box: Triple = (1, 1, 1)
    has_extras: bool = False
    has_bounds: bool = False
    has_marks: bool = False
    is_mixed: bool = False
    of_values: bool = False
    aligned: bool = True

    @property
    def columns(self) -> int:
        return math.prod(self.box)

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": 4 if self.columns == 64 else 8, "maxnreg": 128}


def _is_packed(problem: Problem) -> bool:
    return problem.rule is not None and problem.rule.sequences is not None and problem.rule.sequences.is_packed


def is_mixed(problem: Problem) -> bool:
    """Whether a box of keys may hold several packed sequences."""
    return _is_packed(problem) and problem.reach is None


def _in_vectors(tensor: Buffer, tokens: Triple) -> Operand:
    given = operand(tensor, tokens)
    return (given if given.is_aligned else operand(tensor.clone(), tokens)).in_units(VECTOR.value)


def _rotation_table(dim: int, dtype: torch.dtype, of_keys: bool) -> list[np.ndarray]:
    """Return a Hadamard matrix as words, with its columns stretched for keys and shrunk alike for queries.

    Without that, a key with one large channel would have one size in all, and their rounding errors would add up.
    """
    signs = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (dim.bit_length() - 1))
    stretch = torch.from_numpy(_STRETCH ** (np.arange(dim) * _GOLDEN % 1 * 2 - 1)).to(dtype).double()
    return [(torch.from_numpy(signs) * stretch ** (1 if of_keys else -1)).to(dtype).view(torch.int32).numpy()]


def _rotation(problem: Problem, like: Buffer, of_keys: bool) -> Buffer:
    (words,) = like.planner.read(make_tables(_rotation_table, problem.dim, problem.dtype, of_keys))
    return replace(words, dtype=problem.dtype).as_strided((problem.dim, problem.dim), (problem.dim, 1))


def _mark_real_keys(selection: Selection, shape: tuple[int, ...]) -> torch.Tensor:
    return selection.cleared(torch.ones(shape, dtype=torch.uint8, device=selection.device), of_keys=True)


def _real_keys(problem: Problem, inputs: Inputs) -> Real:
    if problem.reach is not None or _is_packed(problem):
        return Real(bounds=bounds_of(problem, inputs.selection))
    if problem.rule is None or not problem.rule.has_padding:
        return Real()
    shape, planner = (*problem.shapes[1][:-2], 1, 1), inputs.key.planner
    return Real(marks=planner.compute_new(shape, torch.uint8, _mark_real_keys, inputs.selection.handle, shape))


def _empty_boxes(problem: Problem, like: Buffer, box: Triple) -> Boxes:
    geometry, columns = problem.geometry, math.prod(box)
    counts = tuple(
        ceil_div(n, size * d) for n, size, d in zip(geometry.column_shape, box, geometry.dilation, strict=True)
    )
    first, further = ceil_div(problem.scoring.extras, columns), 0
    if _is_packed(problem):
        counts, further = (1, 1, problem.keys // columns + 1), problem.sequences.total
    scale_slots = first + math.prod(counts) * math.prod(geometry.dilation) + further
    total = scale_slots - further if is_mixed(problem) else scale_slots
    slots, outer = Slots(first, counts, int(_is_packed(problem) and not is_mixed(problem)), total), problem.batch
    return Boxes(
        like.new_empty((outer, problem.kv_heads, total, columns, problem.dim), torch.int8),
        like.new_empty((outer, problem.kv_heads, total, problem.value_dim, columns), torch.float8_e4m3fn),
        like.new_empty((outer, problem.kv_heads, scale_slots, 2), torch.float32),
        slots,
        scale_slots,
        problem.kv_heads,
    )


def _shared_out(problem: Problem, tiles: int, heads: int) -> tuple[int, tuple[int, int]]:
    """Return the number of programs, and the heads with how many of them a program takes.

    It then reads the rotation and works out addresses once, and loads the next head's tokens ahead.
    """
    at_once = _WAVES * (problem.hardware.multiprocessors if problem.hardware else 1)
    share = maximum(minimum(problem.batch * tiles * heads // at_once, _MOST_HEADS), 1)
    return problem.batch * tiles * ceil_div(heads, share), (heads, share)


def _add_boxes(
    problem: Problem, inputs: Inputs, box: Triple, real: Real, boxes: Boxes, span: tuple[int, int]
) -> KeyMeans:
    """Plan the launches that fill some slots, given the first and their number. Return the means that the keys lose."""
    means, shape = key_means(problem, inputs, is_wanted=True), problem.geometry.column_shape
    kinds = {
        "has_bounds": bool(real.bounds),
        "has_marks": isinstance(real.marks, Buffer),
        "is_mixed": is_mixed(problem),
    }
    config = _Config(problem.dtype, problem.dim, _is_packed(problem), problem.value_dim, box, **kinds)
    programs, heads = _shared_out(problem, span[1], problem.kv_heads)
    arguments = _rotation(problem, inputs.key, of_keys=True), shape, problem.geometry.dilation, real, means, boxes, span
    for tensor, of_values in (inputs.key, False), (inputs.value, True):
        own = replace(config, of_values=of_values)
        tensor.planner.launch(_boxes, programs, own, _in_vectors(tensor, shape), heads, *arguments)
    return means


def _add_extras(problem: Problem, inputs: Inputs, boxes: Boxes) -> KeyMeans:
    """Do as `_add_boxes` for the extra tokens. All sequences share those, so they have a mean of their own."""
    key, value = extra_tensors(problem, inputs.terms)
    geometry, places = Geometry.sequence(Band.whole(problem.queries, key.shape[1])), problem.scoring.places
    alone = replace(
        problem, shapes=(problem.shapes[0], key.shape, value.shape), geometry=geometry, rule=None, scoring=PLAIN
    )
    real = Real(marks=inputs.terms[places[EXTRA_MASK]].view(torch.uint8)) if EXTRA_MASK in places else Real()
    box, count = (1, 1, boxes.key.shape[3]), boxes.slots.first
    own = boxes._replace(slots=boxes.slots._replace(counts=(1, 1, count)))
    return _add_boxes(alone, Inputs(inputs.query, key, value), box, real, own, (0, count))


def quantise(problem: Problem, inputs: Inputs, box: Triple) -> tuple[Buffer, Rows, Boxes]:
    """Plan the launches that make the copies, for boxes of keys with this shape. The first result is the query."""
    query, has_extras, boxes = inputs.query, bool(problem.scoring.extras), _empty_boxes(problem, inputs.key, box)
    span = boxes.slots.first, boxes.scale_slots - boxes.slots.first
    means = _add_boxes(problem, inputs, box, _real_keys(problem, inputs), boxes, span)
    extra_means = _add_extras(problem, inputs, boxes) if has_extras else ()
    rates, shifts, *jumps = (query.new_empty(query.shape[:-1], torch.float32) for _ in range(2 + has_extras))
    has_numbers = is_mixed(problem)
    rows = Rows(rates, shifts, jumps[0] if has_extras else (), means.query_sequences if has_numbers else ())
    narrow, shape = query.new_empty(query.shape, torch.int8), problem.geometry.row_shape
    config = _Config(problem.dtype, problem.dim, _is_packed(problem), has_extras=has_extras)
    programs, heads = _shared_out(problem, ceil_div(problem.queries, QUERIES.value), problem.heads)
    tensors = _in_vectors(query, shape), _rotation(problem, query, of_keys=False)
    arguments = *tensors, shape, heads, problem.scale, means, extra_means, narrow, *rows[:3]
    query.planner.launch(_queries, programs, config, *arguments)
    return narrow, rows, boxes
