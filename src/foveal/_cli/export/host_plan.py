"""The plan of a rule that holds no tensors, listed on the host. A normal call lists it on the device."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from ..._core.kernels.common.device_tables import LOOKAHEAD, Encoder
from ..._core.patterns.geometry import RANK, Triple
from ..._core.patterns.selection import Selection
from ..._core.planning.device_plan import has_long_runs
from ..._core.planning.plan import Run, Tile, Tiling
from ..._core.planning.selected import box_counts

_BOXES_AT_ONCE = 256
_PLANE = slice(None), slice(None)

_Mask = NDArray[np.bool_]


def _tokens(origins: np.ndarray, box: Triple, shape: Triple) -> tuple[np.ndarray, _Mask]:
    """`[boxes, tokens]`: their numbers, where padding repeats the nearest token, and which are not padding."""
    places = origins[:, None] + np.indices(box).reshape(RANK, -1).T
    return np.ravel_multi_index(tuple(places.transpose(2, 0, 1)), shape, mode="clip"), (places < shape).all(2)


def _boxes(selection: Selection, tiling: Tiling, origin: Triple) -> Iterator[tuple[Triple, _Mask | None]]:
    """The boxes of which a tile sees anything, each with its mask unless it is full."""
    rule, box = selection.rule, tiling.column_box
    queries = torch.from_numpy(_tokens(np.array([origin]), tiling.row_box, rule.query_shape)[0][0])
    places, counts = (
        np.unravel_index(selection.reach(_PLANE, queries).numpy(), rule.key_shape),
        box_counts(rule.key_shape, box),
    )
    met = np.unique(np.ravel_multi_index([place // side for place, side in zip(places, box, strict=True)], counts))
    for start in range(0, len(met), _BOXES_AT_ONCE):
        origins = np.column_stack(np.unravel_index(met[start : start + _BOXES_AT_ONCE], counts)) * box
        keys, is_real = _tokens(origins, box, rule.key_shape)
        visible = selection.visible(_PLANE, queries, torch.from_numpy(keys.ravel())).numpy()
        masks = visible.reshape(len(queries), *keys.shape) & is_real
        some, every = masks.any(0).any(1), masks.all(0).all(1)
        for number in some.nonzero()[0]:
            yield tuple(origins[number].tolist()), None if every[number] else masks[:, number]


def listed_tables(selection: Selection, tiling: Tiling, encode: Encoder) -> tuple[np.ndarray, ...]:
    """Tiles, runs and masks, as kernels read them."""
    rule, depth, joins = selection.rule, tiling.column_box[-1], has_long_runs(selection.rule)
    numbers: dict[bytes, int] = {}

    def number_of(mask: _Mask) -> int:
        return numbers.setdefault(encode(mask[None]).tobytes(), len(numbers))

    everything = np.ones(tuple(map(math.prod, tiling.boxes)), bool)
    number_of(everything)
    tiles: list[list[int]] = []
    runs: list[list[int]] = []
    for origin in itertools.product(*map(range, (0,) * RANK, rule.query_shape, tiling.row_box)):
        masked: list[list[int]] = []
        full: list[list[int]] = []
        for at, mask in _boxes(selection, tiling, origin):
            if mask is not None:
                masked.append([*at, 1, number_of(mask)])
            elif joins and full and full[-1][RANK - 1] + full[-1][Run.LENGTH] * depth == at[-1]:
                full[-1][Run.LENGTH] += 1
            else:
                full.append([*at, 1, 0])
        if not masked and not full:  # No kernel has an empty loop. This box lies past the last key.
            masked.append([0, 0, -(-rule.key_shape[-1] // depth) * depth, 1, number_of(~everything)])
        own = masked + full
        tiles.append([*origin, 0, 0, 0, len(runs), len(masked), len(own), sum(run[Run.LENGTH] for run in own)])
        runs += own
    if tiling.geometry.is_sequence:
        tiles.sort(key=lambda tile: -tile[Tile.BOXES])
    runs += [[0] * Run.WIDTH] * LOOKAHEAD
    return np.array(tiles, np.int32), np.array(runs, np.int32), np.frombuffer(b"".join(numbers), np.int32)
