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
from ...patterns.rules import Join, Node, Stretch
from ...patterns.selection import Planes, Selection, slice_leading
from ...planning.cuts import ragged
from ...planning.plan import Plan, Run, Tile, Tiling
from ...planning.problem import Problem
from .arithmetic import LANES, streams
from .tokens import Tokens

# In multiply-adds: the cost of a logit beyond its two products, and that of a logit outside any whole SIMD vector.
_COLUMN_COST, _STRAGGLER_COST = 16, 200
LONE_SHARE = 1 / 4
"""A tile above this share of the budget gains more from being read in place than from sharing a step."""
_WORTH_A_STEP = 1 / 32  # Of the budget.


@dataclass(frozen=True)
class Batch:
    """Tiles with equal numbers of rows and of columns, which one batched call computes."""

    rows: Tokens
    columns: Tokens
    mask: Tensor | None
    """`[tiles, heads or 1, rows or 1, columns]`: bools for the visible pairs, or 0 for them and -inf for the others. It
    is None if every pair is visible."""
    cost: int
    """Elements in flight per batch entry and head."""
    fully_masked: Tensor | None = None
    """Beside a mask of floats, `[tiles, 1, rows or 1, 1]` bools for the rows that see nothing, if there are any."""
    owns_keys: bool = False
    """Whether no two tiles of the call see the same key, so that a tile's gradients for its keys are complete."""
    is_causal: bool = False
    """Whether PyTorch's fused kernel must hide the columns past a row's own number. Then there is no mask."""

    @property
    def nbytes(self) -> int:
        held = self.rows.numbers, self.rows.real, self.columns.numbers, self.mask
        return sum(each.nbytes for each in held if isinstance(each, Tensor))


def most_pairs(keys: Any, is_fused: bool = True) -> Any:
    """Return how many pairs a CPU's tile may hold: what its caches do, until that leaves too few rows to be fast.

    PyTorch's fused kernel cuts a tile again by itself, and gains from a tall one.
    """
    return np.minimum(np.maximum(128 * keys, 1 << (21 if is_fused else 19)), 1 << 23)


def most_rows(problem: Problem, keys: Any, is_fused: bool) -> Any:
    """Return how many queries a tile with so many keys may hold. Both are at least 1."""
    return np.maximum(most_pairs(keys, is_fused) // (keys * problem.group), 1)


def count_elements(problem: Problem, rows: Any, columns: Any) -> Any:
    """Count the logits and operands of a tile, per query head."""
    return rows * columns + (rows + columns // problem.group) * max(problem.dim + problem.value_dim, 1)


def count_lone_elements(problem: Problem, rows: int, columns: int, is_forward: bool, is_copied: bool) -> int:
    """Count what a tile by itself holds, per query head. Its operands count only if they are gathered or converted."""
    if not streams(problem, is_forward):
        return count_elements(problem, rows, columns)
    if is_copied or problem.is_half:
        return count_elements(problem, rows, columns) - rows * columns
    return rows * problem.value_dim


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
            cost, spare = columns * per_column, spare_columns(columns, dims) if is_cpu else 0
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


def list_candidates(selection: Selection, planes: Planes, queries: Tensor) -> Tensor:
    """Return the keys that a rule's stretches leave to these ascending queries. It waits for the device.

    The time follows their number, and not that of all keys: the rule is evaluated only between the stretches' ends.
    """
    rule = selection.rule
    ends = slice_leading(selection.spans.movedim(1, 0), planes[0])[..., queries[[0, -1]]].cpu().numpy()
    low, high = ends[:, :, 0, 0].min(0), ends[:, :, 1, 1].max(0)
    edges = np.unique(np.concatenate([[0, selection.keys], low, high]).clip(0, selection.keys))

    def test(node: Node) -> Any:
        if isinstance(node, Join):
            return (np.logical_or if node.is_union else np.logical_and).reduce([test(part) for part in node.parts])
        if not isinstance(node, Stretch):
            return np.ones(len(edges) - 1, bool)
        span = rule.spans.index(node)
        return (low[span] <= edges[:-1]) & (edges[:-1] < high[span])

    is_kept = test(rule.root)
    run, place = ragged(np.diff(edges)[is_kept])
    return to_device(edges[:-1][is_kept][run] + place, queries.device)


def make_rule_batch(
    selection: Selection, planes: Planes, queries: Tensor, keys: Tensor, dims: int, skip: bool
) -> Batch:
    """Return the batch of one tile in one plane of a rule. The tile sees none but `keys`, which ascend.

    With `skip` it takes only the keys that it sees. Without, `keys` must be all keys.
    """
    if skip:
        keys, visible = selection.seen(planes, queries, keys)
        rows, columns, is_full = _wrap_ascending(queries), _wrap_ascending(keys), bool(visible.all())
    else:
        visible = selection.visible(planes, queries, keys)
        rows, columns, is_full = Tokens(1, queries), Tokens(1, slice(0, selection.keys)), False
    return Batch(rows, columns, None if is_full else visible, max(columns.length, 1) * (len(queries) + dims))


def make_entry_batches(problem: Problem, among: slice, queries: Tensor, visible: Tensor) -> Iterator[Batch]:
    """Yield the batches of one small tile in several batch entries, whose masks differ. It waits for the device.

    The heads of the `[entries or 1, heads or 1, queries or 1, keys]` mask must all see the same keys. A key that an
    entry does not see is never read: one that it sees stands in. Entries that see none get no columns.
    """
    keys, dims = torch.arange(problem.keys, device=queries.device), problem.dim + problem.value_dim
    entries = torch.arange(among.start, among.stop, device=queries.device)
    visible = visible.expand(len(entries), -1, -1, -1)
    is_seen = visible.view(torch.uint8).amax(2)[:, 0]
    sees_any, first_seen = is_seen.max(1, keepdim=True)
    numbers = torch.where(is_seen.bool(), keys, first_seen)

    def own(entries: Tensor, numbers: Tensor, stride: int) -> Tokens:
        return Tokens(len(entries), numbers.add(entries[:, None], alpha=stride).flatten(), None, entries, stride)

    if not sees_any.all():
        has_keys = sees_any[:, 0].bool()
        idle, entries, visible, numbers = entries[~has_keys], entries[has_keys], visible[has_keys], numbers[has_keys]
        rows = own(idle, queries, problem.queries)
        yield Batch(rows, own(idle, keys[:0], problem.keys), None, len(idle) * (len(queries) + dims))
    if len(entries):
        rows, columns = own(entries, queries, problem.queries), own(entries, numbers, problem.keys)
        yield Batch(rows, columns, visible, len(entries) * problem.keys * (len(queries) + dims))


def _wrap_ascending(numbers: Tensor) -> Tokens:
    """Wrap ascending token numbers as one tile, as a slice if they are consecutive."""
    first, last = (int(numbers[0]), int(numbers[-1])) if len(numbers) else (0, -1)
    return Tokens(1, slice(first, last + 1) if last + 1 - first == len(numbers) else numbers)


def spare_columns(columns: int, dims: int, toll: float = 0) -> int:
    """Return how many masked columns are worth adding, so that a row of logits fills whole SIMD vectors.

    PyTorch's CPU kernel takes the exponentials past the last whole vector one at a time. `toll` is what adding any
    costs each row, in multiply-adds.
    """
    spare = -columns % LANES
    return spare if toll + spare * (dims + _COLUMN_COST) < columns % LANES * _STRAGGLER_COST else 0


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
        make_tokens(rows, real_rows, device),
        make_tokens(columns, None, device),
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


def make_tokens(numbers: Indices, real: np.ndarray | None, device: torch.device) -> Tokens:
    """Move token numbers to the device, or keep them as a slice if they are consecutive."""
    flat, places = numbers.ravel(), None if real is None or real.all() else to_device(np.flatnonzero(real), device)
    if places is None and len(flat) and flat[-1] - flat[0] == len(flat) - 1 and (np.diff(flat) == 1).all():
        return Tokens(len(numbers), slice(int(flat[0]), int(flat[-1]) + 1))
    return Tokens(len(numbers), to_device(flat, device), places)
