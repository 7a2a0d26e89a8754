"""`ops.misc`: a number for each row or column. As in blksprs, no gradient passes through these."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._runtime import torch_compat
from ...sparse import BlockSparse, Layout
from ...sparse import _autograd as ops
from ...sparse._checks import check_alike, check_dense, check_room, check_same
from .checks import INDICES, block_size, check_flag, check_float, check_output, grid_of
from .operands import Pair, compressed, dense, layout_from, published
from .switches import generation
from .tensor import plain, wrap


def detached(x: Any) -> Any:
    tensor = plain(x)
    return tensor.detach() if isinstance(tensor, Tensor) and tensor.requires_grad else tensor


def _filled_rows(layout: Layout) -> tuple[Layout, Tensor, Tensor]:
    """The layout of one block for each block row that has any, those rows' numbers, and each block's among them."""

    def make() -> tuple[Layout, Tensor, Tensor]:
        rows, cells = Layout(layout.mask.any(-1, keepdim=True)), layout._index[2][:, 0]
        return rows, rows._index[2][:, 0], rows._slots.flatten()[cells // max(layout.shape[-1], 1)]

    return layout._recall("filled rows", make)


def reduced(x: BlockSparse, is_sum: bool, block: int, is_slice: Any, dtype: torch.dtype, fill: float) -> Pair:
    """`block` is the size of the result's blocks, and `fill` what their other columns hold."""
    check_flag("flag_slice_only", is_slice)
    if not (is_sum and x.dtype in INDICES):
        check_float("x", x.values)
    rows, numbers, _ = _filled_rows(x.layout)
    size = x.block_size
    column = (ops.row_sum if is_sum else ops.row_max)(x.values, x._index, size).view(-1, size, 1)
    if torch.compiler.is_compiling() or numbers.shape[0] != column.shape[0]:
        column = column.index_select(0, numbers)
    column = column if block == size else column[:, :block].contiguous()
    column = column if dtype == column.dtype else column.to(dtype)
    return column if is_slice else torch.constant_pad_nd(column, (0, block - 1), fill), published(rows)


def shifted(values: Tensor, layout: Layout, y: Any, join: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    rows, _, owners = _filled_rows(layout)
    terms, block = dense("y", detached(y)), values.shape[-1]
    count, height, width = terms.shape
    if torch.compiler.is_compiling():  # Only the device knows the layout's count.
        torch_compat.check_symbolic(count == rows.count)
    if count != rows.count or height != block or width not in (1, block):
        raise ValueError(
            f"y must have shape {(rows.count, block, 1)} or {(rows.count, block, block)}, with a block for each block "
            f"row in which x has any, got {tuple(terms.shape)}"
        )
    check_same("device", "x", values.device, "y", terms.device)
    if torch.bool in (values.dtype, terms.dtype):
        raise ValueError(f"x and y must be floats or integers, got {values.dtype} and {terms.dtype}")
    result = join(values, (terms if width == 1 else terms[:, :, :1]).index_select(0, owners)).contiguous()
    return result if result.dtype == values.dtype else result.to(values.dtype)


def outer_operands(x: Any, y: Any, given: Any, block: int) -> tuple[Tensor, Tensor, Layout]:
    rows, columns = dense("x", detached(x), 2), dense("y", detached(y), 2)
    layout, (batch, height), (others, width) = layout_from("sparsity_layout_output", given), rows.shape, columns.shape
    check_same("batch size", "x", batch, "y", others)
    check_output("sparsity_layout_output", layout.shape, grid_of("the result", (batch, height, width), block))
    check_dense("x", rows)
    check_dense("y", columns)
    check_alike("x", rows, "y", columns)
    check_same("device", "x", rows.device, "sparsity_layout_output", layout.device)
    return rows, columns, layout


def negated(y: Tensor) -> Tensor:
    if y.dtype == torch.bool:
        raise ValueError("y must hold numbers to be subtracted, got torch.bool")
    return -y


def outer(rows: Tensor, columns: Tensor, layout: Layout, block: int) -> Tensor:
    """`sparse.broadcast_add` would infer the block size, which a layout without rows and columns does not show."""
    check_room(layout._grid, block)
    return ops.outer(None, rows, columns, layout._index, block)


def _marked(result: Pair, is_slice: bool) -> Pair:
    """A slice is no set of square blocks, so 2.6 leaves it a plain tensor."""
    return result if is_slice and generation.is_newest else (wrap(result[0]), result[1])


def _with_rows(x: Any, given: Any, y: Any, size: Any, join: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """The dtypes may differ under autocast, and before 2.6, where the maxima of half-precision rows are float32."""
    source = compressed("x", detached(x), "sparsity_layout_x", given, block_size(size))
    if generation.is_newest and not torch_compat.is_any_autocast_enabled():
        check_same("dtype", "x", source.dtype, "y", dense("y", y).dtype)
    return wrap(shifted(source.values, source.layout, y, join))


def row_wise_sum(x: Tensor, sparsity_layout: Tensor, sparsity_block_size: int, flag_slice_only: bool = False) -> Pair:
    """In column 0 of one block for each block row that has any, or with the flag only that column."""
    block = block_size(sparsity_block_size)
    source = compressed("x", detached(x), "sparsity_layout", sparsity_layout, block)
    return _marked(reduced(source, True, block, flag_slice_only, source.dtype, 0), flag_slice_only)


def row_wise_max(x: Tensor, sparsity_layout: Tensor, sparsity_block_size: int, flag_slice_only: bool = False) -> Pair:
    """Over the present blocks, stored as by `row_wise_sum`.

    2.6 keeps the dtype and pads with -inf. 2.5 gives float32, and pads with the input's lowest finite number.
    """
    block = block_size(sparsity_block_size)
    source = compressed("x", detached(x), "sparsity_layout", sparsity_layout, block)
    check_float("x", source.values)
    dtype = source.dtype if generation.is_newest else torch.promote_types(source.dtype, torch.float32)
    fill = -math.inf if generation.is_newest else torch.finfo(source.dtype).min
    return _marked(reduced(source, False, block, flag_slice_only, dtype, fill), flag_slice_only)


def row_wise_add(x: Tensor, sparsity_layout_x: Tensor, y: Tensor, sparsity_block_size: int) -> Tensor:
    """`y` holds a number for each row, as `row_wise_sum` gives them."""
    return _with_rows(x, sparsity_layout_x, y, sparsity_block_size, torch.add)


def row_wise_sub(x: Tensor, sparsity_layout_x: Tensor, y: Tensor, sparsity_block_size: int) -> Tensor:
    """`y` holds a number for each row, as `row_wise_sum` gives them."""
    return _with_rows(x, sparsity_layout_x, y, sparsity_block_size, torch.sub)


def broadcast_add(x: Tensor, y: Tensor, sparsity_layout_output: Tensor, sparsity_block_size: int) -> Tensor:
    """`x[b, i] + y[b, j]` at the blocks of the layout."""
    block = block_size(sparsity_block_size)
    return wrap(outer(*outer_operands(x, y, sparsity_layout_output, block), block))


def broadcast_sub(x: Tensor, y: Tensor, sparsity_layout_output: Tensor, sparsity_block_size: int) -> Tensor:
    """`x[b, i] - y[b, j]` at the blocks of the layout."""
    block = block_size(sparsity_block_size)
    rows, columns, layout = outer_operands(x, y, sparsity_layout_output, block)
    return wrap(outer(rows, negated(columns), layout, block))
