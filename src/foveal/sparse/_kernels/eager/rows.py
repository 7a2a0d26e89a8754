"""Operations along the rows of a sparse matrix. A number for each row is a dense `[batch, rows]` tensor."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._index import Matrix
from .blocks import cells, sum_dtype


def _lines(matrix: Matrix) -> Tensor:
    return cells(matrix.tables) // max(matrix.tables.slots.shape[-1], 1)


def _sums(data: Tensor, lines: Tensor, matrix: Matrix) -> Tensor:
    """`[lines, block size]`"""
    own = data.sum(-1, dtype=sum_dtype(data.dtype))
    return own.new_zeros(len(matrix.tables.starts) - 1, matrix.block).index_add_(0, lines, own)


def _maxima(lines: Tensor, matrix: Matrix) -> Tensor:
    own = matrix.data.amax(-1).to(sum_dtype(matrix.data.dtype))
    lowest = own.new_full((len(matrix.tables.starts) - 1, matrix.block), -torch.inf)
    return lowest.scatter_reduce_(0, lines[:, None].expand_as(own), own, "amax")


def row_sum(out: Matrix, source: Matrix) -> None:
    out.data.copy_(_sums(source.data, _lines(source), source).view_as(out.data))


def row_max(out: Matrix, source: Matrix) -> None:
    out.data.copy_(_maxima(_lines(source), source).view_as(out.data))


def outer(out: Matrix, values: Tensor | None, rows: Tensor | None, columns: Tensor | None) -> None:
    """The sum of those that are given. `rows` and `columns` are `[batch, length]`."""
    terms = [] if values is None else [values]
    if rows is not None:
        terms.append(rows.reshape(-1, out.block, 1)[_lines(out)])
    if columns is not None:
        terms.append(columns.reshape(-1, 1, out.block)[_lines(out.mT)])
    if len(terms) == 1:
        out.data.copy_(terms[0])
        return
    torch.add(terms[0], terms[1], out=out.data)
    if len(terms) == 3:
        out.data.add_(terms[2])


def softmax(out: Matrix, source: Matrix) -> None:
    lines = _lines(source)
    row_maxima = _maxima(lines, source)
    weights = (source.data - row_maxima.masked_fill_(row_maxima == -torch.inf, 0)[lines, :, None]).exp_()
    sums = _sums(weights, lines, source)
    out.data.copy_(weights.div_(sums.masked_fill_(sums == 0, 1)[lines, :, None]))


def softmax_backward(out: Matrix, grad: Matrix, weights: Matrix) -> None:
    lines, wide = _lines(out), grad.data.to(sum_dtype(grad.data.dtype))
    out.data.copy_((wide - _sums(wide * weights.data, lines, out)[lines, :, None]).mul_(weights.data))
