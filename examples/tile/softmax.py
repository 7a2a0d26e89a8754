"""Softmax over the rows of a matrix. Each program holds a whole row, so the kernel is compiled for its length."""

import math

import torch

from foveal import tile
from foveal.tile import Tensor
from foveal.tile import language as ntl


def arrangement(x, out):
    return x.tile((1, -1)), out.tile((1, -1))


def application(x, out):
    row = x.to(ntl.float32)
    weights = ntl.exp(row - ntl.max(row))
    out = weights / ntl.sum(weights)


# A block is padded to a power of two. Padding loads as -inf here, so it adds nothing to the sum.
rows = Tensor(2, other=-math.inf, shape_options=(None, {"constexpr": True}))
kernel = tile.make(arrangement, application, (rows, rows))


def softmax(x):
    out = torch.empty_like(x)
    kernel(x, out)
    return out
