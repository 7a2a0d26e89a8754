"""`Adaptive`: block-sparse attention whose blocks each call chooses. `ops/adaptive.py` makes that choice."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from .base import Lowering, Pattern, Shape
from .blocks import Blocks, BlockShape, check_block_shape, count_blocks
from .joins import Joined, list_members, sequences_in
from .neighborhood import Neighborhood
from .on_grid import OnGrid
from .registry import register_pattern, register_pytree
from .rules import Grid, Node, Sequences
from .sequence import Causal, Window
from .varlen import Varlen
from .windowed import on_each_axis

_NUMBERS: Any = (float, int, numbers.Real)


@register_pytree()
@dataclass(frozen=True)
class Adaptive(Pattern):
    """Each block of queries sees the key blocks whose mean has the highest product with its own, in each head.

    It sees the share `keep` of them, rounded up, or the fewest whose estimated softmax weight reaches `mass`. Each call
    chooses anew, and no gradient flows through the choice. `block_shape` is as for `Blocks`.
    """

    block_shape: BlockShape
    _: KW_ONLY
    keep: float | None = None
    mass: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "block_shape", check_block_shape("block_shape", self.block_shape))
        if (self.keep is None) == (self.mass is None):
            raise ValueError(f"Adaptive takes exactly one of keep and mass, got keep={self.keep} and mass={self.mass}")
        name = "keep" if self.mass is None else "mass"
        share = getattr(self, name)
        if isinstance(share, bool) or not isinstance(share, _NUMBERS):
            raise TypeError(f"{name} must be a number, got {type(share).__name__}")
        if not 0 < share <= 1:
            raise ValueError(f"{name} must be a share above 0 and at most 1, got {share}")
        object.__setattr__(self, name, share if torch.compiler.is_compiling() else float(share))

    def _check(self, queries: Shape, keys: Shape) -> None:
        count_blocks("block_shape", self.block_shape, queries)
        count_blocks("block_shape", self.block_shape, keys)

    def _node(self, lowering: Lowering, sequences: Sequences | None) -> Node:
        raise ValueError(
            f"{self!r} has no blocks until it sees a query and a key: take foveal.prepare(pattern, query, key)"
        )


class ChosenGrid(Grid):
    """The grid of `Chosen`. Its table serves one call, so it is planned for the least time and not the least memory."""


@register_pattern("layout", "indices")
class Chosen(Blocks):
    """The blocks that an `Adaptive` has chosen for one call."""

    def _node(self, lowering: Lowering, sequences: Sequences | None) -> Node:
        return ChosenGrid(**vars(super()._node(lowering, sequences)))


def _is_causal(pattern: Pattern) -> bool:
    if isinstance(pattern, Neighborhood):
        return True in on_each_axis(pattern.causal, 1)
    return isinstance(pattern, Causal) or (isinstance(pattern, Window) and pattern.right == 0)


def _list_leaves(pattern: Pattern) -> list[Pattern]:
    """Return the members, and in place of an `OnGrid` those of its pattern."""
    leaves = []
    for member in list_members(pattern):
        leaves += _list_leaves(member.pattern) if isinstance(member, OnGrid) else [member]
    return leaves


def is_adaptive(pattern: Pattern) -> bool:
    """Return whether the pattern is or holds an `Adaptive`. Raise if it also holds a causal one."""
    members = _list_leaves(pattern)
    if not any([isinstance(member, Adaptive) for member in members]):  # noqa: C419
        return False
    for member in members:
        if _is_causal(member):
            raise ValueError(
                f"Adaptive cannot be joined with the causal {member!r}: a block's choice depends on its later tokens"
            )
    return True


def replace_adaptive(
    pattern: Pattern, choose: Callable[[Adaptive | OnGrid, Varlen | None], Pattern], around: tuple[Varlen, ...] = ()
) -> Pattern:
    """Replace each `Adaptive` and `OnGrid` by what `choose` gives for it and for the sequences that it lies within."""
    if isinstance(pattern, Joined):
        own = sequences_in(pattern)
        around = around if own is None else (*around, own)
        return type(pattern)(tuple([replace_adaptive(part, choose, around) for part in pattern.parts]))
    if not isinstance(pattern, (Adaptive, OnGrid)):
        return pattern
    if len(around) > 1:
        raise ValueError(f"Adaptive chooses within at most one Packed or Lengths, got {len(around)} around it")
    return choose(pattern, around[0] if around else None)
