"""What a pattern without a `Geometry` tells the planner: a tree of tests on pairs, without the data that they read."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from .axis_window import AxisWindow
from .geometry import RANK, Band, Geometry, Part, Triple, padded

NUMBER = RANK
"""A token has four *coordinates*: its place on each axis, and then its number."""

CELL = 128
"""Queries and keys along a side of a cell of bits."""


class Sequences(NamedTuple):
    """Where a call's tensors hold the offsets or lengths of its sequences."""

    is_packed: bool
    query: int | None
    key: int


class Reach(NamedTuple):
    """Of a query, to either side of its own place. None is unbounded."""

    left: int | None
    right: int | None
    to_end: bool


@dataclass(frozen=True)
class Stretch:
    """A *span* test: each query sees an interval of one coordinate of the keys, and neither end ever falls.

    Here it is the key numbers of the query's sequence that lie within every reach, and within the prefix.
    """

    sequences: Sequences | None
    reaches: tuple[Reach, ...] = ()
    prefix: int | None = None
    formulas: tuple[Any, ...] = ()
    """`Interval` patterns whose `_bounds` narrow it further."""
    coordinate = NUMBER
    dilation = 1


@dataclass(frozen=True)
class Neighbors:
    """The span of a neighborhood on one axis. Dilated, it has gaps, and its ends may fall by less than two of them."""

    coordinate: int
    window: AxisWindow

    @property
    def size(self) -> int:
        return self.window.size

    @property
    def dilation(self) -> int:
        return self.window.dilation


Span = Stretch | Neighbors
Block = tuple[int, ...]
"""Its size along each coordinate, or 0 where it has no ends."""


@dataclass(frozen=True)
class Grid:
    """A test that looks up a pair's blocks in a `[batch or 1, heads or 1, query blocks, key blocks]` table."""

    place: int
    """Of its tensor among the call's."""
    planes: tuple[int, int]
    query_block: Block
    key_block: Block
    listed: int | None = None
    """If the tensor lists key blocks instead, how many for each query block."""
    cells: int | None = None
    """If the table numbers cells of bits, which are the next tensor, how many there are. Cell 0 shows nothing, and
    cell 1 everything."""
    is_computed: bool = False
    """Whether a function of query numbers, key numbers and planes stands in the tensor's place."""


@dataclass(frozen=True)
class Join:
    is_union: bool
    parts: tuple[Node, ...]


Node = Span | Grid | Join


def leaves(node: Node) -> Iterator[Span | Grid]:
    if isinstance(node, Join):
        for part in node.parts:
            yield from leaves(part)
    else:
        yield node


def block_counts(block: Block, shape: Triple) -> tuple[int, ...]:
    """Along each coordinate. Blocks are numbered row-major over them."""
    return tuple(-(-extent // size) if size else 1 for size, extent in zip(block, extents(shape), strict=True))


def extents(shape: Triple) -> tuple[int, ...]:
    return *shape, math.prod(shape)


@dataclass(frozen=True)
class Rule:
    root: Node
    query_shape: Triple
    key_shape: Triple
    """That of a sequence, on a side whose axes no test looks at."""
    sequences: Sequences | None
    """Those that the whole pattern lies within."""
    neighbors: tuple[Neighbors, ...]
    """The axes of the first neighborhood that the whole pattern lies within, if there is one."""

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.root, self.query_shape, self.key_shape))

    @functools.cached_property
    def spans(self) -> tuple[Span, ...]:
        return tuple(dict.fromkeys(leaf for leaf in leaves(self.root) if not isinstance(leaf, Grid)))

    @functools.cached_property
    def grids(self) -> tuple[Grid, ...]:
        return tuple(leaf for leaf in leaves(self.root) if isinstance(leaf, Grid))

    @functools.cached_property
    def has_lengths(self) -> bool:
        return any(isinstance(s, Stretch) and s.sequences is not None and not s.sequences.is_packed for s in self.spans)

    @functools.cached_property
    def by_batch(self) -> bool:
        """Whether it may differ between batch entries. A *plane* is a batch entry and head that it tells apart."""
        return self.has_lengths or any(grid.planes[0] > 1 for grid in self.grids)

    @functools.cached_property
    def by_head(self) -> bool:
        return any(grid.planes[1] > 1 for grid in self.grids)

    @property
    def has_padding(self) -> bool:
        """Whether tokens past some lengths may hold anything."""
        return self.sequences is not None and not self.sequences.is_packed

    @functools.cached_property
    def geometry(self) -> Geometry:
        """Of all pairs."""
        return Geometry(
            self.query_shape, self.key_shape, (Part(tuple(map(Band.whole, self.query_shape, self.key_shape))),)
        )


def make_rule(root: Node, query_shape: tuple[int, ...], key_shape: tuple[int, ...]) -> Rule:
    uses_axes = [False, False]
    for leaf in leaves(root):
        if isinstance(leaf, Grid):
            uses_axes = [uses_axes[0] or any(leaf.query_block[:-1]), uses_axes[1] or any(leaf.key_block[:-1])]
        elif isinstance(leaf, Neighbors):
            uses_axes = [True, True]
    queries, keys = (
        padded(shape if used else (math.prod(shape),), 1)
        for shape, used in zip((query_shape, key_shape), uses_axes, strict=True)
    )
    outermost = root.parts if isinstance(root, Join) and not root.is_union else (root,)
    sequences = next((part.sequences for part in outermost if isinstance(part, Stretch)), None)
    neighbors = tuple(part for part in outermost if isinstance(part, Neighbors))[: len(query_shape)]
    return Rule(root, queries, keys, sequences, neighbors)
