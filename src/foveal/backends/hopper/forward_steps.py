"""One box of the forward kernel, in a warpgroup. Its weights are multiplied with its values in the next box's step."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ..gpu.resident import Walk
from ..gpu.saving import RowOutputs
from ..gpu.scores import Pairs, cap, hide_extras, kept
from ..gpu.softmax import Scale, advance
from .masks import apply_mask, load_mask, product_layout
from .pins import pack, pinned, unpack
from .rings import Ring, matrix_at, release, release_both, wait_full
from .softmax import Running, add_rounded, hopefully, no_peaks, per_row, thread_sums
from .staging import Where, box_pairs, box_scores, release_bias


class Four(NamedTuple):
    """One thing for each tensor."""

    query: gl.base_value
    key: gl.base_value
    value: gl.base_value
    out: gl.base_value


class Program(NamedTuple):
    descriptors: Four
    placements: Four
    rings: Four
    """The output has plain buffers."""
    queue: Ring
    walk: Walk
    outputs: RowOutputs
    vectors: gl.tensor
    """The values' head dim, in groups of eight."""
    scale: Scale
    stage: gl.tuple
    extras: gl.tuple
    stream: gl.tuple
    """An `Extras` and a `Stream`, each empty if the pass has none."""


@gluon.jit
def _start_products(queries: gl.base_value, keys: Ring, position: gl.tensor, B: gl.constexpr) -> gl.base_value:
    unused = gl.zeros([64, B.columns], gl.float32, product_layout(B.columns))
    return warpgroup_mma(queries, matrix_at(keys, position).permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def start_sums(running: Running, values: Ring, position: gl.tensor, B: gl.constexpr) -> tuple:
    """Start adding the box before `position`. Its weights are the second result, which must outlast the product."""
    weights = unpack(running.weights, values.buffers.dtype, product_layout(B.value_width))
    return warpgroup_mma(weights, matrix_at(values, position - 1), running.sums, is_async=True), weights


@gluon.jit
def rounding_with_last(running: Running, values: Ring, B: gl.constexpr) -> gl.tensor:
    """Return `running.rounding`, complete. Unless the softmax is hopeful, it lacks the last box's rounded weights.

    They are added a step late, while the warpgroup waits for products.
    """
    rounding = running.rounding
    return add_rounded(rounding, running.weights, values.buffers.dtype) if B.saves and not B.hopeful else rounding


@gluon.jit
def _scores(
    products: gl.tensor,
    program: Program,
    where: Where,
    position: gl.tensor,
    words: gl.tensor,
    ME: gl.constexpr,
    B: gl.constexpr,
    EXTRA: gl.constexpr,
) -> tuple:
    """And their pairs."""
    stage = program.stage
    pairs = box_pairs(stage, program.walk, where, B, EXTRA)
    scores = box_scores(cap(products, stage, B), stage, program.scale, pairs, program.stream, position, ME, B, EXTRA)
    release_bias(program.stream, position, ME, B)
    if words is not None:
        scores = apply_mask(scores, words)
    return hide_extras(scores, stage, pairs, B) if EXTRA else scores, pairs


@gluon.jit
def _survivors(weights: gl.tensor, stage: gl.tuple, pairs: Pairs, B: gl.constexpr) -> gl.tensor:
    return gl.where(kept(stage, pairs), weights, 0.0) if B.dropout else weights


@gluon.jit
def first_step(
    queries: gl.base_value,
    program: Program,
    where: Where,
    mask: gl.tuple,
    positions: gl.tuple,
    ME: gl.constexpr,
    B: gl.constexpr,
) -> tuple:
    """`mask` is the words, and whether they hide anything. `positions` are the query's and the key's."""
    rings, position = program.rings, positions[1]
    wait_full(rings.key, position)
    products = _start_products(queries, rings.key, position, B)
    if B.values_ahead:
        wait_full(rings.value, position)
    products = warpgroup_mma_wait(0, deps=(products,))
    release(rings.key, position)
    if B.query_in_registers:  # Only their first use shows that the loads are over: see `release`.
        release(rings.query, positions[0])
    scores, pairs = _scores(products, program, where, position, None, ME, B, False)
    if mask[1]:
        scores = apply_mask(scores, mask[0])
    weights, peak, _shrink = advance(scores, no_peaks(scores), program.scale, B.explicit)
    zeros = gl.zeros([64, B.value_width], gl.float32, product_layout(B.value_width))
    survivors, totals = _survivors(weights, program.stage, pairs, B), thread_sums(weights)
    packed, rounding = pack(survivors, queries.dtype), thread_sums(survivors) * -1.0
    if B.saves and B.hopeful:
        rounding = add_rounded(rounding, packed, queries.dtype)
    return Running(zeros, packed, peak, totals, gl.zeros_like(totals), rounding), position + 1


@gluon.jit
def step(
    state: gl.tuple,
    queries: gl.base_value,
    program: Program,
    where: Where,
    mask: gl.tensor,
    ME: gl.constexpr,
    B: gl.constexpr,
    EXTRA: gl.constexpr,
) -> tuple:
    running, position = state
    keys, values, peak, totals = program.rings.key, program.rings.value, running.peak, running.totals
    words = None if mask is None else load_mask(program.walk, mask, ME, B)
    if B.hopeful:  # Its softmax is short enough to run under another warpgroup's products.
        if not B.values_ahead:
            wait_full(values, position - 1)
        sums, previous = start_sums(running, values, position, B)
        wait_full(keys, position)
        products = _start_products(queries, keys, position, B)
        if B.values_ahead:
            wait_full(values, position)
        products, sums, previous = warpgroup_mma_wait(0, deps=(products, sums, previous))
        release_both(keys, position, values, position - 1)
        scores, _pairs = _scores(products, program, where, position, words, ME, B, EXTRA)
        before = Running(sums, running.weights, peak, totals, running.excess, running.rounding)
        running = hopefully(scores, before, program.scale, B.explicit, queries.dtype)
    else:  # Any other starts under this warpgroup's own sums.
        wait_full(keys, position)
        wait_full(values, position - 1)
        products = _start_products(queries, keys, position, B)
        sums, previous = start_sums(running, values, position, B)
        rounding = rounding_with_last(running, values, B)
        if B.saves:  # ptxas hoists the wait for the products above that work, unless a branch stands between.
            wait_full(keys, position)
        products = warpgroup_mma_wait(1, deps=(products,))
        release(keys, position)
        scores, pairs = _scores(products, program, where, position, words, ME, B, EXTRA)
        weights, peak, shrink = advance(scores, peak, program.scale, B.explicit)
        used = _survivors(weights, program.stage, pairs, B)
        rounding = gl.fma(rounding, per_row(shrink, rounding), thread_sums(used) * -1.0)
        # ptxas hoists the wait for the sums above the exponentials, unless a branch that needs them stands between.
        totals = pinned(gl.fma(totals, per_row(shrink, totals), thread_sums(weights)))
        wait_full(values, position - 1)
        sums, previous = warpgroup_mma_wait(0, deps=(sums, previous))
        release(values, position - 1)
        running = Running(
            sums * per_row(shrink, sums), pack(used, queries.dtype), peak, totals, running.excess, rounding
        )
    return running, position + 1
