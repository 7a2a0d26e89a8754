"""A plain Triton kernel with scalars, for the tests of export."""

import triton
import triton.language as tl

BLOCK = 32


@triton.jit
def addmm(bias, a, b, beta, alpha, out, m, n, k, bias_0, bias_1, a_0, a_1, b_0, b_1, out_0, out_1, BLOCK: tl.constexpr):
    across, along = tl.cdiv(n, BLOCK), tl.arange(0, BLOCK)
    rows = (tl.program_id(0) // across * BLOCK + along)[:, None]
    columns = (tl.program_id(0) % across * BLOCK + along)[None, :]
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for start in range(0, k, BLOCK):
        inner = start + along
        left = tl.load(a + rows * a_0 + inner[None, :] * a_1, (rows < m) & (inner[None, :] < k), 0.0)
        right = tl.load(b + inner[:, None] * b_0 + columns * b_1, (inner[:, None] < k) & (columns < n), 0.0)
        total = tl.dot(left, right, total)
    inside = (rows < m) & (columns < n)
    total = alpha * total + beta * tl.load(bias + rows * bias_0 + columns * bias_1, inside)
    tl.store(out + rows * out_0 + columns * out_1, total, inside)
