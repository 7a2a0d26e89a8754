"""`Tokens`: gather the tokens of several tiles from a tensor, and scatter their results back."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

_SHORTEST_VECTOR = 16


@dataclass(frozen=True)
class Tokens:
    """The same number of tokens for each of several tiles. Padding repeats a real token."""

    tiles: int
    numbers: Tensor | slice
    real: Tensor | None = None
    """The indices of the tokens that are not padding, or None if there is no padding."""
    entries: Tensor | None = None
    """The batch entry of each tile. If None, every entry has all the tiles."""
    stride: int = 0
    """With `entries`, the tokens of a batch entry. `numbers` then run on from one entry to the next."""

    @functools.cached_property
    def length(self) -> int:
        """Tokens per tile."""
        numbers = self.numbers
        return (numbers.stop - numbers.start if isinstance(numbers, slice) else len(numbers)) // self.tiles

    @property
    def _is_one_run(self) -> bool:
        """Whether it is a single slice of each entry. Such steps are many, so they get by on the fewest views."""
        return self.tiles == 1 and self.entries is None and isinstance(self.numbers, slice)

    def take(self, tiles: slice) -> Tokens:
        """Return the tokens of these tiles."""
        if tiles.stop - tiles.start == self.tiles:
            return self
        start, stop, numbers, real = tiles.start * self.length, tiles.stop * self.length, self.numbers, self.real
        if real is not None:
            first, end = torch.searchsorted(real, real.new_tensor([start, stop])).tolist()
            real = None if end - first == stop - start else real[first:end] - start
        part = slice(numbers.start + start, numbers.start + stop) if isinstance(numbers, slice) else numbers[start:stop]
        entries = None if self.entries is None else self.entries[tiles]
        return Tokens(tiles.stop - tiles.start, part, real, entries, self.stride)

    def listed(self, device: torch.device) -> Tensor:
        """Return the token numbers within their batch entries, as a `[tiles, tokens of a tile]` tensor."""
        numbers = self.numbers
        if isinstance(numbers, slice):
            numbers = torch.arange(numbers.start, numbers.stop, device=device)
        numbers = numbers.view(self.tiles, self.length)
        return numbers if self.entries is None else numbers.sub(self.entries[:, None], alpha=self.stride)

    def padding(self) -> Tensor | None:
        """Return `[tiles, tokens of a tile]` bools that mark the padding, or None if there is none."""
        if self.real is None:
            return None
        everything = self.real.new_ones(self.tiles * self.length, dtype=torch.bool)
        return everything.index_fill_(0, self.real, False).view(self.tiles, -1)

    def gather(self, source: Tensor, dtype: torch.dtype, by_head: bool = False) -> Tensor:
        """Gather `[batch, tokens, heads, dim]` into `[batch * tiles or tiles, heads, tokens of a tile, dim]`.

        `by_head` prefers a contiguous result. That is slower to gather, but saves a batched product from making its own
        copy.
        """
        if self._is_one_run and not (by_head and len(source) > 1):
            return source[:, self.numbers].transpose(1, 2).to(dtype)
        if self.entries is not None and source.stride(0) != self.stride * source.stride(1):
            return self._gather_from_entries(source, by_head).to(dtype)
        source = self._fold(source)
        by_head = by_head and len(source) * self.tiles > 1  # A product takes one tile's heads as they lie.
        is_plain = not by_head and source.is_contiguous() and torch.get_num_threads() == 1  # A look-up gains nothing.
        if isinstance(self.numbers, Tensor) and not is_plain and self.length and _is_table(source):
            return _look_up(source, self.numbers.view(self.tiles, -1), None, by_head).to(dtype)
        if isinstance(self.numbers, Tensor) and source.is_contiguous():  # Otherwise it would copy all of `source`.
            taken = source.index_select(1, self.numbers)
        else:
            taken = source[:, self.numbers]
        batch, _, heads, dim = taken.shape
        taken = taken.reshape(batch * self.tiles, self.length, heads, dim).transpose(1, 2)
        if by_head and heads > 1 and taken.stride(0) != heads * taken.stride(1):
            return taken.to(dtype, memory_format=torch.contiguous_format, copy=True)
        return taken.to(dtype)

    def _gather_from_entries(self, source: Tensor, by_head: bool) -> Tensor:
        """Gather from a tensor whose batch entries do not lie end to end."""
        assert self.entries is not None
        numbers = self.listed(source.device)
        if self.length and _is_table(source):
            return _look_up(source, numbers, self.entries, by_head)
        return source[self.entries[:, None], numbers].transpose(1, 2)

    def write(self, target: Tensor, values: Tensor) -> None:
        """Scatter `values`, shaped as `gather` returns them, into `target`. Padding is skipped."""
        target, numbers = self._fold(target), self.numbers
        if isinstance(numbers, slice):
            Tensor.copy_(*self._line_up(target[:, numbers], values))
            return
        values = self._split(values).to(target.dtype).flatten(1, 2)
        if self.real is not None:
            numbers, values = numbers.index_select(0, self.real), values.index_select(1, self.real)
        target, values = _widen_elements(target, values)
        target.index_copy_(1, numbers, values)

    def fill(self, target: Tensor, value: float) -> None:
        """Set these tokens of `target` to `value`."""
        if isinstance(self.numbers, slice):
            self._fold(target)[:, self.numbers] = value
        else:
            self._fold(target).index_fill_(1, self.numbers, value)

    def add(self, target: Tensor, values: Tensor) -> None:
        """Add `values`, shaped as `gather` returns them, to `target`. They must be 0 at padding."""
        target = self._fold(target)
        if isinstance(self.numbers, slice):
            Tensor.add_(*self._line_up(target[:, self.numbers], values))
            return
        # One batch entry at a time: PyTorch is several times faster along the first axis.
        for entry, part in zip(target, self._split(values).flatten(1, 2), strict=True):
            entry.index_add_(0, self.numbers, part)

    def _fold(self, tensor: Tensor) -> Tensor:
        """View `tensor` as `numbers` count its tokens: as a batch of 1, if tiles have their own entries."""
        return tensor if self.entries is None else tensor.view(1, len(tensor) * self.stride, *tensor.shape[2:])

    def _line_up(self, tokens: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """View its slice of a target, and gathered values, in one shape."""
        if self.tiles == 1:
            return tokens, values.transpose(1, 2)
        batch, _, heads, dim = tokens.shape
        return tokens.view(batch, self.tiles, self.length, heads, dim), self._split(values)

    def _split(self, values: Tensor) -> Tensor:
        """View gathered values as `[batch, tiles, tokens of a tile, heads, dim]`."""
        stacked, heads, tokens, dim = values.shape
        return values.view(stacked // self.tiles, self.tiles, heads, tokens, dim).transpose(2, 3)


def _widen_elements(*tensors: Tensor) -> tuple[Tensor, ...]:
    """View CPU tensors as elements of 16 bytes, if all allow it. PyTorch scatters one element at a time."""
    for tensor in tensors:
        steps = *tensor.stride()[:-1], tensor.shape[-1], tensor.storage_offset()
        if not tensor.is_cpu or tensor.stride(-1) != 1 or math.gcd(*steps) * tensor.itemsize % 16:
            return tensors
    return tuple(tensor.view(torch.complex128) for tensor in tensors)


def _is_table(source: Tensor) -> bool:
    """Return whether the vectors are rows of one contiguous matrix on a CPU, and long enough to copy one by one."""
    dim, (*strides, step) = source.shape[-1], source.stride()
    is_long = source.is_cpu and dim >= _SHORTEST_VECTOR and source.numel() > 0
    return is_long and step == 1 and not any(stride % dim for stride in strides)


def _look_up(source: Tensor, numbers: Tensor, entries: Tensor | None, by_head: bool) -> Tensor:
    """Do `Tokens.gather` by selecting that matrix's rows, which PyTorch copies whole and on all threads."""
    (batch, tokens, heads, dim), strides, length = source.shape, source.stride(), numbers.shape[1]
    is_joined = not by_head and strides[2] == dim and not any(stride % (heads * dim) for stride in strides[:2])
    width = heads * dim if is_joined else dim
    per_entry, per_token, per_head = (stride // width for stride in strides[:3])
    places = numbers if per_token == 1 else numbers * per_token
    if entries is not None:
        places = places.add(entries[:, None], alpha=per_entry)
    elif batch > 1:
        places = places.add(torch.arange(batch, device="cpu").view(-1, 1, 1), alpha=per_entry)
    if not is_joined:
        within = torch.arange(heads, device="cpu") * per_head
        places = places[..., None, :] + within[:, None] if by_head else places[..., None] + within
    last = (batch - 1) * per_entry + (tokens - 1) * per_token + (0 if is_joined else (heads - 1) * per_head)
    taken = source.as_strided((last + 1, width), (width, 1)).index_select(0, places.flatten())
    return taken.view(-1, heads, length, dim) if by_head else taken.view(-1, length, heads, dim).transpose(1, 2)
