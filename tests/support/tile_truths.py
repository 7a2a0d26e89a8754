"""Applications that take numbers for truths, with what each adds to `x = [0, 1, 2, 3]` for `k = 3` and `f = 1.5`."""

import torch
import triton

from foveal import tile
from foveal.tile import Symbol, Tensor
from foveal.tile import language as ntl

WIDTH, NONE = Symbol("width", constexpr=True), ()


def call(application, x):
    def arrangement(x, k, f, out, width=WIDTH):
        return x.tile((width,)), k, f, out.tile((width,))

    out = torch.empty_like(x)
    tile.make(arrangement, application, (Tensor(1), Tensor(0), Tensor(0), Tensor(1)))(x, 3, 1.5, out, width=4)
    return out


def loops(x, k, f, out):
    count, rest, total = k, f, x
    while count:
        count -= 1
        total += 1
    while rest and k:
        rest -= 0.5
        total += 10
    while not count:
        count += 1
        total += 100
    while WIDTH > 100:
        total += 1000
    out = total


def logic(x, k, f, out):
    half = f - 1
    out = x + (not half) + 2 * (half and k) + 4 * (half or 7) + 8 * (not x) + 16 * (x and half) + 32 * (WIDTH or 9)


def membership(x, k, f, out):
    out = x + (k in (1, 3)) + 2 * (k not in [1, WIDTH]) + 4 * (x in (1, 2)) + 8 * (k in NONE)
    if x.dtype in (ntl.float16, ntl.float32) and 4 in x.shape:
        out += 16


def conversions(x, k, f, out):
    out = x + int(f) + int(x * -0.75) + float(k) / 2 + 8 * bool(f - 1) + ntl.arange(0, int(WIDTH / 1))


def counts(x, k, f, out):
    """`int` gives int64, and the compiler wants a variable to keep its type through a loop or a branch."""
    count, copy, chosen, lanes, narrow = 0, 0, k, ntl.arange(0, WIDTH), 0
    for _ in range(k):
        count += int(f)
        copy = count - 1
        lanes = ntl.maximum(lanes, int(x * 2))
        narrow += int(f).to(ntl.int32)
    if f > 1:
        chosen = int(f * 2.0**32)
    ntl.static_assert(narrow.dtype == ntl.int32)
    out = x + count + 10 * copy + 100 * (chosen >> 31) + 1000 * lanes


def indices(x, k, f, out):
    (last,) = [x.source[index] for index in (k,)]
    out = x + x.source[int(f)] + x.source[min(WIDTH, 2)] + last


def constants(x, k, f, out):
    """Known only to Triton's compiler, they keep their values."""
    total = x + ntl.arange(0, int(triton.next_power_of_2(WIDTH))) + (min(WIDTH, 2) or 7)
    ntl.static_assert(not triton.cdiv(WIDTH, 8) - 1)
    for turn in ntl.static_range(3):
        total += 10 * (turn or 7)
    out = total + ((total.shape[0] == 4 and 200) or 400) + (min(WIDTH, 1) and f)


def everything(x, k, f, out):
    for application in loops, logic, membership, conversions, counts, indices, constants:
        application(x, k, f, out)
        x = out


ADDED = {
    loops: [133] * 4,
    logic: [142, 150, 150, 150],
    membership: [19, 23, 23, 19],
    conversions: [10.5, 11.5, 11.5, 11.5],
    counts: [323, 2323, 4323, 6323],
    indices: [6] * 4,
    constants: [303.5, 304.5, 305.5, 306.5],
}
