"""`Tokens`: gather the tokens of several tiles from a tensor, and scatter their results back."""

from __future__ import annotations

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

    @property
    def length(self) -> int:
        """Tokens per tile."""
        numbers = self.numbers
        return (numbers.stop - numbers.start if isinstance(numbers, slice) else len(numbers)) // self.tiles

    def listed(self, device: torch.device) -> Tensor:
        """Return the token numbers as a `[tiles, tokens of a tile]` tensor."""
        numbers = self.numbers
        if isinstance(numbers, slice):
            numbers = torch.arange(numbers.start, numbers.stop, device=device)
        return numbers.view(self.tiles, -1)

    def padding(self) -> Tensor | None:
        """Return `[tiles, tokens of a tile]` bools that mark the padding, or None if there is none."""
        if self.real is None:
            return None
        everything = self.real.new_ones(self.tiles * self.length, dtype=torch.bool)
        return everything.index_fill_(0, self.real, False).view(self.tiles, -1)

    def gather(self, source: Tensor, dtype: torch.dtype, by_head: bool = False) -> Tensor:
        """Gather `[batch, tokens, heads, dim]` into `[batch * tiles, heads, tokens of a tile, dim]`.

        `by_head` prefers a contiguous result. That is slower to gather, but saves a batched product from making its own
        copy.
        """
        by_head = by_head and len(source) * self.tiles > 1  # A product takes one tile's heads as they lie.
        is_plain = not by_head and source.is_contiguous() and torch.get_num_threads() == 1  # A look-up gains nothing.
        if isinstance(self.numbers, Tensor) and not is_plain and _is_table(source):
            return _look_up(source, self.numbers.view(self.tiles, -1), by_head).to(dtype)
        if isinstance(self.numbers, Tensor) and source.is_contiguous():  # Otherwise it would copy all of `source`.
            taken = source.index_select(1, self.numbers)
        else:
            taken = source[:, self.numbers]
        batch, tokens, heads, dim = taken.shape
        return taken.to(dtype).reshape(batch * self.tiles, tokens // self.tiles, heads, dim).transpose(1, 2)

    def write(self, target: Tensor, values: Tensor) -> None:
        """Scatter `values`, shaped as `gather` returns them, into `target`. Padding is skipped."""
        values = self._untile(values).to(target.dtype)
        if isinstance(self.numbers, slice):
            target[:, self.numbers] = values
        elif self.real is None:
            target.index_copy_(1, self.numbers, values)
        else:
            target.index_copy_(1, self.numbers[self.real], values.index_select(1, self.real))

    def add(self, target: Tensor, values: Tensor) -> None:
        """Add `values`, shaped as `gather` returns them, to `target`. They must be 0 at padding."""
        if isinstance(self.numbers, slice):
            target[:, self.numbers] += self._untile(values)
        else:
            # One batch entry at a time: PyTorch is several times faster along the first axis.
            for entry, part in zip(target, self._untile(values), strict=True):
                entry.index_add_(0, self.numbers, part)

    def _untile(self, values: Tensor) -> Tensor:
        stacked, heads, tokens, dim = values.shape
        return values.transpose(1, 2).reshape(stacked // self.tiles, self.tiles * tokens, heads, dim)


def _is_table(source: Tensor) -> bool:
    """Return whether the vectors are rows of one contiguous matrix on a CPU, and long enough to copy one by one."""
    dim, (*strides, step) = source.shape[-1], source.stride()
    is_long = source.is_cpu and dim >= _SHORTEST_VECTOR and source.numel() > 0
    return is_long and step == 1 and not any(stride % dim for stride in strides)


def _look_up(source: Tensor, numbers: Tensor, by_head: bool) -> Tensor:
    """Do `Tokens.gather` by selecting that matrix's rows, which PyTorch copies whole and on all threads."""
    (batch, tokens, heads, dim), strides, length = source.shape, source.stride(), numbers.shape[1]
    is_joined = not by_head and strides[2] == dim and not any(stride % (heads * dim) for stride in strides[:2])
    width = heads * dim if is_joined else dim
    per_entry, per_token, per_head = (stride // width for stride in strides[:3])
    places = numbers if per_token == 1 else numbers * per_token
    if batch > 1:
        places = places.add(torch.arange(batch, device="cpu").view(-1, 1, 1), alpha=per_entry)
    if not is_joined:
        within = torch.arange(heads, device="cpu") * per_head
        places = places[..., None, :] + within[:, None] if by_head else places[..., None] + within
    last = (batch - 1) * per_entry + (tokens - 1) * per_token + (0 if is_joined else (heads - 1) * per_head)
    taken = source.as_strided((last + 1, width), (width, 1)).index_select(0, places.flatten())
    return taken.view(-1, heads, length, dim) if by_head else taken.view(-1, length, heads, dim).transpose(1, 2)
