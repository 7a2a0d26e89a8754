"""Plans that live on a GPU, safe across streams and CUDA graphs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...._runtime.cache import PlanCache
from ...._runtime.replay import Address
from ...patterns.geometry import Triple
from ...planning.plan import Plan, Run, Tile, Tiling, make_plans
from ..transfer import to_device
from .streams import Stream, address, upload

Encoder = Callable[[NDArray[np.bool_]], NDArray[np.int32]]
"""Turns `[masks, rows, columns]` into the words that a backend's kernels read."""
Maker = Callable[..., list[np.ndarray]]
_V = TypeVar("_V")

_MASKS_AT_ONCE = 256
_MOST_READY = 16
LOOKAHEAD = 2  # Kernels fetch a run before they know that they need it.
_ALIGNMENT = 4  # In int32.
TAIL_WAVES = 1.5
"""The batch-heads that go together hold this many longest tiles' worth of work per program."""


class Planes(NamedTuple):
    """Where a plan differs between batch-heads: the steps through its tiles."""

    batch: int
    head: int
    member: int
    """From one query head of a batch-head's group to the next."""


class BlockSchedule(NamedTuple):
    """A plan as a kernel argument. A work item is a tile in a batch-head, which is one batch entry and head."""

    tiles: Address | Tensor
    runs: Address | Tensor
    masks: Address | Tensor
    rows: Triple
    columns: Triple
    dilation: Triple
    tile_count: int
    heads: int
    items: int
    tail_batch_heads: int
    """Work goes by batch-head, which keeps keys cached. These last ones go together, so that short tiles end it."""
    planes: Planes | tuple[()] = ()
    """Of a plan that was listed from a rule."""


class _Part(NamedTuple):
    fixed: tuple
    """The leading fields of its `BlockSchedule`."""
    tile_count: int
    unevenness: float
    """The longest tile's share of a batch-head's work, or 0 if the order of work does not matter."""


class Table(NamedTuple):
    address: Address | Tensor
    rows: int


class _Resident(NamedTuple):
    memory: Tensor
    contents: tuple[Any, ...]
    ready: dict[Hashable, Any]
    """What was handed out, by stream and whatever else it depends on."""


_cache: PlanCache[_Resident] = PlanCache()
pin = _cache.pin


def _resident(make: Callable[..., _Resident], arguments: tuple[Any, ...], stream: Stream) -> _Resident:
    device, _, capturing = stream
    key = arguments, device
    resident = _cache.get(key)
    if resident is None:
        resident = make(*arguments, stream)
        if not capturing:  # A captured upload happens only when its graph is replayed.
            _cache.put(key, resident, resident.memory.nbytes)
    if capturing:
        _cache.pin(resident)
    return resident


def _hand_out(resident: _Resident, stream: Stream, key: Hashable, value: _V) -> _V:
    if stream.handle is not None and not stream.is_capturing:
        resident.memory.record_stream(torch.cuda.current_stream(stream.device))
    if len(resident.ready) >= _MOST_READY:
        resident.ready.clear()
    resident.ready[key] = value
    return value


def schedules(
    tiling: Tiling, encode: Encoder, stream: Stream, batch: int, heads: int, programs: int
) -> list[BlockSchedule]:
    """Return one block schedule per part, ready for `stream`. `programs` is how many run at a time."""
    resident = _resident(_upload_plans, (tiling, encode), stream)
    ready = resident.ready.get((stream, batch, heads))
    if ready is not None:
        return ready
    batch_heads = batch * heads
    ready = [
        BlockSchedule._make(
            (
                *fixed,
                tiles,
                heads,
                tiles * batch_heads,
                min(math.ceil(TAIL_WAVES * programs * unevenness), batch_heads),
                (),
            )
        )
        for fixed, tiles, unevenness in resident.contents
    ]
    return _hand_out(resident, stream, (stream, batch, heads), ready)


def resident_tables(make: Maker, arguments: tuple[Hashable, ...], stream: Stream) -> tuple[Table, ...]:
    """Upload and cache the integer arrays that `make` returns for these arguments, ready for `stream`."""
    resident = _resident(_upload_made, (make, arguments), stream)
    return resident.ready.get(stream) or _hand_out(resident, stream, stream, resident.contents)


def _upload(tables: list[np.ndarray], stream: Stream) -> _Resident:
    starts = [0, *itertools.accumulate(-(-table.size // _ALIGNMENT) * _ALIGNMENT for table in tables)]
    words = np.zeros(starts[-1], np.int32)
    for table, start in zip(tables, starts, strict=False):
        words[start : start + table.size] = table.ravel()
    memory = to_device(words, stream.device) if stream.is_capturing else upload(words, stream.device)
    placed = (Table(address(memory, start), len(table)) for table, start in zip(tables, starts, strict=False))
    return _Resident(memory, tuple(placed), {})


def _upload_made(make: Maker, arguments: tuple[Hashable, ...], stream: Stream) -> _Resident:
    return _upload(make(*arguments), stream)


def _upload_plans(tiling: Tiling, encode: Encoder, stream: Stream) -> _Resident:
    plans = make_plans(tiling)
    resident = _upload([table for plan in plans for table in tables_of(plan, tiling, encode)], stream)
    views = (table.address for table in resident.contents)
    parts = []
    for plan in plans:
        fixed = next(views), next(views), next(views), plan.part.rows, plan.part.columns, tiling.geometry.dilation
        parts.append(_Part(fixed, len(plan.tiles), unevenness_of(plan.tiles, tiling)))
    return resident._replace(contents=tuple(parts))


def unevenness_of(tiles: np.ndarray, tiling: Tiling) -> float:
    """Return `_Part.unevenness` for these tiles."""
    boxes = tiles[:, Tile.BOXES]
    uneven = tiling.geometry.is_sequence and boxes[0] > 1.1 * boxes[-1]  # A sequence's tiles go longest first.
    return float(boxes[0] / boxes.sum()) if uneven else 0.0


def tables_of(plan: Plan, tiling: Tiling, encode: Encoder) -> tuple[np.ndarray, ...]:
    """Return a plan's tiles, runs and masks, as kernels read them."""
    masks = []
    for at in range(0, len(plan.masks), _MASKS_AT_ONCE):
        some = plan.masks.take(np.arange(at, min(at + _MASKS_AT_ONCE, len(plan.masks))))
        if tiling.step is not None:
            some = np.pad(some, [(0, 0), (0, tiling.step[0] - some.shape[1]), (0, tiling.step[1] - some.shape[2])])
        masks.append(encode(some))
    return plan.tiles, np.concatenate([plan.runs, np.zeros((LOOKAHEAD, Run.WIDTH), np.int32)]), np.concatenate(masks)
