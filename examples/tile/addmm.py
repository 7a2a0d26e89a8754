"""`beta * x + alpha * a @ b`, with the matrix product's arrangement and application, and two scalars."""

import matmul
import torch

from foveal import tile
from foveal.tile import Tensor
from foveal.tile import language as ntl


def arrangement(x, a, b, beta, alpha, out, m=matmul.BLOCK_M, n=matmul.BLOCK_N, k=matmul.BLOCK_K):
    a, b, out = matmul.arrangement(a, b, out, m, n, k)
    return x.tile((m, n)), a, b, beta, alpha, out


def application(x, a, b, beta, alpha, out):
    product = ntl.zeros(out.shape, dtype=ntl.float32)
    matmul.application(a, b, product)  # Arguments are passed by name, so this assigns to `product`.
    out = beta * x + alpha * product


def tensors(dtype=None):
    """Only export needs a dtype."""
    matrix, scalar = Tensor(2, dtype=dtype), Tensor(0, dtype=tile.float32)
    return matrix, matrix, matrix, scalar, scalar, matrix


kernel = tile.make(arrangement, application, tensors(), num_stages=3)


def addmm(x, a, b, beta=1.0, alpha=1.0):
    out = torch.empty_like(x)
    kernel(x, a, b, beta, alpha, out)
    return out
