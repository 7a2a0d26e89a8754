"""A 2-D convolution. Arranged, its windows are the rows of a matrix, so the matrix product's application serves."""

import matmul

from foveal import tile
from foveal.tile import Symbol, Tensor

PADDING = Symbol("padding", constexpr=True, lower_bound=0)


def arrangement(x, filters, out):
    x = x.pad(((0, 0), (0, 0), (PADDING, PADDING), (PADDING, PADDING)))
    windows = x.tile((1, *filters.shape[1:]), strides=(-1, -1, 1, 1)).squeeze(1)
    windows.dtype = windows.dtype.squeeze(0)
    windows = windows.ravel().flatten(end_dim=3).flatten(start_dim=1)
    filters = filters.flatten(start_dim=1).permute((1, 0))
    return matmul.arrangement(windows, filters, out.permute((0, 2, 3, 1)).flatten(end_dim=3))


# With the filters' sizes compiled in, finding an element takes no division at run time.
tensors = Tensor(4), Tensor(4, shape_options={"constexpr": True}), Tensor(4)
kernel = tile.make(arrangement, matmul.application, tensors, num_stages=3, max_num_configs=6)


def conv2d(x, filters, padding=0):
    height, width = (x.shape[dim] + 2 * padding - filters.shape[dim] + 1 for dim in (2, 3))
    out = x.new_empty(x.shape[0], filters.shape[0], height, width)
    kernel(x, filters, out, padding=padding)
    return out
