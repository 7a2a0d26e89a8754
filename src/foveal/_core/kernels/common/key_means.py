"""Estimating the mean of each sequence's keys, which half-precision backward keeps out of the query's gradient.

A row of dS sums to zero, so whatever its keys share cancels in `dq = dS @ K`. Rounded to half precision it no longer
does, and a large mean multiplies the error. Any vector near the keys removes that, so a sample of them is enough.
`centering` applies it. A vector far from a row's keys would add error instead, so the estimate errs towards zero.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...._runtime import Buffer, Kernel
from ...._runtime.expressions import maximum, minimum
from ...planning import scoring as roles
from ...planning.problem import Problem, width_of
from ..contract import Inputs
from .block_schedule import class_offset
from .operands import Operand, operand
from .sequence_bounds import Bounds, Side, bounds_of, sequence_span

VECTOR = tl.constexpr(8)  # Half-precision elements in 16 bytes.
_ROWS = tl.constexpr(32)  # Keys that a program reads at a time.
_KEYS_PER_SAMPLE, _FEWEST_SAMPLES = tl.constexpr(8), tl.constexpr(16)
_FAR = tl.constexpr(4.0**2)
"""The ratio of squared norms from which a vector counts as far larger than a key."""
_SIGNIFICANT = tl.constexpr(5.0**2)
"""A channel's mean counts from this many squared standard errors."""
_GOLDEN = tl.constexpr(0x9E3779B9)  # Its multiples are evenly spread in any number, and follow no period of the keys.
_CHECKING_PROGRAMS = 1024


class KeyMeans(NamedTuple):
    data: Buffer
    """`[batch, sequences, heads, (vectors + 1) * 8]`, in the keys' dtype. A 0 after a mean says that it is all 0."""
    query_sequences: Buffer
    key_sequences: Buffer
    """The int32 number of each token's sequence, if there are several."""
    has_row_max: Buffer
    """One int32, which the estimate's launch clears for the statistics: see `Statistics`."""
    sequences: int
    heads: int
    group: int
    """Query heads per head of the means."""
    vectors: int


@dataclass(frozen=True)
class _Config:
    dtype: torch.dtype
    dim: int
    width: int
    unit: int
    is_packed: bool
    has_lengths: bool
    checks: bool = False

    @property
    def aligned(self) -> bool:
        return self.unit > 1

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": min(max(self.width // 32, 2), 16)}


def count_sequences(problem: Problem) -> int:
    """Return how many sequences each batch entry holds."""
    if problem.rule is None or (sequences := problem.rule.sequences) is None or not sequences.is_packed:
        return 1
    return maximum(sequences.total, 1)


def _may_hide_keys(problem: Problem) -> bool:
    """Whether a mask or bias could hide keys from all queries. Those may hold anything, and fill the sample."""
    has_mask = problem.rule is not None and (bool(problem.rule.grids) or problem.rule.sequences is None)
    return has_mask or any(term.role in (roles.TENSOR, roles.BLOCKS) for term in problem.scoring.terms)


def _most_samples(problem: Problem) -> int:
    """Choose the sample's size.

    The more keys a query averages, the smaller its gradient, and the nearer the estimate must come.
    """
    if problem.is_8bit:  # Its results follow the estimate, so other sequences must have no say.
        return 256
    seen = problem.pairs // problem.queries
    return minimum(maximum(seen // 16, 64), 256)


def key_means(problem: Problem, inputs: Inputs, is_wanted: bool) -> KeyMeans:
    """Estimate the means. In float32 the result is only a placeholder, and unless they are wanted they are all 0."""
    key, selection, vectors = inputs.key, inputs.selection, -(-problem.dim // VECTOR.value)
    sequences = count_sequences(problem)
    data = key.new_empty((problem.batch, sequences, problem.kv_heads, (vectors + 1) * VECTOR.value))
    flag = key.new_empty((1,), dtype=torch.int32)
    ids = [flag.new_empty((tokens,)) for tokens in (problem.queries, problem.keys)] if sequences > 1 else [flag, flag]
    means = KeyMeans(data, ids[0], ids[1], flag, sequences, problem.kv_heads, problem.group, vectors)
    if not problem.is_half:
        return means

    within = None if selection is None else selection.rule.sequences
    is_packed = bool(within is not None and within.is_packed and within.total > 0)
    has_lengths = within is not None and not within.is_packed
    bounds = (bounds_of(problem, selection), problem.queries) if selection and (is_packed or has_lengths) else ()
    tokens = problem.geometry.column_shape
    keys = operand(key, tokens)
    unit = VECTOR.value if keys.is_aligned and problem.dim % VECTOR.value == 0 else 1
    config = _Config(problem.dtype, problem.dim, width_of(problem.dim, 16), unit, is_packed, has_lengths)
    planner, programs = key.planner, problem.batch * sequences * problem.kv_heads
    arguments = keys.in_units(unit), tokens, bounds, means, _most_samples(problem) if is_wanted else 0
    planner.launch(_kernel, programs, config, *arguments, 1)
    if is_wanted and _may_hide_keys(problem):
        splits = maximum(minimum(_CHECKING_PROGRAMS // programs, problem.keys // _ROWS.value), 1)
        planner.launch(_kernel, programs * splits, replace(config, checks=True), *arguments, splits)
    return means


@triton.jit
def mean_start(means: KeyMeans, batch: tl.tensor, sequence: tl.tensor, head: tl.tensor) -> tl.tensor:
    number = (batch.to(tl.int64) * means.sequences + sequence) * means.heads + head
    return means.data + number * (means.vectors + 1) * VECTOR


@triton.jit
def may_have_mean(means: KeyMeans, batch: tl.tensor, query_head: tl.tensor) -> tl.tensor:
    flag = tl.load(mean_start(means, batch, 0, query_head // means.group) + means.vectors * VECTOR)
    return (flag != 0) | (means.sequences > 1)


@triton.jit
def _load_keys(keys: tl.tuple, tokens: tl.tensor, wanted: tl.tensor, cfg: tl.constexpr) -> tuple:
    """Return these keys in float32, and their squared norms. A norm is infinite for an unwanted, NaN or zero key."""
    key, shape, batch, head = keys
    place = (tokens // shape[2] // shape[1], tokens // shape[2] % shape[1], tokens % shape[2])
    starts, dims = key.data + class_offset(key.strides, batch, head, place) * cfg.unit, tl.arange(0, cfg.width)[None, :]
    at = starts[:, None] + (dims if cfg.unit > 1 else dims * key.strides.dim)
    values = tl.load(at, wanted[:, None] & (dims < cfg.dim), 0.0).to(tl.float32)
    norms = tl.sum(values * values, 1)
    return values, tl.where(wanted & (norms > 0.0), norms, float("inf"))


@triton.jit
def _spread(index: tl.tensor, length: tl.tensor) -> tl.tensor:
    return ((index.to(tl.int64) * _GOLDEN & 0xFFFFFFFF) * length >> 32).to(tl.int32)


@triton.jit
def _kept(values: tl.tensor, norms: tl.tensor, limit: tl.tensor) -> tuple:
    """Return the keys within the limit, their squares, and 1 for each."""
    kept = (norms <= limit) & (norms < float("inf"))
    values = tl.where(kept[:, None], values, 0.0)
    return values, values * values, kept.to(tl.float32)


@triton.jit
def _estimate(keys: tl.tuple, start: tl.tensor, length: tl.tensor, most: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Return the mean of a sample, in the channels where it is significant.

    Zeros and keys far larger than the second smallest are left out, since they may be unmarked padding. The sample
    starts with two keys from each end, which padding spares. The very smallest key is often an attention sink.
    """
    samples = tl.minimum(tl.minimum(tl.maximum(length // _KEYS_PER_SAMPLE, _FEWEST_SAMPLES), most), length)
    index = tl.arange(0, _ROWS)
    ends = tl.where(index < 2, index, length + 1 - index)
    tokens = tl.where(samples == length, index, tl.where(index < 4, ends, _spread(index, length)))
    values, norms = _load_keys(keys, start + tokens, index < samples, cfg)
    limit = tl.min(tl.where(index == tl.argmin(norms, 0), float("inf"), norms), 0) * _FAR
    sums, squares, counts = _kept(values, norms, limit)
    for first in range(_ROWS, samples, _ROWS):
        values, norms = _load_keys(keys, start + _spread(first + index, length), first + index < samples, cfg)
        more = _kept(values, norms, limit)
        sums, squares, counts = sums + more[0], squares + more[1], counts + more[2]
    sums, squares, count = tl.sum(sums, 0), tl.sum(squares, 0), tl.maximum(tl.sum(counts, 0), 1.0)
    mean = sums / count
    variance = squares / count - mean * mean
    return tl.where(mean * mean * count > variance * _SIGNIFICANT, mean, 0.0)


@triton.jit
def _number_tokens(ids: tl.tensor, bounds: Bounds, side: Side, sequence: tl.tensor, tokens: tl.tensor) -> None:
    """Write a sequence's number for its tokens. Those outside all sequences count as the first's or the last's."""
    start, end, _stop = sequence_span(bounds, side, sequence, tokens)
    start, end = tl.where(sequence == 0, 0, start), tl.where(sequence == bounds.total - 1, tokens, end)
    for first in range(start, end, 1024):
        token = first + tl.arange(0, 1024)
        tl.store(ids + token, sequence, token < end)


@triton.jit
def _key_means(
    key: Operand,
    shape: tl.tuple,
    varlen: tl.tuple,
    means: KeyMeans,
    most: tl.tensor,
    splits: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    """Estimate one mean. Or check a part of its keys, and set it to 0 if it is far larger than any of them.

    `varlen` has the bounds and the number of queries, if there are sequences.
    """
    number, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    head, sequence = number % means.heads, number // means.heads % means.sequences
    batch, tokens = number // means.heads // means.sequences, shape[0] * shape[1] * shape[2]
    start, end = 0 * tokens, tokens
    if cfg.is_packed or cfg.has_lengths:
        start, end, _stop = sequence_span(varlen[0], varlen[0].columns, sequence + batch, tokens)
    keys, dims = (key, shape, batch, head), tl.arange(0, cfg.width)
    mean_at, exists = mean_start(means, batch, sequence, head), dims < means.vectors * VECTOR
    at = mean_at + dims
    if cfg.checks:
        mean = tl.load(at, exists, 0.0).to(tl.float32)
        size, smallest = tl.sum(mean * mean, 0), tl.full([_ROWS], float("inf"), tl.float32)
        for first in range(start + split * _ROWS, tl.where(size > 0.0, end, 0), splits * _ROWS):
            token = first + tl.arange(0, _ROWS)
            smallest = tl.minimum(smallest, _load_keys(keys, token, token < end, cfg)[1])
        tl.store(at, 0.0, exists & (size > tl.min(smallest, 0) * _FAR))
    else:
        mean = _estimate(keys, start, end - start, most, cfg)
        tl.store(at, mean, exists)
        tl.store(mean_at + means.vectors * VECTOR, tl.max(tl.where(mean != 0.0, 1.0, 0.0), 0))
        tl.store(means.has_row_max, 0, number == 0)
        if cfg.is_packed and ((batch == 0) & (head == 0) & (means.sequences > 1)):
            _number_tokens(means.query_sequences, varlen[0], varlen[0].rows, sequence, varlen[1])
            _number_tokens(means.key_sequences, varlen[0], varlen[0].columns, sequence, tokens)


_kernel = Kernel(_key_means)
