"""`BlockChoice`: what the kernels that choose an `Adaptive`'s blocks need to know."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..patterns.geometry import Triple, padded
from .selected import box_counts

SHARE_BITS = 40
"""Shares and weights are integers with this many bits after the point, so that their sums have no order."""
WEIGHT_BITS = 30
"""The same for the weight of one token under `mass`, relative to the heaviest."""
LARGEST_PRODUCT = 2.0**126
"""A product beyond this in size, or a NaN, counts as this. The difference of two is then finite."""
EMPTY, SHARED = -1, -2
"""A block's *owner* is the number of the sequence that its tokens belong to, or one of these for none or several."""


class Blocking(NamedTuple):
    """How the queries or the keys fall into blocks. Runs of numbered tokens are boxes on a single axis."""

    tokens: Triple
    block: Triple
    counts: Triple

    @staticmethod
    def of(tokens: tuple[int, ...], block: tuple[int, ...]) -> Blocking:
        shape = padded(tokens if len(block) > 1 else (math.prod(tokens),), 1)
        box = tuple(min(size, 1 << (n - 1).bit_length()) for size, n in zip(padded(block, 1), shape, strict=True))
        return Blocking(shape, box, box_counts(shape, box))

    @property
    def blocks(self) -> int:
        return math.prod(self.counts)


class BlockChoice(NamedTuple):
    """A query block takes its sequence's key blocks by falling product, until their weights reach a share of all."""

    queries: Blocking
    keys: Blocking
    share: int
    """Rounded down, so that a tenth of 30 blocks is 3."""
    by_mass: bool
    """Whether a block weighs `exp(scale * product)` for each of its tokens. Otherwise it weighs 1."""
    scale: float
    """If it is negative, products change sign."""
