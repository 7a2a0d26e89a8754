"""`Scene`: the data that a figure shows, for one pattern and one query."""

from __future__ import annotations

import abc
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._core.patterns.geometry import RANK, Indices, Triple, padded
from .density import Density

GPU_BOX = 128
_FEWEST_BOXES = 8, 32  # For a sequence and for a map. Small shapes get smaller boxes than a GPU's to reach these.


class Boxes(NamedTuple):
    """Pairs of a query box and a key box. Corners are `[pairs, axes]`; a sequence has its numbers on the last axis."""

    query_corner: Indices
    key_corner: Indices
    is_masked: NDArray[np.bool_]


class Scene(abc.ABC):
    """A pattern's mask and plan around one query. Subclasses compute them from a geometry or from a rule."""

    query_box: Triple
    key_box: Triple
    pairs_wanted: int
    pairs_computed: int
    dilation: Triple = (1,) * RANK
    """The distance between neighbouring tokens of a box, on each axis."""
    is_estimated = False
    """Whether the counts of pairs come from a sample."""
    has_planes = False
    """Whether other batch entries or heads may look different."""
    first = others = 0
    """For a grid among other tokens: the number of its first token, and how many others there are."""

    def __init__(
        self, shape: tuple[int, ...], query: tuple[int, ...], is_sequence: bool, gpu_box: int = GPU_BOX
    ) -> None:
        self.shape, self.query, self.is_sequence, self.gpu_box = shape, query, is_sequence, gpu_box
        self.tokens = math.prod(shape)
        self.number = int(np.ravel_multi_index(query, shape))
        most = max(self.tokens // _FEWEST_BOXES[not is_sequence], 2)
        self.box_tokens = min(1 << most.bit_length() - 1, gpu_box)

    def corner(self, box: Triple) -> Indices:
        """Return the first token's coordinates in the box of this shape that holds the query."""
        place = np.array(padded((self.number,) if self.is_sequence else self.query, 0))
        return place - place // self.dilation % box * self.dilation

    @abc.abstractmethod
    def density(self, tokens: range, cell: int) -> Density:
        """Return the fraction of visible pairs among these tokens, in squares of `cell` by `cell`."""

    @abc.abstractmethod
    def keys(self, box: Triple = (1,) * RANK) -> NDArray[np.bool_]:
        """Return bools in the tokens' shape for the keys seen by any query in the query's box of this shape."""

    @abc.abstractmethod
    def boxes(self, among: range | None = None) -> Boxes:
        """Return the boxes that the query's own box visits.

        In a sequence, `among` asks for all boxes of the query's residue class that meet those queries and keys.
        """
