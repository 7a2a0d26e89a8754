"""A matrix product. Each program sums one block of the result, from a row of `a`'s blocks and a column of `b`'s."""

from foveal import tile
from foveal.tile import Tensor
from foveal.tile import language as ntl

BLOCK_M, BLOCK_N, BLOCK_K = tile.block_size(64, 128), tile.block_size(64, 256), tile.block_size(32, 64)


def arrangement(a, b, out, m=BLOCK_M, n=BLOCK_N, k=BLOCK_K):
    out = out.tile((m, n))
    a = a.tile((m, k)).tile((1, -1)).expand((-1, out.shape[1]))
    a.dtype = a.dtype.squeeze(0)
    b = b.tile((k, n)).tile((-1, 1)).expand((out.shape[0], -1))
    b.dtype = b.dtype.squeeze(1)
    return a, b, out


def application(a, b, out):
    total = ntl.zeros(out.shape, dtype=ntl.float32)
    for k in range(a.shape[0]):
        total += ntl.dot(a[k], b[k])
    out = total


kernel = tile.make(arrangement, application, (Tensor(2), Tensor(2), Tensor(2)), num_stages=(3, 4))


def matmul(a, b):
    out = a.new_empty(a.shape[0], b.shape[1])
    kernel(a, b, out)
    return out
