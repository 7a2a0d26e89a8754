"""Cut a neighborhood into boxes of queries, each with the halo of keys that its windows cover."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...._runtime.tables import to_device
from ...patterns.geometry import RANK, Geometry, Indices, Triple, clamp
from ...planning.boxes import GATHER_COST
from .tokens import Tokens

_LARGEST_BOX = 128


class _Cut(NamedTuple):
    """One axis in boxes. All arrays but `columns` are `[boxes, queries of a box]`. Padding repeats a real token."""

    rows: Indices
    columns: Indices
    """`[boxes, keys of a halo]`: the coordinates of each halo's keys."""
    first: Indices
    """Where in the halo the window starts."""
    own: Indices
    """The slot of the key at the query's own place."""
    skipped: Indices
    """How many slots lie before the axis's start."""
    seen: Indices
    """One past the last slot that is not masked, or 0 for padding."""


@dataclass(frozen=True)
class Halos:
    """A group of boxes. Tensors are `[boxes, 1, queries of a box, slots]`, which broadcasts over heads."""

    rows: Tokens
    columns: Tokens
    width: int
    """Keys per halo."""
    places: Tensor
    """Where in the halo each slot's key is."""
    masked: Tensor | None
    """Which slots are masked, including those of padding, or None if none is."""
    entries: Tensor | None
    """Where in one head's flattened table each slot's bias is."""
    cost: int
    """Elements in flight per batch entry and head."""


def halos(geometry: Geometry, dim: int, budget: int, device: torch.device, with_entries: bool) -> Iterator[Halos]:
    """Yield a geometry's boxes in groups of about `budget` elements, and of at least one box."""
    assert geometry.window is not None
    cuts, sizes = _cut_axes(geometry), geometry.window
    counts, widths = [len(cut.rows) for cut in cuts], [cut.columns.shape[1] for cut in cuts]
    rows, width = math.prod(cut.rows.shape[1] for cut in cuts), math.prod(widths)
    cost = width * (rows + dim) + rows * (math.prod(sizes) + dim)
    step = max(budget // cost, 1)
    for at in range(0, math.prod(counts), step):
        boxes = np.unravel_index(np.arange(at, min(at + step, math.prod(counts))), counts)
        some = [_Cut(*(array[box] for array in cut)) for cut, box in zip(cuts, boxes, strict=True)]
        queries, keys, firsts, owns, skips, seens = zip(*some, strict=True)
        count = len(boxes[0])
        real = _number_tokens([seen == 0 for seen in seens], (1,) * RANK).ravel() == 0
        masked = entries = None
        if any((seen < size).any() for seen, size in zip(seens, sizes, strict=True)):
            past = _add_slots([-seen for seen in seens], sizes, device)
            masked = _flatten_axes((past[0] >= 0) | (past[1] >= 0) | (past[2] >= 0))
        if any(skip.any() for skip in skips):
            ahead = _add_slots([-skip for skip in skips], sizes, device)
            before = _flatten_axes((ahead[0] < 0) | (ahead[1] < 0) | (ahead[2] < 0))
            masked = before if masked is None else masked | before
        if with_entries:
            starts = [size - 1 - own for size, own in zip(sizes, owns, strict=True)]
            entries = _number_slots(starts, sizes, [2 * size - 1 for size in sizes], device)
        yield Halos(
            Tokens(
                count,
                to_device(_number_tokens(queries, geometry.row_shape).ravel(), device),
                None if real.all() else to_device(np.flatnonzero(real), device),
            ),
            Tokens(count, to_device(_number_tokens(keys, geometry.column_shape).ravel(), device)),
            width,
            _number_slots(firsts, sizes, widths, device),
            masked,
            entries,
            cost * count,
        )


def _number_tokens(coordinates: Sequence[Indices], shape: Triple) -> Indices:
    """Return the row-major numbers of each box's tokens, from `[boxes, tokens]` coordinates on each axis."""
    x, y, z = coordinates
    return (x[:, :, None, None] * shape[1] + y[:, None, :, None]) * shape[2] + z[:, None, None, :]


def _add_slots(starts: Sequence[Indices], sizes: Triple, device: torch.device) -> list[Tensor]:
    """Add the slots to each axis's starts. The results broadcast to `[boxes, *queries per axis, *slots per axis]`."""
    results = []
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        shape = [len(start)] + [1] * (2 * RANK)
        shape[1 + axis], shape[1 + RANK + axis] = start.shape[1], size
        results.append((to_device(start, device)[..., None] + torch.arange(size, device=device)).view(shape))
    return results


def _flatten_axes(tensor: Tensor) -> Tensor:
    """Flatten the three axes of queries and of slots, into `[boxes, 1, queries, slots]`."""
    return tensor.flatten(1 + RANK).flatten(1, RANK)[:, None]


def _number_slots(starts: Sequence[Indices], sizes: Triple, shape: Sequence[int], device: torch.device) -> Tensor:
    """Return each slot's row-major index in an array of `shape`, where windows begin at `starts`."""
    x, y, z = _add_slots(starts, sizes, device)
    return _flatten_axes((x * shape[1] + y) * shape[2] + z)


@functools.lru_cache(maxsize=16)
def _cut_axes(geometry: Geometry) -> tuple[_Cut, ...]:
    return tuple(_cut_axis(geometry, axis, length) for axis, length in enumerate(_choose_box(geometry)))


def _choose_box(geometry: Geometry) -> Triple:
    """Choose the box of queries. Small boxes multiply few masked pairs, and large ones fetch few keys twice."""
    assert geometry.window is not None
    sizes, members = geometry.window, geometry.parts[0].rows

    def cost(box: Triple) -> int:
        sides = zip(box, sizes, members, geometry.parts[0].columns, strict=True)
        halo = math.prod(-(-n // b) * min(-((1 - b) * keys // n) + k, keys) for b, k, n, keys in sides)
        return halo * (math.prod(box) + GATHER_COST)

    boxes = itertools.product(*({min(1 << power, n) for power in range(8)} for n in members))
    return min(sorted(box for box in boxes if math.prod(box) <= _LARGEST_BOX), key=cost)


def _cut_axis(geometry: Geometry, axis: int, length: int) -> _Cut:
    """Cut each residue class of one axis into boxes of `length` queries, whose halos all have one width."""
    assert geometry.window is not None
    classes = []
    for rule, residues in dict.fromkeys((part.axes[axis], part.residues[axis]) for part in geometry.parts):
        padded = np.arange(-(-rule.rows // length) * length).reshape(-1, length)
        places = np.minimum(padded, rule.rows - 1)
        low, high = rule.window_starts(places), rule.bounds(places)[1]
        classes.append((rule, residues, places, low, np.where(padded < rule.rows, high - low, 0)))
    width = max(int((low[:, -1] - low[:, 0]).max()) for *_, low, _ in classes) + geometry.window[axis]
    cuts, dilation = [], geometry.dilation[axis]
    for rule, residues, places, low, seen in classes:
        halo = clamp(low[:, :1] + np.arange(width), 0, rule.columns - 1)
        slots = low - low[:, :1], places - low, np.maximum(-low, 0), seen
        cuts += [_Cut(places * dilation + r, halo * dilation + r, *slots) for r in residues]
    return _Cut(*map(np.concatenate, zip(*cuts, strict=True)))
