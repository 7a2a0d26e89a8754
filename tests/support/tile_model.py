"""The meta-operations as NumPy indexing on an array of positions, and random chains of them."""

import math
from typing import NamedTuple

import numpy as np
from hypothesis import HealthCheck, reject, settings
from hypothesis import strategies as st


def seeded(examples):
    checks = list(HealthCheck)
    return settings(max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=checks)


class Call(NamedTuple):
    level: int
    name: str
    arguments: tuple


def arranged(tensor, chain):
    for level, name, arguments in chain:
        tensor = _on_level(tensor, level, name, arguments)
    return tensor


def _on_level(tensor, level, name, arguments):
    if level == 0:
        return getattr(tensor, name)(*arguments)
    tensor.dtype = _on_level(tensor.dtype, level - 1, name, arguments)
    return tensor


def level_shapes(tensor):
    return [tensor.shape, *(level_shapes(tensor.dtype) if hasattr(tensor.dtype, "shape") else ())]


class Model:
    """Holds each element's position in the root, or -1. The array's axes are those of all levels, outermost first."""

    def __init__(self, shape, chain=()):
        self.positions, self.ranks = np.arange(math.prod(shape)).reshape(shape), [len(shape)]
        for self.level, name, arguments in chain:
            self.first, ndim, count = sum(self.ranks[: self.level]), self.positions.ndim, len(self.ranks)
            self.shape = self.shapes[self.level]
            getattr(self, name)(*arguments)
            if len(self.ranks) == count:
                self.ranks[self.level] += self.positions.ndim - ndim
            if self.positions.size > 20_000:
                reject()

    @property
    def shapes(self):
        ends = np.cumsum(self.ranks)
        return [self.positions.shape[end - rank : end] for end, rank in zip(ends, self.ranks, strict=True)]

    def _take(self, dim, indices):
        """An index outside `[0, size)` gives -1."""
        axis, indices = self.first + dim, np.asarray(indices, np.int64)
        size = self.positions.shape[axis]
        border = np.full((*self.positions.shape[:axis], 1, *self.positions.shape[axis + 1 :]), -1)
        extended = np.concatenate([self.positions, border], axis)
        self.positions = np.asarray(extended.take(np.where((indices >= 0) & (indices < size), indices, size), axis))

    def _order(self, dims):
        rest = range(self.first + len(dims), self.positions.ndim)
        self.positions = self.positions.transpose([*range(self.first), *(self.first + dim for dim in dims), *rest])

    def tile(self, widths, strides, dilation, floor_mode):
        rank = len(self.shape)
        for dim, size in reversed(list(enumerate(self.shape))):
            width = size if widths[dim] == -1 else widths[dim]
            if width == 0:
                reject()
            stride = width if strides is None or strides[dim] == -1 else strides[dim]
            spacing = 1 if dilation is None else dilation[dim]
            count = (math.floor if floor_mode else math.ceil)((size - spacing * (width - 1) - 1) / stride) + 1
            self._take(dim, np.arange(count)[:, None] * stride + np.arange(width) * spacing)
        self._order([*range(0, 2 * rank, 2), *range(1, 2 * rank, 2)])
        self.ranks.insert(self.level, rank)

    def expand(self, shape):
        for dim, size in enumerate(shape):
            if size != -1:
                self._take(dim, np.zeros(size))

    def squeeze(self, dims):
        for dim in sorted(np.atleast_1d(dims) % len(self.shape), reverse=True):
            self._take(dim, 0)

    def unsqueeze(self, dim):
        self.positions = np.expand_dims(self.positions, self.first + dim % (len(self.shape) + 1))

    def permute(self, dims):
        self._order([dim % len(dims) for dim in dims])

    def flatten(self, start, end):
        merged, whole = range(self.first, self.first + len(self.shape))[start:end], self.positions.shape
        shape = *whole[: merged.start], math.prod(self.shape[start:end]), *whole[merged.stop :]
        self.positions = self.positions.reshape(shape)

    def ravel(self):
        self.ranks[self.level :] = [sum(self.ranks[self.level :])]

    def pad(self, pairs):
        for dim, (before, after) in enumerate(pairs):
            self._take(dim, np.arange(-before, self.shape[dim] + after))

    def __getitem__(self, key):
        entries = [*key] if ... in key else [*key, ...]
        at, used = entries.index(...), sum(entry not in (None, ...) for entry in entries)
        entries[at : at + 1] = [slice(None)] * (len(self.shape) - used)
        dim = 0
        for entry in entries:
            if entry is None:
                self.positions = np.expand_dims(self.positions, self.first + dim)
            else:
                self._take(dim, _unclamped(entry, self.positions.shape[self.first + dim]))
            dim += not isinstance(entry, int)


def _unclamped(entry, size):
    if isinstance(entry, int):
        return entry + size if entry < 0 else entry
    step = entry.step or 1
    first, past = (0, size) if step > 0 else (size - 1, -1)
    start = first if entry.start is None else _unclamped(entry.start, size)
    return np.arange(start, past if entry.stop is None else _unclamped(entry.stop, size), step)


def _each(rank, *values):
    return st.tuples(*[st.sampled_from(values)] * rank)


def _draw_arguments(draw, name, rank):
    """With the rank that results. The arguments suit any sizes."""

    def either_end(dim, count=rank):
        return dim - count * draw(st.booleans())

    match name:
        case "tile":
            strides, dilation = st.none() | _each(rank, -1, 1, 2, 3), st.none() | _each(rank, 1, 1, 2)
            return (draw(_each(rank, 2, 1, 3, 4, -1)), draw(strides), draw(dilation), draw(st.booleans())), rank
        case "expand":
            return (draw(_each(rank, -1, -1, -1, 1, 2, 3)),), rank
        case "squeeze":
            dims = tuple(map(either_end, draw(st.lists(st.integers(0, rank - 1), min_size=1, max_size=2, unique=True))))
            return (dims[0] if len(dims) == 1 else dims,), rank - len(dims)
        case "unsqueeze":
            return (draw(st.integers(-rank - 1, rank)),), rank + 1
        case "permute":
            return (tuple(map(either_end, draw(st.permutations(range(rank))))),), rank
        case "flatten":
            start = draw(st.integers(0, rank - 1))
            end = draw(st.sampled_from(range(rank, start, -1)))
            start_dim = None if start == 0 and draw(st.booleans()) else either_end(start)
            end_dim = draw(st.sampled_from([None, rank])) if end == rank else either_end(end)
            return (start_dim, end_dim), rank - (end - start) + 1
        case "pad":
            return (draw(st.tuples(*[_each(2, 0, 0, 1, 2)] * rank)),), rank
    bound = st.sampled_from([None, None, None, 0, 1, 2, 5, -1, -2, -5])
    slices = st.builds(slice, bound, bound, st.sampled_from([None, 1, 2, 3, -1, -2]))
    slices = slices.filter(lambda entry: len(range(4)[entry]))  # Empty results would crowd out the rest.
    key = draw(st.lists(st.one_of(slices, slices, st.integers(-2, 2)), max_size=rank))
    for extra in None, ...:
        if draw(st.booleans()):
            key.insert(draw(st.integers(0, len(key))), extra)
    return (tuple(key),), rank + key.count(None) - sum(isinstance(entry, int) for entry in key)


IN_PLACE = "pad", "__getitem__", "flatten", "permute", "expand", "squeeze", "unsqueeze"
"""Those that keep the number of levels."""
ALL = "tile", "tile", "tile", "ravel", *IN_PLACE


def draw_chain(draw, ranks, length, names=ALL):
    """Keeps `ranks`, the levels' ranks, up to date."""
    chain = []
    for _ in range(length):
        level, name = draw(st.integers(0, len(ranks) - 1)), draw(st.sampled_from(names))
        if name == "ravel":
            ranks[level:] = [sum(ranks[level:])]
            chain.append(Call(level, name, ()))
            continue
        if name == "tile" and sum(ranks) + ranks[level] > 8:
            name = "flatten"
        if name in ("squeeze", "flatten") and not ranks[level]:
            name = "unsqueeze"
        arguments, ranks[level] = _draw_arguments(draw, name, ranks[level])
        if name == "tile":
            ranks.insert(level, ranks[level])
        chain.append(Call(level, name, arguments))
    return chain


def with_symbols(chain, new_symbol):
    """The same chain with `new_symbol(value)` for the sizes, strides and paddings in it."""

    def replaced(value):
        if isinstance(value, tuple):
            return tuple(map(replaced, value))
        return new_symbol(value) if type(value) is int and value >= 0 else value

    sized = "tile", "expand", "pad"
    return [call._replace(arguments=replaced(call.arguments)) if call.name in sized else call for call in chain]
