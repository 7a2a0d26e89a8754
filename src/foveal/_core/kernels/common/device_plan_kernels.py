"""The three kernels that make a plan from a rule.

`find` judges each tile's boxes by their corners, and lists those that may hold something. `mask` works out the unsure
ones pair by pair. `arrange` drops those that were empty after all, and writes the tiles and runs. Room in the lists is
drawn from counters, so where an entry lies varies from call to call, but a tile's order of boxes does not.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...._runtime import Buffer
from ...planning import device_plan as listing
from ...planning.plan import Run, Tile
from .block_schedule import opaque
from .rule import Tests, coordinates, evaluate, judge, origin_of

_CHUNK, _HIDDEN, _FIXED = (tl.constexpr(n) for n in (listing.CHUNK, listing.HIDDEN, listing.FIXED_MASKS))
_TILE_WIDTH, _RUN_WIDTH = tl.constexpr(int(Tile.WIDTH)), tl.constexpr(int(Run.WIDTH))
_ORIGIN, _FIRST_RUN, _MASKED_RUNS, _RUNS, _BOXES = (
    tl.constexpr(int(column)) for column in (Tile.ORIGIN, Tile.FIRST_RUN, Tile.MASKED_RUNS, Tile.RUNS, Tile.BOXES)
)
_RUN_ORIGIN, _RUN_LENGTH, _RUN_MASK = (tl.constexpr(int(column)) for column in (Run.ORIGIN, Run.LENGTH, Run.MASK))
_EMPTY, _MIXED, _FULL = (tl.constexpr(verdict) for verdict in range(3))


class Lists(NamedTuple):
    """All start as zeros."""

    counters: tl.tensor
    """Two int64, for found runs and unsure boxes."""
    headers: tl.tensor
    """Per tile: its first found run, how many it has, and their boxes."""
    found: tl.tensor
    """Per run: its first box, then its mask, or minus its end if it is full."""
    unsure: tl.tensor
    """A plane, tile and box each."""
    verdicts: tl.tensor
    most_found: int
    most_unsure: int


class Form(NamedTuple):
    """Flags are 0 or 1."""

    tiles: int
    """Of a plane."""
    joins: int
    hides_padding: int
    sorts: int
    skips_padding: int
    """Whether a box that would reach past its batch entry's keys is moved back to end with them, so that kernels
    never read the padding. It may then start before the first key."""
    in_order: int
    """Whether full boxes count as masked, so that all come in the order of their columns. Padding changes which are
    full, and their order would change the bits of a sum."""
    key_lengths: Buffer


@triton.jit
def _sides(tests: Tests, cfg: tl.constexpr) -> tuple:
    """Return the side of the rows and that of the columns."""
    if cfg.rows_are_keys:
        sides = tests.keys, tests.queries
    else:
        sides = tests.queries, tests.keys
    return sides


@triton.jit
def _ragged(side: tl.tuple, box: tl.tensor) -> tl.tensor:
    origin, bits = origin_of(side, box), box * 0
    for axis in tl.static_range(3):
        bits += (origin[axis] > side.shape[axis] - side.box[axis]).to(tl.int32) << axis
    return bits


@triton.jit
def _chunk(tests: Tests, form: Form, plane: tl.tensor, tile: tl.tensor, start: tl.tensor, cfg: tl.constexpr) -> tuple:
    """Judge a chunk of a tile's boxes.

    Return the boxes, which may hold something, which are unsure, their tags, and where runs start and end.
    """
    rows, columns = _sides(tests, cfg)
    within, count = tl.arange(0, _CHUNK), columns.counts[0] * columns.counts[1] * columns.counts[2]
    box = tl.minimum(start + within, count - 1)
    if cfg.rows_are_keys:
        some, every = judge(tests, plane, box, tile + 0 * box, cfg)
    else:
        some, every = judge(tests, plane, tile + 0 * box, box, cfg)
    some &= start + within < count
    edge = _ragged(rows, tile) * 8 * form.hides_padding + _ragged(columns, box)
    full = some & every & (edge == 0)
    joins = full.to(tl.int32) * form.joins
    follows = (joins * tl.gather(joins, tl.maximum(within - 1, 0), 0) != 0) & (within > 0)
    leads = (joins * tl.gather(joins, tl.minimum(within + 1, _CHUNK - 1), 0) != 0) & (within < _CHUNK - 1)
    return box, some, some & ~every, tl.where(full, -1 - box, edge), some & ~follows, some & ~leads


@triton.jit
def _count(flags: tl.tensor) -> tl.tensor:
    return tl.sum(flags.to(tl.int32))


@triton.jit
def _places(first: tl.tensor, flags: tl.tensor) -> tl.tensor:
    return first + (tl.cumsum(flags.to(tl.int32), 0) - 1)


@triton.jit
def _list(chunk: tl.tuple, lists: Lists, plane: tl.tensor, tile: tl.tensor, run: tl.tensor, slot: tl.tensor) -> None:
    box, _some, unsure, tag, starts, ends = chunk
    at, slots = lists.found + 2 * _places(run, starts), _places(slot, unsure)
    tl.store(at, box, starts)
    tl.store(at + 1, tl.where(unsure, slots.to(tl.int32) + _FIXED, tag), ends)
    tl.store(lists.unsure + 3 * slots, plane + 0 * box, unsure)
    tl.store(lists.unsure + 3 * slots + 1, tile + 0 * box, unsure)
    tl.store(lists.unsure + 3 * slots + 2, box, unsure)


@triton.jit
def find_kernel(tests: Tests, form: Form, lists: Lists, cfg: tl.constexpr) -> None:
    """List a tile's runs and unsure boxes. A tile that finds no room lists nothing, so with no room it only counts."""
    plane, tile, columns = tl.program_id(0) // form.tiles, tl.program_id(0) % form.tiles, _sides(tests, cfg)[1]
    count = columns.counts[0] * columns.counts[1] * columns.counts[2]
    first = _chunk(tests, form, plane, tile, 0, cfg)  # Often the only one, and so not judged twice.
    first_runs, first_unsures = _count(first[4]), _count(first[2])
    runs, unsures, boxes = first_runs, first_unsures, _count(first[1])
    for start in range(_CHUNK, count, _CHUNK):
        chunk = _chunk(tests, form, plane, tile, start, cfg)
        runs, unsures, boxes = runs + _count(chunk[4]), unsures + _count(chunk[2]), boxes + _count(chunk[1])
    run = tl.atomic_add(lists.counters, tl.maximum(runs, 1).to(tl.int64), sem="relaxed")
    slot = tl.atomic_add(lists.counters + 1, unsures.to(tl.int64), sem="relaxed")
    header = lists.headers + 3 * tl.program_id(0).to(tl.int64)
    if (run + tl.maximum(runs, 1) <= lists.most_found) & (slot + unsures <= lists.most_unsure):
        tl.store(header, run.to(tl.int32))
        tl.store(header + 1, runs)
        tl.store(header + 2, boxes)
        _list(first, lists, plane, tile, run, slot)
        run, slot = run + first_runs, slot + first_unsures
        for start in range(_CHUNK, count, _CHUNK):
            later = _chunk(tests, form, plane, tile, start, cfg)
            _list(later, lists, plane, tile, run, slot)
            run, slot = run + _count(later[4]), slot + _count(later[2])
    else:
        tl.store(header, lists.most_found)


@triton.jit
def _without_padding(z: tl.tensor, tests: Tests, form: Form, plane: tl.tensor) -> tl.tensor:
    length = tl.load(form.key_lengths + plane // tests.heads, form.skips_padding != 0, 0)
    return tl.where(form.skips_padding != 0, tl.minimum(z, length - tests.keys.box[2]), z)


@triton.jit
def _edge_origin(side: tl.tuple, ragged: tl.tensor) -> tuple:
    """Return the origin of a box that is cut off on just these axes."""
    x = tl.where(ragged & 1 != 0, side.counts[0] - 1, -1) * side.box[0]
    y = tl.where(ragged & 2 != 0, side.counts[1] - 1, -1) * side.box[1]
    return x, y, tl.where(ragged & 4 != 0, side.counts[2] - 1, -1) * side.box[2]


@triton.jit
def _tokens(side: tl.tuple, origin: tl.tuple, indices: tl.tensor, cfg: tl.constexpr) -> tuple:
    """Return the places of a box's tokens, and whether they lie before the ends of the axes."""
    indices = opaque(indices, cfg.ptx)
    x = origin[0] + (indices >> side.bits[1] + side.bits[2])
    y, z = origin[1] + (indices >> side.bits[2] & side.box[1] - 1), origin[2] + (indices & side.box[2] - 1)
    return x, y, z, (x < side.shape[0]) & (y < side.shape[1]) & (z < side.shape[2])


@triton.jit
def _store_strip(visible: tl.tensor, at: tl.tensor, first_row: tl.tensor, cfg: tl.constexpr) -> None:
    rows, columns = first_row + tl.arange(0, cfg.strip)[:, None], opaque(tl.arange(0, cfg.columns), cfg.ptx)[None, :]
    if cfg.interleaved:
        bits = visible << (columns // 8 * 2 + columns % 2)
        words = tl.sum(tl.sum(bits.reshape(cfg.strip, cfg.columns // 8, 4, 2), 3), 1)
        tl.store(at + rows * 4 + tl.arange(0, 4)[None, :], words)
    else:
        WORDS: tl.constexpr = (cfg.columns + 31) // 32
        words = tl.sum((visible << columns % 32).reshape(cfg.strip, WORDS, cfg.columns // WORDS), 2)
        tl.store(at + rows + tl.arange(0, WORDS)[None, :] * cfg.rows, words)


@triton.jit
def _write_mask(
    tests: Tests, form: Form, plane: tl.tensor, origins: tl.tuple, shown: tl.tuple, at: tl.tensor, cfg: tl.constexpr
) -> tl.tensor:
    """Write a box's mask and return its verdict.

    `shown` is the first column that may show, and whether the rule counts or only padding.
    """
    rows, columns = _sides(tests, cfg)
    cx, cy, cz, is_shown = _tokens(columns, origins[1], tl.arange(0, cfg.columns), cfg)
    is_shown &= cz >= shown[0]
    column, total = coordinates(columns, cx, cy, cz), tl.zeros([cfg.strip, cfg.columns], tl.int32)
    for first in range(0, cfg.rows, cfg.strip):
        x, y, z, is_inside = _tokens(rows, origins[0], first + tl.arange(0, cfg.strip), cfg)
        visible = ((is_inside | (form.hides_padding == 0))[:, None] & is_shown[None, :]).to(tl.int32)
        if shown[1]:
            if cfg.rows_are_keys:
                visible &= evaluate(tests, plane, column, coordinates(rows, x, y, z), cfg).T
            else:
                visible &= evaluate(tests, plane, coordinates(rows, x, y, z), column, cfg)
        _store_strip(visible, at, first, cfg)
        total += visible
    pairs = tl.sum(tl.sum(total, 1), 0)
    return tl.where(pairs == 0, _EMPTY, tl.where(pairs == cfg.rows * cfg.columns, _FULL, _MIXED))


@triton.jit
def _last_ragged(side: tl.tuple) -> tl.tensor:
    return _ragged(side, side.counts[0] * side.counts[1] * side.counts[2] - 1)


@triton.jit
def mask_kernel(
    tests: Tests, form: Form, lists: Lists, masks: tl.tensor, programs: tl.tensor, cfg: tl.constexpr
) -> None:
    """Write the masks of the unsure boxes.

    If `cfg.repeats`, a list of `most_found` boxes serves each plane in turn, until there are `most_unsure` masks.
    """
    rows, columns = _sides(tests, cfg)
    if cfg.repeats:
        count = lists.most_unsure
    else:
        count = tl.minimum(tl.load(lists.counters + 1), lists.most_unsure).to(tl.int32)
    possible = _last_ragged(rows) * 8 * form.hides_padding + _last_ragged(columns) + _HIDDEN
    for number in range(tl.program_id(0), count + _FIXED, programs):
        mask = tl.cast(number, tl.int32)
        slot, is_listed = mask.to(tl.int64) - _FIXED, mask >= _FIXED
        if cfg.repeats:
            entry, plane = (
                lists.unsure + 3 * (slot % lists.most_found),
                tl.maximum(mask - _FIXED, 0) // lists.most_found,
            )
        else:
            entry = lists.unsure + 3 * slot
            plane = tl.load(entry, is_listed, 0)
        if is_listed:
            row, column = origin_of(rows, tl.load(entry + 1)), origin_of(columns, tl.load(entry + 2))
            least, column = column[2], (column[0], column[1], _without_padding(column[2], tests, form, plane))
        else:
            row, column = _edge_origin(rows, mask >> 3), _edge_origin(columns, mask)
            least = tl.where(mask == _HIDDEN, 0, column[2])
        if is_listed | (mask & possible == mask):
            at = masks + mask.to(tl.int64) * cfg.words
            verdict = _write_mask(tests, form, plane, (row, column), (least, is_listed), at, cfg)
            if not cfg.repeats:
                tl.store(lists.verdicts + slot, verdict, is_listed)


@triton.jit
def _found(lists: Lists, form: Form, first: tl.tensor, start: tl.tensor, count: tl.tensor) -> tuple:
    """Load a chunk of a tile's runs: their first boxes and tags, and which are masked and full."""
    number = start + tl.arange(0, _CHUNK)
    at, is_real = lists.found + 2 * (first + number), number < count
    box, tag = tl.load(at, is_real, 0), tl.load(at + 1, is_real, 0)
    verdict = tl.load(lists.verdicts + (tag - _FIXED), tag >= _FIXED, _MIXED)
    is_full = (tag < 0) | (verdict == _FULL)
    tag, is_full = tl.where((tag < 0) & (form.in_order != 0), 0, tag), is_full & (form.in_order == 0)
    return box, tag, is_real & ~is_full & (verdict != _EMPTY), is_full


@triton.jit
def _store_run(at: tl.tensor, origin: tl.tuple, length: tl.tensor, mask: tl.tensor, wanted: tl.tensor) -> None:
    for axis in tl.static_range(3):
        tl.store(at + _RUN_ORIGIN + axis, origin[axis], wanted)
    tl.store(at + _RUN_LENGTH, length, wanted)
    tl.store(at + _RUN_MASK, mask, wanted)


@triton.jit
def _rank(lists: Lists, form: Form, plane: tl.tensor, tile: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Return a tile's rank, longest first. Among equals, as under a mask, rank as a causal pattern would."""
    weights = lists.headers + 3 * plane.to(tl.int64) * form.tiles + 2
    own, rank = tl.load(weights + 3 * tile), tile * (1 - form.sorts)
    for start in range(0, form.tiles * form.sorts, _CHUNK):
        other = start + tl.arange(0, _CHUNK)
        weight = tl.load(weights + 3 * other, other < form.tiles, -1)
        rank += _count((weight > own) | ((weight == own) & (other < tile if cfg.rows_are_keys else other > tile)))
    return rank


@triton.jit
def arrange_kernel(
    tests: Tests, form: Form, lists: Lists, tiles: tl.tensor, runs: tl.tensor, cfg: tl.constexpr
) -> None:
    plane, tile = tl.program_id(0) // form.tiles, tl.program_id(0) % form.tiles
    rows, columns = _sides(tests, cfg)
    header = lists.headers + 3 * tl.program_id(0).to(tl.int64)
    first, count, masked = tl.load(header).to(tl.int64), tl.load(header + 1), 0 * tile
    for start in range(0, count, _CHUNK):
        masked += _count(_found(lists, form, first, start, count)[2])

    next_masked, next_full, boxes = first, first + masked, masked
    for start in range(0, count, _CHUNK):
        box, tag, is_masked, is_full = _found(lists, form, first, start, count)
        x, y, z = origin_of(columns, box)
        origin = (x, y, tl.where(tag >= _FIXED, _without_padding(z, tests, form, plane), z))
        at = runs + tl.where(is_full, _places(next_full, is_full), _places(next_masked, is_masked)) * _RUN_WIDTH
        length = tl.where(tag < 0, 0 - tag - box, 1)
        _store_run(at, origin, length, tl.where(is_full, 0, tag), is_masked | is_full)
        next_masked, next_full = next_masked + _count(is_masked), next_full + _count(is_full)
        boxes += tl.sum(tl.where(is_full, length, 0))
    # A tile that sees nothing still gets one box, past the last column, so that no kernel has an empty loop.
    _store_run(runs + first * _RUN_WIDTH, (0, 0, columns.counts[2] * columns.box[2]), 1, _HIDDEN, boxes == 0)

    at = tiles + (plane.to(tl.int64) * form.tiles + _rank(lists, form, plane, tile, cfg)) * _TILE_WIDTH
    corner = origin_of(rows, tile)
    for axis in tl.static_range(6):  # Then the residues.
        tl.store(at + _ORIGIN + axis, corner[axis % 3] * (axis < 3))
    tl.store(at + _FIRST_RUN, first.to(tl.int32))
    tl.store(at + _MASKED_RUNS, tl.where(boxes == 0, 1, masked))
    tl.store(at + _RUNS, tl.maximum(next_full - first, 1).to(tl.int32))
    tl.store(at + _BOXES, tl.maximum(boxes, 1))
