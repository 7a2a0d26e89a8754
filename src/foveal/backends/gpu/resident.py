"""Plans that live on a GPU, safe across streams and CUDA graphs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...patterns.geometry import Triple
from ...planning.cache import PlanCache
from ...planning.plan import Plan, Run, Tile, Tiling, make_plans
from ..transfer import to_device
from .streams import Address, Stream, address, upload

Encoder = Callable[[NDArray[np.bool_]], NDArray[np.int32]]
"""Turns `[masks, rows, columns]` into the words that a backend's kernels read."""

_MASKS_AT_ONCE = 256
_MOST_READY = 16
_LOOKAHEAD = 2  # Kernels fetch a run before they know that they need it.
_ALIGNMENT = 4  # In int32.


class Walk(NamedTuple):
    """A plan as a kernel argument. A work item is a tile in a slab, which is one batch entry and head."""

    tiles: Address | Tensor
    runs: Address | Tensor
    masks: Address | Tensor
    rows: Triple
    columns: Triple
    dilation: Triple
    tile_count: int
    heads: int
    items: int
    tail_slabs: int
    """Work goes slab by slab, which keeps keys cached. These last slabs go together, so that short tiles end it."""


class _Part(NamedTuple):
    fixed: tuple
    """The leading fields of its `Walk`."""
    tile_count: int
    unevenness: float
    """The longest tile's share of a slab's work, or 0 if the order of work does not matter."""


class _Resident(NamedTuple):
    memory: Tensor
    parts: tuple[_Part, ...]
    ready: dict[tuple[Stream, int, int], list[Walk]]
    """Walks that were handed out, by stream, batch and heads."""


_cache: PlanCache[_Resident] = PlanCache()


def walks(tiling: Tiling, encode: Encoder, stream: Stream, batch: int, heads: int, programs: int) -> list[Walk]:
    """One walk per part, ready for `stream`. `programs` is how many run at a time."""
    device, handle, capturing = stream
    key = tiling, encode, device
    resident = _cache.get(key)
    if resident is None:
        resident = _make_resident(tiling, encode, device, capturing)
        if not capturing:  # A captured upload happens only when its graph is replayed.
            _cache.put(key, resident, resident.memory.nbytes)
    if capturing:
        _cache.pin(resident)
    ready = resident.ready.get((stream, batch, heads))
    if ready is None:
        if handle is not None and not capturing:
            resident.memory.record_stream(torch.cuda.current_stream(device))
        if len(resident.ready) >= _MOST_READY:
            resident.ready.clear()
        slabs = batch * heads
        ready = resident.ready[stream, batch, heads] = [
            Walk._make((*fixed, tiles, heads, tiles * slabs, min(math.ceil(1.5 * programs * unevenness), slabs)))
            for fixed, tiles, unevenness in resident.parts
        ]
    return ready


def _make_resident(tiling: Tiling, encode: Encoder, device: torch.device, capturing: bool) -> _Resident:
    plans = make_plans(tiling)
    tables = [table.ravel() for plan in plans for table in _tables(plan, encode)]
    starts = [0, *itertools.accumulate(-(-len(table) // _ALIGNMENT) * _ALIGNMENT for table in tables)]
    words = np.zeros(starts[-1], np.int32)
    for table, start in zip(tables, starts, strict=False):
        words[start : start + len(table)] = table
    memory = to_device(words, device) if capturing else upload(words, device)
    views = (address(memory, start) for start in starts)
    parts = []
    for plan in plans:
        boxes = plan.tiles[:, Tile.BOXES]
        uneven = tiling.geometry.is_sequence and boxes[0] > 1.1 * boxes[-1]  # A sequence's tiles go longest first.
        fixed = next(views), next(views), next(views), plan.part.rows, plan.part.columns, tiling.geometry.dilation
        parts.append(_Part(fixed, len(plan.tiles), float(boxes[0] / boxes.sum()) if uneven else 0.0))
    return _Resident(memory, tuple(parts), {})


def _tables(plan: Plan, encode: Encoder) -> tuple[np.ndarray, ...]:
    ids = np.arange(len(plan.masks))
    masks = [encode(plan.masks.take(ids[at : at + _MASKS_AT_ONCE])) for at in range(0, len(ids), _MASKS_AT_ONCE)]
    return plan.tiles, np.concatenate([plan.runs, np.zeros((_LOOKAHEAD, Run.WIDTH), np.int32)]), np.concatenate(masks)
