"""Data for patterns that hold tensors, and random trees of patterns.

On a GPU each head dim, box shape and set of score options is several kernels to compile, so these tests share a few.
"""

import functools
import math
import operator
from typing import NamedTuple

import torch
from hypothesis import strategies as st

from foveal import Blocks, Causal, Lengths, Mask, Neighborhood, Packed, Partition, Predicate, Prefix, Window

TOKENS = 333
VIDEO = (6, 9, 10)
"""2 by 3 by 3 cubes, cut off on every axis."""
WHOLE_VIDEO = (8, 8, 12)
"""2 by 2 by 3 cubes."""
CUBE = (4, 4, 4)


class Data(NamedTuple):
    """Makes the same tensors for every device."""

    device: str

    def ints(self, *values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def bools(self, *shape, share=0.5):
        return (torch.rand(shape) < share).to(self.device)

    def top(self, k, *shape):
        """`k` different blocks for each row of a layout of this shape."""
        return torch.rand(shape).topk(k).indices.to(self.device)

    def packed(self, *offsets):
        return Packed(self.ints(*offsets))

    def lengths(self, *lengths):
        return Lengths(self.ints(*lengths))


def inputs_for(target, queries=(TOKENS,), keys=None, *, batch=2, heads=4, kv_heads=2, dim=None):
    """With exactly this batch size, which the pattern's tensors depend on. Narrow heads save time on the CPU."""
    dim = dim or (16 if target.device == "cpu" else 64)
    keys = batch, *(queries if keys is None else keys), kv_heads, dim
    return [target.randn(batch, *queries, heads, dim), target.randn(*keys), target.randn(*keys)]


class Sizes(NamedTuple):
    queries: tuple[int, ...]
    keys: tuple[int, ...]
    batch: int
    heads: int
    is_cross: bool
    """Whether the keys have a shape and offsets of their own."""


class Grower:
    """Draws the patterns that are valid for some sizes."""

    def __init__(self, random, sizes, device):
        self.random, self.sizes, self.device = random, sizes, device
        self.generator = torch.Generator().manual_seed(random.randrange(1 << 30))
        self.rows, self.columns = math.prod(sizes.queries), math.prod(sizes.keys)
        self.lookups_left = 64 if device == "cpu" else 1  # A GPU compiles its planner for each number of them.

    def ints(self, values):
        return torch.tensor(values, dtype=self.random.choice([torch.int32, torch.int64]), device=self.device)

    def broadcast(self, *shape):
        return [size if self.random.random() < 0.7 else 1 for size in shape]

    def bools(self, rows, columns):
        shape = self.broadcast(self.sizes.batch, self.sizes.heads, rows, columns)[self.random.choice([0, 0, 1, 2]) :]
        return (torch.rand(shape, generator=self.generator) < self.random.choice([0.1, 0.5, 0.9])).to(self.device)

    def place(self, count):
        return self.random.choice([0, count, *(self.random.randint(0, count) for _ in range(5))])

    def align(self):
        return self.random.choice(["start", "end"] if self.sizes.is_cross else [None, "start", "end"])

    def causal(self):
        return Causal(self.align())

    def window(self):
        left, right = (self.random.choice([None, 0, 1, self.place(self.columns)]) for _ in range(2))
        return Window(left, right, self.align())

    def prefix(self):
        return Prefix(self.place(self.columns // 2 + 1))

    def neighborhood(self):
        axes = []
        for length in self.sizes.queries:
            dilation = self.random.randint(1, min(length, 3))
            size = self.random.randint(1, length // dilation)
            axes.append((size, self.random.randint(1, min(size, 3)), dilation, self.random.random() < 0.3))
        size, stride, dilation, causal = zip(*axes, strict=True)
        return Neighborhood(size, stride=stride, dilation=dilation, causal=causal)

    def block(self, tokens):
        """A block shape, and how many blocks it makes."""
        if self.random.random() < 0.5:
            size = self.random.choice([1, 3, 16, 64, 100])
            return size, -(-math.prod(tokens) // size)
        box = tuple(self.random.randint(1, length + 1) for length in tokens)
        return box, math.prod(-(-length // size) for length, size in zip(tokens, box, strict=True))

    def blocks(self):
        (block, rows), (key_block, columns) = self.block(self.sizes.queries), self.block(self.sizes.keys)
        if not self.sizes.is_cross and self.random.random() < 0.5:
            key_block, columns = None, rows
        if self.random.random() < 0.5:
            return Blocks(self.bools(rows, columns), block, key_block_shape=key_block)
        shape = *self.broadcast(self.sizes.batch, self.sizes.heads), rows, self.random.randint(1, 4)
        indices = torch.randint(-1, columns, shape, generator=self.generator)
        return Blocks.from_indices(self.ints(indices.tolist()), block, key_block_shape=key_block)

    def mask(self):
        return Mask(self.bools(self.rows, self.columns))

    def predicate(self):
        period = self.random.randint(2, 9)
        return Predicate(lambda b, h, i, j: (i + 2 * j + 3 * b + h) % period > 0)

    def numbering(self):
        if self.sizes.batch == 1 and self.random.random() < 0.6:
            count = self.random.randint(1, 5)
            sides = (self.rows, self.columns) if self.sizes.is_cross else (self.rows,)
            return Packed(*(self.ints([0, *sorted(self.place(side) for _ in range(count))]) for side in sides))
        sides = self.random.choice([(self.columns,), (self.columns, self.rows)])
        return Lengths(*(self.ints([self.place(side) for _ in range(self.sizes.batch)]) for side in sides))

    def leaf(self, is_packed):
        if self.lookups_left and self.random.random() < 0.5:
            self.lookups_left -= 1
            return self.random.choice([self.blocks, self.blocks, self.mask, self.predicate])()
        kinds = [self.causal, self.window, self.prefix]
        return self.random.choice(kinds if is_packed or self.sizes.is_cross else [*kinds, self.neighborhood])()

    def intersection(self, depth, is_packed=False):
        parts = [self.numbering()] if self.random.random() < 0.6 else []
        is_packed = is_packed or any(isinstance(part, Packed) for part in parts)
        for _ in range(self.random.randint(1 - len(parts), 2)):
            is_union = depth > 0 and self.random.random() < 0.5
            parts.append(self.union(depth - 1, is_packed) if is_union else self.leaf(is_packed))
        self.random.shuffle(parts)
        return functools.reduce(operator.and_, parts)

    def union(self, depth, is_packed=False):
        parts = [self.intersection(depth, is_packed) for _ in range(2)]
        return functools.reduce(operator.or_, parts)


def random_window(random, keys, may_resample=True):
    """A `Partition`, or a `Neighborhood` with any edges, over keys of this shape. Also the shape of its queries."""
    if random.random() < 0.25:
        return Partition([random.randint(1, 9) for _ in keys], [random.randint(-9, 9) for _ in keys]), keys
    axes = []
    for length in keys:
        edge = random.choice(["shift", "cut", "wrap"])
        queries = random.choice([length, length, random.randint(1, 12)]) if may_resample else length
        steps = [
            step for step in (1, 2, 3) if edge == "cut" or (length % step == 0 if edge == "wrap" else step <= length)
        ]
        dilation = random.choice(steps) if queries == length else 1
        size = random.randint(1, length // dilation + 4 * (edge == "cut"))
        stride = random.choice([1, random.randint(1, size)]) if queries == length else 1
        is_causal = queries == length and edge != "wrap" and random.random() < 0.3
        axes.append((queries, size, stride, dilation, is_causal, edge))
    queries, size, stride, dilation, causal, edge = zip(*axes, strict=True)
    return Neighborhood(size, stride=stride, dilation=dilation, causal=causal, edge=edge), queries


def random_tree(random, device="cpu", ranks=(1, 1, 2, 3)):
    """A pattern of up to five levels, and the sizes that it fits."""

    def tokens():
        rank = random.choice(ranks)
        return tuple(random.randint(1, random.choice({1: [20, 300], 2: [6, 17], 3: [7]}[rank])) for _ in range(rank))

    queries, is_cross = tokens(), random.random() < 0.4
    sizes = Sizes(queries, tokens() if is_cross else queries, random.choice([1, 1, 3]), random.choice([1, 2]), is_cross)
    grower = Grower(random, sizes, device)
    return grower.union(1) if random.random() < 0.25 else grower.intersection(2), sizes


randoms = st.randoms(use_true_random=True)
