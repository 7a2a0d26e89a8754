"""Flash attention over `[batch, heads, tokens, dim]`, with `is_causal` settled at compile time."""

import math

from foveal import tile
from foveal.tile import Tensor
from foveal.tile import language as ntl

QUERIES, KEYS = tile.block_size(64, 128), tile.block_size(32, 128)
LOG2_E = math.log2(math.e)


def arrangement(q, k, v, scale, is_causal, out):
    def blocks(x, rows):
        x = x.tile((1, 1, rows, -1)).squeeze(-1)
        x.dtype = x.dtype.squeeze((0, 1))
        return x

    def every_block(x):
        x = blocks(x, KEYS).tile((1, 1, -1)).expand((-1, -1, q.shape[2]))
        x.dtype = x.dtype.squeeze((0, 1))
        return x

    q, out = blocks(q, QUERIES), blocks(out, QUERIES)
    return q, every_block(k), every_block(v), scale, is_causal, out


def step(scores, factor, values, row_max, row_sum, acc):
    """Takes a block of scores into the running softmax, by assigning to the caller's last three arguments.

    The factor must be positive. Applied this late, it joins the subtraction in one instruction.
    """
    new_max = ntl.maximum(row_max, ntl.max(scores, 1) * factor)
    weights, acc_scale = ntl.exp2(scores * factor - new_max[:, None]), ntl.exp2(row_max - new_max)
    row_sum = row_sum * acc_scale + ntl.sum(weights, 1)
    acc = ntl.dot(weights.to(values.dtype), values, acc * acc_scale[:, None])
    row_max = new_max


def application(q, k, v, scale, is_causal, out):
    queries, factor = q, scale * LOG2_E
    row_max = ntl.full((QUERIES,), -math.inf, dtype=ntl.float32)
    row_sum = ntl.zeros((QUERIES,), dtype=ntl.float32)
    acc = ntl.zeros(out.shape, dtype=ntl.float32)

    keys = k.source.shape[-2]
    seen_by_all, blocks = keys, k.shape[0]
    if is_causal:
        first = ntl.min(q.offsets(-2))
        seen_by_all, blocks = min(keys, first + 1), min(blocks, ntl.cdiv(first + QUERIES, KEYS))

    for i in range(seen_by_all // KEYS):
        step(ntl.dot(queries, k[i].T), factor, v[i], row_max, row_sum, acc)
    for i in ntl.range(seen_by_all // KEYS, blocks, num_stages=1):
        visible = k[i].offsets(-2)[None, :] < keys
        if is_causal:
            visible &= k[i].offsets(-2)[None, :] <= q.offsets(-2)[:, None]
        scores = ntl.where(visible, ntl.dot(queries, k[i].T), -math.inf)
        step(scores, factor, v[i], row_max, row_sum, acc)
    out = acc / row_sum[:, None]


heads = Tensor(4, shape_options=(None, None, None, {"constexpr": True, "upper_bound": 128}))
tensors = heads, heads, heads, Tensor(0), Tensor(0, constexpr=True), heads
kernel = tile.make(arrangement, application, tensors, num_warps=(4, 8), num_stages=(2, 3))


def attention(q, k, v, is_causal=False):
    out = q.new_empty(*q.shape[:-1], v.shape[-1])
    kernel(q, k, v, q.shape[-1] ** -0.5, is_causal, out)
    return out
