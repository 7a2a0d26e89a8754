"""`foveal.plot`. Only `figure` and `panels` import Matplotlib."""

from __future__ import annotations

import importlib
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._core.ops.checks import checked_pattern
from .._core.patterns import Pattern
from .._core.patterns.checks import integer, token_shape
from .._core.patterns.on_grid import OnGrid
from .._core.patterns.prepared import Prepared
from .geometry_scene import GeometryScene
from .names import name_of
from .rule_scene import RuleScene
from .scene import Scene

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_TOKENS = 1 << 24  # One query's keys take a byte for each token.
_MOST_TESTED_TOKENS = 1 << 21  # Where pairs are tested one by one.


def plot(pattern: Pattern | None, shape: int | Sequence[int], query: int | Sequence[int] | None = None) -> Figure:
    """Draw a pattern's mask, the boxes that a GPU kernel visits, and the keys of one query.

    Args:
        pattern: as for `attention`. Batch entry 0 and head 0 are drawn.
        shape: the one to three token axes, of queries and keys alike.
        query: a token's row-major number, or its coordinates. Defaults to the central token. For one on the grid of
            an `OnGrid`, boxes and keys are drawn on that grid.

    Returns:
        A Matplotlib figure that pyplot does not know of. A notebook displays it, and `savefig` writes it.

    Raises:
        ValueError, TypeError: an argument is wrong.
        ImportError: Matplotlib is not installed.
    """
    checked, sizes = checked_pattern(pattern), token_shape("shape", shape)
    if not 1 <= math.prod(sizes) <= _MOST_TOKENS:
        raise ValueError(f"shape must hold from 1 to {_MOST_TOKENS:,} tokens, got {shape!r}")
    if not checked._has_geometry and math.prod(sizes) > _MOST_TESTED_TOKENS:
        raise ValueError(
            f"shape must hold at most {_MOST_TESTED_TOKENS:,} tokens for {name_of(checked)}, whose pairs are tested "
            f"one by one, got {shape!r}"
        )
    checked._check(sizes, sizes)
    coordinates = _check_query(query, sizes)
    try:
        importlib.import_module("matplotlib")
    except ImportError as error:
        raise ImportError("foveal.plot needs Matplotlib: pip install 'foveal[plot]'", name="matplotlib") from error
    from .figure import draw

    grid = checked.pattern if isinstance(checked, Prepared) else checked
    if not isinstance(grid, OnGrid) or (query is not None and not 0 <= coordinates[0] - grid.start < grid._cells):
        return draw(_make_scene(checked, sizes, coordinates), name_of(checked))
    place = _check_query(None if query is None else coordinates[0] - grid.start, grid.shape)
    scene = _make_scene(grid.pattern, grid.shape, place)
    scene.first, scene.others = grid.start, sizes[0] - grid._cells
    return draw(scene, name_of(checked), RuleScene(checked, sizes, (grid.start + scene.number,)))


def _make_scene(pattern: Pattern, shape: tuple[int, ...], query: tuple[int, ...]) -> Scene:
    if pattern._has_geometry:
        return GeometryScene(pattern._geometry(shape, shape), shape, query)
    return RuleScene(pattern, shape, query)


def _check_query(query: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Check the `query` argument of `plot`, and return its coordinates."""
    if query is None:
        return tuple(size // 2 for size in shape)
    if isinstance(query, (tuple, list)):
        coordinates = tuple(integer("each coordinate of query", item, 0) for item in query)
        if len(coordinates) != len(shape) or any(c >= size for c, size in zip(coordinates, shape, strict=True)):
            raise ValueError(f"query must have one coordinate per axis, within the shape {shape}, got {query!r}")
        return coordinates
    number = integer("query", query, 0)
    if number >= math.prod(shape):
        raise ValueError(f"query must be below {math.prod(shape)}, the tokens of the shape {shape}, got {number}")
    return tuple(int(c) for c in np.unravel_index(number, shape))
