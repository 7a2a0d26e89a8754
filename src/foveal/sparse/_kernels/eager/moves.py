"""Operations that only move blocks, and their sums in backward."""

from __future__ import annotations

import torch
from torch.types import Number

from ..._index import Matrix, Route, flat_slots
from .blocks import coordinates, sum_dtype, tiled

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _raw(matrix: Matrix) -> Matrix:
    """PyTorch cannot index or fill all dtypes, such as float8 and uint16, but can their bits."""
    data = matrix.data
    return matrix if data.is_complex() else Matrix(data.resolve_neg().view(_INTEGERS[data.itemsize]), matrix.index)


def move(out: Matrix, source: Matrix, fill: Number) -> None:
    """The elements of `source` at those of `out`, with `fill` where it has none. At least one is sparse."""
    if fill != 0 or type(fill) is not int:
        fill = _raw(Matrix(torch.full((), fill, dtype=out.data.dtype, device="cpu"))).data.item()
    out, source = _raw(out), _raw(source)
    if source.data.numel() == 0:
        out.data.fill_(fill)
    elif out.index is None:
        tiled(out.data.fill_(fill), source.block)[coordinates(source.tables)] = source.data
    elif source.index is None:
        out.data.copy_(tiled(source.data, out.block)[coordinates(out.index)])
    else:
        size = min(out.block, source.block)
        cuts, source_cuts = out.block // size, source.block // size
        within = torch.arange(cuts, device=out.data.device)
        batch, row, column = (along[:, None, None] for along in coordinates(out.index))
        row, column = row * cuts + within[:, None], column * cuts + within
        places = flat_slots(source.index.slots)[batch, row // source_cuts, column // source_cuts]
        pieces = tiled(source.data, size)[places.clamp_min(0), row % source_cuts, column % source_cuts]
        tiled(out.data, size).copy_(pieces.masked_fill_(places[..., None, None] < 0, fill))


def take(out: Matrix, source: Matrix, route: Route) -> None:
    """Both are plain lists of blocks."""
    out, source = _raw(out), _raw(source)
    if len(source.data):
        torch.index_select(source.data, 0, route.sources.clamp_min(0), out=out.data)
    out.data.masked_fill_(route.sources[:, None, None] < 0, 0)


def pool(out: Matrix, taken: Matrix, route: Route) -> None:
    """For each source, the sum of the blocks that were taken from it."""
    dtype = sum_dtype(out.data.dtype)
    sums = out.data.new_zeros((len(out.data) + 1, *out.data.shape[1:]), dtype=dtype)
    out.data.copy_(sums.index_add_(0, route.sources + 1, taken.data.to(dtype))[1:])
