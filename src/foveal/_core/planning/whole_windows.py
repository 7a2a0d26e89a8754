"""Plans for patterns that fall apart into small windows, within each of which tokens see only each other.

Swin's windows do, and so do a small map, the residue classes of a wide dilation, and a short sequence. One step then
computes a whole window, and in backward all of its gradients.
"""

from __future__ import annotations

import functools
import itertools
import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..patterns.geometry import RANK, Axis, Geometry, Indices, Triple
from .cuts import ragged
from .plan import Size, Tiling
from .problem import Problem, width_of
from .scoring import TABLE

_FEWEST_TOKENS, _MOST_TOKENS = 9, 64  # Of the largest window. Smaller ones would leave most of a step empty.
_LONGEST_AXIS = 2**18
_MOST_KINDS = 64
_MOST_ENTRIES = 1024  # Of a table, for one head.
_WIDEST = {2: 128, 4: 64}  # Head dims, by the bytes of an element. Registers set them.
_MANY_SEQUENCES = 2048  # Times heads. Fewer keep the tiled kernels, whose plans serve any length.
MOST_WINDOWS = 8
"""Of a job."""


class Job(IntEnum):
    """Columns of the table of jobs. A job is windows of one kind, equally far apart on the last axis."""

    KIND = 0
    ORIGIN = 1  # Three columns: the coordinates of the first window's first token.
    STEP = 4
    WINDOWS = 5
    WIDTH = 6


class _Kind(NamedTuple):
    """The windows on one axis that are alike but for their place."""

    positions: Indices
    """Within the residue class, counted from the first token."""
    visible: NDArray[np.bool_]
    origins: Indices
    """The coordinates of the first tokens."""


def _starts(axis: Axis, rows: int) -> Indices:
    """Return those of the first `rows` positions at which a window starts: no pair reaches across them."""
    places = np.arange(rows)
    low, high = axis.bounds(places)
    return np.flatnonzero(np.append(True, (high[:-1] <= places[1:]) & (low[1:] >= places[1:])))


@functools.lru_cache(maxsize=256)
def _kinds_along(axis: Axis, residues: range, dilation: int) -> tuple[_Kind, ...]:
    """Cut an axis into windows. Return none if one would be too long."""
    if axis.rows > _MOST_TOKENS and (axis.rows > _LONGEST_AXIS or len(_starts(axis, _MOST_TOKENS + 1)) == 1):
        return ()
    starts = _starts(axis, axis.rows)
    lengths = np.diff(starts, append=axis.rows)
    if (longest := int(lengths.max())) > _MOST_TOKENS:
        return ()
    members = np.where(np.arange(longest) < lengths[:, None], starts[:, None] + np.arange(longest), -1)
    if len(starts) > 2 and (joined := lengths[0] + lengths[-1]) <= longest:  # A shift cuts one window in two.
        members[0, lengths[0] : joined] = members[-1, : lengths[-1]]
        members, starts = members[:-1], starts[:-1]
    described = np.stack([members, *axis.bounds(members.clip(0))], 1) - starts[:, None, None]
    shapes, kind_of = np.unique(np.where(members[:, None] < 0, -1, described), axis=0, return_inverse=True)
    kinds = []
    for number, shape in enumerate(shapes[: _MOST_KINDS + 1]):
        positions, low, high = shape[:, shape[0] >= 0]
        origins = starts[kind_of.ravel() == number, None] * dilation + np.array(residues)
        kinds.append(_Kind(positions, (low[:, None] <= positions) & (positions < high[:, None]), origins.ravel()))
    return tuple(kinds)


@functools.lru_cache(maxsize=256)
def _kinds(geometry: Geometry) -> tuple[tuple[_Kind, ...], ...]:
    """Return each kind of window as one kind per axis, or nothing if the geometry has no small whole windows."""
    if geometry.row_shape != geometry.column_shape or geometry.wraps or geometry.is_split:
        return ()
    kinds: list[tuple[_Kind, ...]] = []
    for part in geometry.parts:
        along = list(map(_kinds_along, part.axes, part.residues, geometry.dilation))
        if not 0 < math.prod(map(len, along)) <= _MOST_KINDS - len(kinds):
            return ()
        kinds += itertools.product(*along)
    return tuple(kinds) if _FEWEST_TOKENS <= max(map(_count_tokens, kinds)) <= _MOST_TOKENS else ()


def _count_tokens(kind: tuple[_Kind, ...]) -> int:
    return math.prod(len(each.positions) for each in kind)


def count_slots(geometry: Geometry) -> int:
    """Return the rows and columns of a step."""
    return width_of(max(map(_count_tokens, _kinds(geometry))), 16)


def count_windows(geometry: Geometry) -> int:
    return sum(math.prod(len(each.origins) for each in kind) for kind in _kinds(geometry))


def takes_whole_windows(problem: Problem) -> bool:
    """Return whether the kernel for whole windows serves a problem. Where it can, it is the fastest."""
    scoring, geometry = problem.scoring, problem.geometry
    is_plain = scoring.softcap is None and [term.role for term in scoring.terms] in ([], [TABLE])
    if not is_plain or problem.rule is not None or problem.page_size or problem.is_empty or problem.group > 1:
        return False
    if problem.is_invariant or max(problem.dim, problem.value_dim) > _WIDEST[problem.dtype.itemsize]:
        return False
    if problem.band is not None and (problem.queries > _MOST_TOKENS or problem.batch * problem.heads < _MANY_SEQUENCES):
        return False
    return all(math.prod(term.shape[1:]) <= _MOST_ENTRIES for term in scoring.terms) and bool(_kinds(geometry))


def window_tiling(geometry: Geometry) -> Tiling:
    """Describe the windows for `explain`."""
    kinds, slots = _kinds(geometry), count_slots(geometry)
    box = tuple(len(each.positions) for each in max(kinds, key=_count_tokens))
    windows, nbytes = count_windows(geometry), sum(table.nbytes for table in window_tables(geometry, None))
    return Tiling(geometry, box, box, step=(slots, slots), size=Size(windows, windows, nbytes))


def _jobs_of(number: int, kind: tuple[_Kind, ...]) -> Indices:
    x, y, z = (each.origins for each in kind)
    step = int(z[1] - z[0]) if len(z) > 1 else 0
    breaks = np.flatnonzero(np.diff(z) != step) + 1
    firsts = np.flatnonzero(ragged(np.diff([0, *breaks, len(z)]))[1] % MOST_WINDOWS == 0)
    counts = np.diff(firsts, append=len(z))
    return np.stack(np.broadcast_arrays(number, x[:, None, None], y[:, None], z[firsts], step, counts), -1)


def window_tables(geometry: Geometry, table_window: Triple | None) -> list[Indices]:
    """Return the jobs, the longest first, and three tables by kind. All have -1 for nothing.

    - Tokens, `[kinds, axes, slots]`: each slot's coordinates less the window's origin.
    - Entries, `[kinds, slots, slots]`: each visible pair's place in the table of biases, or 0 without one.
    - Partners, `[kinds, slots, entries]`: the key with which a query has each entry, if there is a table.
    """
    kinds, slots = _kinds(geometry), count_slots(geometry)
    sizes = [2 * size - 1 for size in table_window or ()]
    tokens, entries = (
        np.full((len(kinds), RANK, slots), -1, np.int32),
        np.full((len(kinds), slots, slots), -1, np.int32),
    )
    partners = np.full((len(kinds), slots, math.prod(sizes)), -1, np.int32)
    for number, kind in enumerate(kinds):
        positions = np.array(np.meshgrid(*(each.positions for each in kind), indexing="ij")).reshape(RANK, -1)
        tokens[number, :, : positions.shape[1]] = positions * np.array(geometry.dilation)[:, None]
        queries, keys = np.nonzero(functools.reduce(np.kron, (each.visible for each in kind)))
        if table_window is None:
            entries[number, queries, keys] = 0
            continue
        apart = positions[:, keys] - positions[:, queries] + np.array(table_window)[:, None] - 1
        entries[number, queries, keys] = entry = np.ravel_multi_index(tuple(apart), sizes)
        partners[number, queries, entry] = keys
    jobs = np.concatenate([_jobs_of(*each).reshape(-1, Job.WIDTH) for each in enumerate(kinds)], dtype=np.int32)
    return [jobs[(-jobs[:, Job.WINDOWS]).argsort(kind="stable")], tokens, entries, partners]
