"""The unfused halves of neighborhood attention: products of whole halos, scattered to slots or gathered from them."""

import triton
import triton.language as tl

from ..gpu.operands import Operand
from ..gpu.resident import Walk
from ..gpu.scores import sum_biases
from ..gpu.softmax import Scale
from ..gpu.walk import class_offset, class_steps, dot3
from .boxes import LONE, Box, Frame, load_columns, load_rows, store_rows, visible
from .pairs import pairs_in
from .walking import Gather, walk_columns, walk_slabs


@triton.jit
def _window_start(starts: tl.tuple, origin: tl.tuple, offsets: tl.tuple, extent: tl.tuple) -> tuple:
    x = tl.load(starts[0] + tl.minimum(origin[0] + offsets[0], extent[0] - 1))
    y = tl.load(starts[1] + tl.minimum(origin[1] + offsets[1], extent[1] - 1))
    return x, y, tl.load(starts[2] + tl.minimum(origin[2] + offsets[2], extent[2] - 1))


@triton.jit
def _slots(operands: tl.tuple, frame: Frame, box: Box, B: tl.constexpr) -> tuple:
    """Where each pair's slot lies from the first query's first one, or -1 if the pair is hidden; and its bias.

    `starts` are, per axis, the first key of each query's window, and `steps` those between a window's slots.
    """
    _rows, _columns, slotted, starts, steps, _group = operands
    if B.rows_are_keys:
        query_origin, query_offsets, key_origin, key_offsets = box.origin, box.offsets, frame.origin, frame.row_offsets
    else:
        query_origin, query_offsets, key_origin, key_offsets = frame.origin, frame.row_offsets, box.origin, box.offsets
    along = slotted.strides.dim
    x, y, z = class_steps(slotted.strides, frame.walk)
    if B.flat:
        along, x, y, z = along.to(tl.int32), x.to(tl.int32), y.to(tl.int32), z.to(tl.int32)
    first = dot3(_window_start(starts, query_origin, query_offsets, frame.walk.rows), steps)
    queries = dot3(query_offsets, (x, y, z)) + (dot3(key_origin, steps) - first) * along
    keys = dot3(key_offsets, steps) * along
    places = keys[:, None] + queries[None, :] if B.rows_are_keys else queries[:, None] + keys[None, :]
    bias = sum_biases(frame.stage, pairs_in(frame, box, B, LONE), None, B, -1) if len(B.biases) > 0 else ()
    return tl.where(visible(frame.walk, box.run, B), places, -1), bias


@triton.jit
def _first_slot(slotted: Operand, frame: Frame, box: Box, B: tl.constexpr) -> tl.tensor:
    origin = box.origin if B.rows_are_keys else frame.origin
    start = class_offset(slotted.strides, box.batch, box.query_head, frame.residue)
    return slotted.data + (start + dot3(origin, class_steps(slotted.strides, frame.walk)))


@triton.jit
def _score_step(state: tl.tuple, fixed: tl.tuple, frame: Frame, box: Box, B: tl.constexpr, KIND: tl.constexpr) -> tuple:
    operands, queries, hoisted = fixed
    places, bias = hoisted if KIND == LONE else _slots(operands, frame, box, B)
    scores = tl.dot(queries, load_columns(operands[1], frame, box, B, False, KIND).T, input_precision=B.precision)
    if len(B.biases) > 0:
        scores = tl.fma(scores, 1.0, bias)  # As a plain sum, Triton would add each term of the product to the bias.
    tl.store(_first_slot(operands[2], frame, box, B) + places, scores, places >= 0)
    return state


@triton.jit
def _score(
    operands: tl.tuple, frame: Frame, batch: tl.tensor, head: tl.tensor, hoisted: tl.tuple, B: tl.constexpr
) -> None:
    fixed = (operands, load_rows(operands[0][0], frame, batch, head, B, False), hoisted)
    walk_columns(_score_step, (head,), fixed, frame, batch, head // operands[5], head, B)


@triton.jit
def _apply_step(state: tl.tuple, fixed: tl.tuple, frame: Frame, box: Box, B: tl.constexpr, KIND: tl.constexpr) -> tuple:
    operands, hoisted = fixed
    places, _bias = hoisted if KIND == LONE else _slots(operands, frame, box, B)
    weights = tl.load(_first_slot(operands[2], frame, box, B) + places, places >= 0, 0.0)
    return (
        tl.dot(weights, load_columns(operands[1], frame, box, B, False, KIND), state[0], input_precision=B.precision),
    )


@triton.jit
def _apply(
    operands: tl.tuple, frame: Frame, batch: tl.tensor, head: tl.tensor, hoisted: tl.tuple, B: tl.constexpr
) -> None:
    state, fixed, group = (tl.zeros([B.rows, B.width], tl.float32),), (operands, hoisted), operands[5]
    if not B.rows_are_keys:
        state = walk_columns(_apply_step, state, fixed, frame, batch, head // group, head, B)
    elif B.lone:  # Heads are not grouped.
        state = walk_columns(_apply_step, state, fixed, frame, batch, head, head, B)
    else:
        for reader in range(head * group, (head + 1) * group):
            state = walk_columns(_apply_step, state, fixed, frame, batch, reader, reader, B)
    store_rows(state[0], operands[0][0], frame, batch, head, B, False)


@triton.jit
def halves_kernel(
    rows: tl.tuple,
    columns: tl.tuple,
    slotted: Operand,
    steps: tl.tuple,
    group: tl.tensor,
    starts: tl.tuple,
    walk: Walk,
    gather: Gather,
    stage: tl.tuple,
    scale: Scale,
    B: tl.constexpr,
) -> None:
    """Writes the slots from rows and columns, or the rows from slots and columns."""
    operands = (rows, columns, slotted, starts, steps, group)
    if B.writes_slots:
        walk_slabs(_score, _slots, operands, walk, gather, stage, scale, B)
    else:
        walk_slabs(_apply, _slots, operands, walk, gather, stage, scale, B)
