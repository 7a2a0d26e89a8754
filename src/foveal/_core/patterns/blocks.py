"""`Blocks` and `Mask`: patterns that look pairs up in a tensor."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .base import Call, Lowering, Pattern, Shape
from .cells import Cells
from .checkpoints import may_be_in_checkpoint
from .checks import check_broadcast, check_device, check_held, integer
from .geometry import RANK, padded
from .registry import register_pattern
from .rules import Block, Grid, Node, Sequences

BlockShape = int | Sequence[int]
_WHOLE: Block = (0,) * (RANK + 1)


def check_block_shape(name: str, value: Any) -> int | tuple[int, ...]:
    if not isinstance(value, (tuple, list)):
        return integer(name, value, 1)
    if not 1 <= len(value) <= RANK:
        raise ValueError(f"{name} must be a number of tokens, or a size for each of 1 to {RANK} axes, got {value!r}")
    return tuple([integer(name, size, 1) for size in value])


def count_blocks(name: str, block: Any, tokens: Shape) -> int:
    """Return how many blocks of this shape cover the tokens."""
    if not isinstance(block, tuple):
        return (math.prod(tokens) + block - 1) // block
    if len(block) != len(tokens):
        raise ValueError(f"{name}={block} has {len(block)} axes, but the token shape is {tokens}")
    return math.prod([(length + size - 1) // size for length, size in zip(tokens, block, strict=True)])


def _make_block(block: Any, tokens: Shape, count: int) -> Block:
    """Convert a block shape to a rule's `Block`. `count` is the table's length on this side, and 1 broadcasts."""
    if count == 1:
        return _WHOLE
    if isinstance(block, tuple) and len(block) > 1:
        return *padded(tuple(map(min, block, tokens)), 0), 0
    return *_WHOLE[1:], min(block[0] if isinstance(block, tuple) else block, math.prod(tokens))


def unexpanded(tensor: Tensor) -> Tensor:
    """Undo `expand`: return a view in which each axis with stride 0 has length 1."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def _as_table(tensor: Tensor) -> Tensor:
    """Return a view with four axes, none of them expanded."""
    return unexpanded(tensor if tensor.ndim == 4 else tensor[(None,) * (4 - tensor.ndim)])


def _hold_table(tensor: Tensor, held: list[Tensor], *options: Hashable) -> Hashable:
    """Return an outline, and add the table to `held`. A checkpoint must see the pattern itself: see `recomputing`."""
    if type(tensor) is not Tensor or may_be_in_checkpoint():
        return None
    held.append(table := _as_table(tensor))
    return *options, tensor.shape, table.shape, tensor.device


@register_pattern("layout", "indices")
@dataclass(frozen=True, eq=False, init=False)
class Blocks(Pattern):
    """Queries see the blocks of keys that a bool `layout` sets for their own block.

    `layout` broadcasts to `[batch, heads, query blocks, key blocks]`. A block is a run of that many numbered tokens, or
    for a tuple a box over the token axes. Blocks are numbered row-major, and may be cut off at the edges.
    `key_block_shape` defaults to `block_shape`.
    """

    layout: Tensor | None
    indices: Tensor | None
    """Exactly one of `layout` and `indices` is None."""
    block_shape: BlockShape
    key_block_shape: BlockShape | None

    def __init__(self, layout: Tensor, block_shape: BlockShape, *, key_block_shape: BlockShape | None = None) -> None:
        self._fill(layout, False, block_shape, key_block_shape)

    def _fill(self, table: Tensor, listed: bool, block_shape: BlockShape, key_block_shape: BlockShape | None) -> None:
        """Check the arguments and set the fields, for both constructors."""
        name = "indices" if listed else "layout"
        check_held(name, table, (torch.int32, torch.int64) if listed else (torch.bool,))
        if table.ndim > 4 or (listed and table.ndim == 0):
            last = "k" if listed else "key blocks"
            raise ValueError(
                f"{name} must broadcast to [batch, heads, query blocks, {last}], got shape {tuple(table.shape)}"
            )
        keys = None if key_block_shape is None else check_block_shape("key_block_shape", key_block_shape)
        object.__setattr__(self, "layout", None if listed else table)
        object.__setattr__(self, "indices", table if listed else None)
        object.__setattr__(self, "block_shape", check_block_shape("block_shape", block_shape))
        object.__setattr__(self, "key_block_shape", keys)

    @classmethod
    def from_indices(
        cls, indices: Tensor, block_shape: BlockShape, *, key_block_shape: BlockShape | None = None
    ) -> Blocks:
        """Make the pattern from the key blocks listed in `[batch, heads, query blocks, k]`, as `topk` gives them.

        The leading axes broadcast. Repeats count once, and -1 pads a list. Other entries must be in range.
        """
        blocks = object.__new__(cls)
        blocks._fill(indices, True, block_shape, key_block_shape)
        return blocks

    @property
    def _key_block(self) -> BlockShape:
        return self.block_shape if self.key_block_shape is None else self.key_block_shape

    def _count_both_sides(self, queries: Shape, keys: Shape) -> tuple[int, int]:
        """Return the number of query blocks and of key blocks."""
        name = "block_shape" if self.key_block_shape is None else "key_block_shape"
        return count_blocks("block_shape", self.block_shape, queries), count_blocks(name, self._key_block, keys)

    def _check(self, queries: Shape, keys: Shape) -> None:
        self._count_both_sides(queries, keys)

    def _check_tensors(self, call: Call) -> None:
        (table,), (rows, columns) = self._tensors(), self._count_both_sides(call.queries, call.keys)
        name, last = ("layout", "key blocks") if self.indices is None else ("indices", "k")
        full = call.batch, call.heads, rows, columns if self.indices is None else table.shape[-1]
        check_broadcast(name, tuple(table.shape), f"[batch, heads, query blocks, {last}]", full)
        check_device(name, table, call.device)

    def _check_values(self, call: Call) -> None:
        if self.indices is None or self.indices.numel() == 0:
            return
        blocks = self._count_both_sides(call.queries, call.keys)[1]
        for entry in map(int, unexpanded(self.indices).aminmax()):
            if not -1 <= entry < blocks:
                raise ValueError(f"indices must number one of the {blocks} key blocks, or be -1 to pad, got {entry}")

    def _node(self, lowering: Lowering, sequences: Sequences | None) -> Node:
        table, call = _as_table(self._tensors()[0]), lowering.call
        batch, heads, rows, columns = table.shape
        listed = None if self.indices is None else columns
        key_block = _make_block(
            self._key_block, call.keys, columns if listed is None else self._count_both_sides(*call[2:4])[1]
        )
        return Grid(
            lowering.add(table), (batch, heads), _make_block(self.block_shape, call.queries, rows), key_block, listed
        )

    def _outline(self, held: list[Tensor]) -> Hashable:
        return _hold_table(self._tensors()[0], held, Blocks, *self._numbers())

    def _snapshot(self, call: Call) -> Pattern:
        return self._from_numbers(self._numbers(), _as_table(self._tensors()[0]).clone())

    def _tensors(self) -> list[Tensor]:
        return [tensor for tensor in (self.layout, self.indices) if tensor is not None]

    def _numbers(self) -> list[int]:
        """Return whether it lists indices, then for each block shape its rank (0 for a run) and its sizes."""
        numbers = [0 if self.indices is None else 1]
        for block in (self.block_shape, self.key_block_shape):
            if block is not None:
                numbers += [len(block), *block] if isinstance(block, tuple) else [0, block]  # type: ignore[list-item]
        return numbers

    @classmethod
    def _from_numbers(cls, numbers: Sequence[int], *tensors: Tensor) -> Pattern:
        shapes: list[Any] = []
        at = 1
        while at < len(numbers):
            axes = numbers[at]
            shapes.append(tuple(numbers[at + 1 : at + 1 + axes]) if axes else numbers[at + 1])
            at += 1 + max(axes, 1)
        make: Any = cls.from_indices if numbers[0] else cls
        return make(tensors[0], shapes[0], key_block_shape=shapes[1] if len(shapes) > 1 else None)


@register_pattern("visible")
@dataclass(frozen=True, eq=False)
class Mask(Pattern):
    """Query `i` sees key `j` where a bool tensor that broadcasts to `[batch, heads, queries, keys]` is true."""

    visible: Tensor

    def __post_init__(self) -> None:
        check_held("visible", self.visible, (torch.bool,), "; pass an additive mask as bias")
        if self.visible.ndim > 4:
            raise ValueError(
                f"visible must broadcast to [batch, heads, queries, keys], got shape {tuple(self.visible.shape)}"
            )

    def _check_tensors(self, call: Call) -> None:
        full = call.batch, call.heads, math.prod(call.queries), math.prod(call.keys)
        check_broadcast("Mask's visible", tuple(self.visible.shape), "[batch, heads, queries, keys]", full)
        check_device("Mask's visible", self.visible, call.device)

    def _node(self, lowering: Lowering, sequences: Sequences | None) -> Node:
        table, call = _as_table(self.visible), lowering.call
        batch, heads, rows, columns = table.shape
        return Grid(
            lowering.add(table), (batch, heads), _make_block(1, call.queries, rows), _make_block(1, call.keys, columns)
        )

    def _outline(self, held: list[Tensor]) -> Hashable:
        return _hold_table(self.visible, held, Mask)

    def _snapshot(self, call: Call) -> Pattern:
        table = _as_table(self.visible)
        if min(table.shape[2:]) <= 1:
            return Mask(table.clone())
        return Cells._of(lambda rows, columns: table[:, :, rows[:, None], columns], call)

    def _tensors(self) -> list[Tensor]:
        return [self.visible]
