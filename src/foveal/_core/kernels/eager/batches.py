"""Turn a plan into batches of equally large tiles, each with the token numbers to gather and a mask."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...._runtime.tables import to_device
from ...patterns.geometry import RANK, Indices, Triple
from ...patterns.selection import Planes, Selection
from ...planning.cuts import ragged
from ...planning.plan import Plan, Run, Tile, Tiling

_LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
# In multiply-adds: the cost of a logit beyond its two products, and that of a logit outside any whole SIMD vector.
_COLUMN_COST, _STRAGGLER_COST = 16, 200
_SHORTEST_VECTOR = 16
_WORTH_A_STEP = 1 / 32  # Of the budget.


@dataclass(frozen=True)
class Tokens:
    """The same number of tokens for each of several tiles. Padding repeats a real token."""

    tiles: int
    numbers: Tensor | slice
    real: Tensor | None = None
    """The indices of the tokens that are not padding, or None if there is no padding."""

    @property
    def length(self) -> int:
        """Tokens per tile."""
        numbers = self.numbers
        return (numbers.stop - numbers.start if isinstance(numbers, slice) else len(numbers)) // self.tiles

    def listed(self, device: torch.device) -> Tensor:
        """Return the token numbers as a `[tiles, tokens of a tile]` tensor."""
        numbers = self.numbers
        if isinstance(numbers, slice):
            numbers = torch.arange(numbers.start, numbers.stop, device=device)
        return numbers.view(self.tiles, -1)

    def padding(self) -> Tensor | None:
        """Return `[tiles, tokens of a tile]` bools that mark the padding, or None if there is none."""
        if self.real is None:
            return None
        everything = self.real.new_ones(self.tiles * self.length, dtype=torch.bool)
        return everything.index_fill_(0, self.real, False).view(self.tiles, -1)

    def gather(self, source: Tensor, dtype: torch.dtype, by_head: bool = False) -> Tensor:
        """Gather `[batch, tokens, heads, dim]` into `[batch * tiles, heads, tokens of a tile, dim]`.

        `by_head` prefers a contiguous result. That is slower to gather, but saves a batched product from making its own
        copy.
        """
        by_head = by_head and len(source) * self.tiles > 1  # A product takes one tile's heads as they lie.
        is_plain = not by_head and source.is_contiguous() and torch.get_num_threads() == 1  # A look-up gains nothing.
        if isinstance(self.numbers, Tensor) and not is_plain and _is_table(source):
            return _look_up(source, self.numbers.view(self.tiles, -1), by_head).to(dtype)
        if isinstance(self.numbers, Tensor) and source.is_contiguous():  # Otherwise it would copy all of `source`.
            taken = source.index_select(1, self.numbers)
        else:
            taken = source[:, self.numbers]
        batch, tokens, heads, dim = taken.shape
        return taken.to(dtype).reshape(batch * self.tiles, tokens // self.tiles, heads, dim).transpose(1, 2)

    def write(self, target: Tensor, values: Tensor) -> None:
        """Scatter `values`, shaped as `gather` returns them, into `target`. Padding is skipped."""
        values = self._untile(values).to(target.dtype)
        if isinstance(self.numbers, slice):
            target[:, self.numbers] = values
        elif self.real is None:
            target.index_copy_(1, self.numbers, values)
        else:
            target.index_copy_(1, self.numbers[self.real], values.index_select(1, self.real))

    def add(self, target: Tensor, values: Tensor) -> None:
        """Add `values`, shaped as `gather` returns them, to `target`. They must be 0 at padding."""
        if isinstance(self.numbers, slice):
            target[:, self.numbers] += self._untile(values)
        else:
            # One batch entry at a time: PyTorch is several times faster along the first axis.
            for entry, part in zip(target, self._untile(values), strict=True):
                entry.index_add_(0, self.numbers, part)

    def _untile(self, values: Tensor) -> Tensor:
        stacked, heads, tokens, dim = values.shape
        return values.transpose(1, 2).reshape(stacked // self.tiles, self.tiles * tokens, heads, dim)


def _is_table(source: Tensor) -> bool:
    """Return whether the vectors are rows of one contiguous matrix on a CPU, and long enough to copy one by one."""
    dim, (*strides, step) = source.shape[-1], source.stride()
    is_long = source.is_cpu and dim >= _SHORTEST_VECTOR and source.numel() > 0
    return is_long and step == 1 and not any(stride % dim for stride in strides)


def _look_up(source: Tensor, numbers: Tensor, by_head: bool) -> Tensor:
    """Do `Tokens.gather` by selecting that matrix's rows, which PyTorch copies whole and on all threads."""
    (batch, tokens, heads, dim), strides, length = source.shape, source.stride(), numbers.shape[1]
    is_joined = not by_head and strides[2] == dim and not any(stride % (heads * dim) for stride in strides[:2])
    width = heads * dim if is_joined else dim
    per_entry, per_token, per_head = (stride // width for stride in strides[:3])
    places = numbers if per_token == 1 else numbers * per_token
    if batch > 1:
        places = places.add(torch.arange(batch, device="cpu").view(-1, 1, 1), alpha=per_entry)
    if not is_joined:
        within = torch.arange(heads, device="cpu") * per_head
        places = places[..., None, :] + within[:, None] if by_head else places[..., None] + within
    last = (batch - 1) * per_entry + (tokens - 1) * per_token + (0 if is_joined else (heads - 1) * per_head)
    taken = source.as_strided((last + 1, width), (width, 1)).index_select(0, places.flatten())
    return taken.view(-1, heads, length, dim) if by_head else taken.view(-1, length, heads, dim).transpose(1, 2)


@dataclass(frozen=True)
class Batch:
    """Tiles with equal numbers of rows and of columns, which one batched call computes."""

    rows: Tokens
    columns: Tokens
    visible: Tensor | None
    """The `[tiles, 1, rows, columns]` mask, or None if every pair is visible."""
    cost: int
    """Elements in flight per batch entry and head."""

    @property
    def nbytes(self) -> int:
        held = self.rows.numbers, self.rows.real, self.columns.numbers, self.visible
        return sum(each.nbytes for each in held if isinstance(each, Tensor))


def make_batches(
    plan: Plan, tiling: Tiling, dims: int, extras: int, budget: int, device: torch.device
) -> Iterator[Batch]:
    """Yield a plan's tiles in batches of about `budget` elements, and of at least one tile.

    `dims` is the number of elements gathered per key, and `extras` that of the keys which every tile gets beyond the
    plan's.
    """
    per_column, is_cpu = math.prod(tiling.row_box) + dims, device.type == "cpu"
    for boxes in np.unique(plan.tiles[:, Tile.BOXES]).tolist():
        alike = plan.tiles[plan.tiles[:, Tile.BOXES] == boxes]
        kinds = [(alike, tiling.column_box)]
        if is_cpu and boxes == 1 and len(alike) * math.prod(tiling.column_box) * per_column > budget:
            kinds = _trim_boxes(plan, alike, tiling.column_box, _WORTH_A_STEP * budget / per_column)
        for tiles, box in kinds:
            columns = boxes * math.prod(box) + extras
            cost, spare = columns * per_column, _spare_columns(columns, dims) if is_cpu else 0
            step = max(budget // cost, 1)
            for at in range(0, len(tiles), step):
                yield _make_batch(plan, tiling, tiles[at : at + step], box, cost, spare, device)


def _trim_boxes(plan: Plan, tiles: Indices, box: Triple, least: float) -> list[tuple[Indices, Triple]]:
    """Group tiles that have one column box by how much of it they see. Tiles at an edge see only a part.

    A group is split off only if that saves more than `least` columns in all.
    """
    factors, ids = plan.masks.factors, plan.runs[tiles[:, Tile.FIRST_RUN], Run.MASK]
    places = np.unravel_index(ids, [len(factor) for factor in factors])
    ends = [factor[:, 1].max(-1, initial=1)[place] for factor, place in zip(factors, places, strict=True)]
    kind = np.ravel_multi_index([end - 1 for end in ends], box)
    kinds, rest = [], np.ones(len(tiles), bool)
    for number, count in zip(*np.unique(kind, return_counts=True), strict=True):
        x, y, z = (int(last) + 1 for last in np.unravel_index(number, box))
        if count * (math.prod(box) - x * y * z) > least:
            kinds.append((tiles[kind == number], (x, y, z)))
            rest &= kind != number
    return [(tiles[rest], box), *kinds]


def make_rule_batch(selection: Selection, planes: Planes, queries: Tensor, dims: int, skip: bool) -> Batch:
    """Return the batch of one tile in one plane of a rule.

    With `skip` it takes only the keys that it sees, or the first key if it sees none.
    """
    if skip:
        keys, visible = selection.seen(planes, queries)
        if not len(keys):
            keys, visible = queries.new_zeros(1), visible.new_zeros(1, 1, len(queries), 1)
        rows, columns, is_full = _wrap_ascending(queries), _wrap_ascending(keys), bool(visible.all())
    else:
        visible = selection.visible(planes, queries, torch.arange(selection.keys, device=queries.device))
        rows, columns, is_full = Tokens(1, queries), Tokens(1, slice(0, selection.keys)), False
    return Batch(rows, columns, None if is_full else visible, columns.length * (len(queries) + dims))


def _wrap_ascending(numbers: Tensor) -> Tokens:
    """Wrap ascending token numbers as one tile, as a slice if they are consecutive."""
    first, last = int(numbers[0]), int(numbers[-1])
    return Tokens(1, slice(first, last + 1) if last + 1 - first == len(numbers) else numbers)


def _spare_columns(columns: int, dims: int) -> int:
    """Return how many masked columns are worth adding, so that a row of logits fills whole SIMD vectors.

    PyTorch's CPU kernel takes the exponentials past the last whole vector one at a time.
    """
    spare = -columns % _LANES
    return spare if spare * (dims + _COLUMN_COST) < columns % _LANES * _STRAGGLER_COST else 0


def _make_batch(
    plan: Plan, tiling: Tiling, tiles: Indices, box: Triple, cost: int, spare: int, device: torch.device
) -> Batch:
    """Build the token numbers and the mask of these tiles. Of each column box, only the part `box` is taken."""
    geometry, count = tiling.geometry, len(tiles)
    origins, mask_ids = _list_boxes(plan, tiles, tiling.column_box[-1])
    residues = tiles[:, None, Tile.RESIDUE : Tile.RESIDUE + RANK]

    def number(origins: Indices, sides: Triple, extent: Triple, shape: Triple) -> tuple[Indices, Any]:
        positions = (origins[:, :, None] + np.indices(sides).reshape(RANK, -1).T).reshape(count, -1, RANK)
        coordinates = np.minimum(positions, np.array(extent) - 1) * geometry.dilation + residues
        return coordinates @ np.array([shape[1] * shape[2], shape[2], 1]), (positions < extent).all(-1)

    rows, real_rows = number(tiles[:, None, :RANK], tiling.row_box, plan.part.rows, geometry.row_shape)
    columns, real_columns = number(origins, box, plan.part.columns, geometry.column_shape)
    visible = None
    if mask_ids.any():
        distinct, which = np.unique(mask_ids.ravel(), return_inverse=True)
        visible = plan.masks.take(distinct)[which.reshape(mask_ids.shape)].transpose(0, 2, 1, 3)
        visible = visible.reshape(*visible.shape[:3], *tiling.column_box)[..., : box[0], : box[1], : box[2]]
        visible = visible.reshape(count, rows.shape[1], columns.shape[1])
    if count == 1 and visible is not None and real_columns.any():
        # A lone tile needs no padding, and without it is often a slice of the input that hides nothing.
        visible = visible.compress(real_rows[0], 1).compress(real_columns[0], 2)
        visible = None if visible.all() else visible
        rows, columns, real_rows = rows[real_rows][None], columns[real_columns][None], real_rows[real_rows][None]
    elif visible is not None and spare:
        columns, visible = np.pad(columns, ((0, 0), (0, spare)), "edge"), np.pad(visible, ((0, 0), (0, 0), (0, spare)))
    return Batch(
        _make_tokens(rows, real_rows, device),
        _make_tokens(columns, None, device),
        None if visible is None else to_device(visible[:, None], device),
        cost * count,
    )


def _list_boxes(plan: Plan, tiles: Indices, box_length: int) -> tuple[Indices, Indices]:
    """Expand runs into `[tiles, boxes, axes]` origins and `[tiles, boxes]` mask ids, in the order of the tokens."""
    tile, place = ragged(tiles[:, Tile.RUNS])
    runs = plan.runs[tiles[tile, Tile.FIRST_RUN] + place]
    run, place = ragged(runs[:, Run.LENGTH])
    boxes = runs[run].astype(np.int64)
    boxes[:, RANK - 1] += place * box_length
    boxes = boxes[np.lexsort((*boxes[:, :RANK].T[::-1], tile[run]))].reshape(len(tiles), -1, Run.WIDTH)
    return boxes[:, :, :RANK], boxes[:, :, Run.MASK]


def _make_tokens(numbers: Indices, real: np.ndarray | None, device: torch.device) -> Tokens:
    """Move token numbers to the device, or keep them as a slice if they are consecutive."""
    flat = numbers.ravel()
    if (real is None or real.all()) and (np.diff(flat) == 1).all():
        return Tokens(len(numbers), slice(int(flat[0]), int(flat[-1]) + 1))
    places = None if real is None or real.all() else to_device(np.flatnonzero(real), device)
    return Tokens(len(numbers), to_device(flat, device), places)
