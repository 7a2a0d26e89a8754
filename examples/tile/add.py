"""The sum of two vectors. Each program adds one block of each."""

import torch

from foveal import tile
from foveal.tile import Tensor

BLOCK = tile.block_size(1024, 8192)


@tile.jit
def kernel(x: Tensor(1).tile((BLOCK,)), y: Tensor(1).tile((BLOCK,)), out: Tensor(1).tile((BLOCK,))):
    out = x + y


def add(x, y):
    out = torch.empty_like(x)
    kernel(x, y, out)
    return out
