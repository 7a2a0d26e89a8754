"""The terms that TMA reads: extra tokens, and a tensor bias where its layout allows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...._runtime import Buffer
from ...._runtime.expressions import ceil_div
from ...planning.halos import problem_width
from ...planning.problem import Problem
from ...planning.scoring import TENSOR
from ..common.extras import extra_tensors
from ..common.score_mod import pair_strides, pair_unit, starts_on_vectors
from .config import Backward, Forward, Streaming
from .descriptors import Placement, addressable, can_address, describe

_UNDILATED = (1, 1, 1)
_VECTOR = 8  # Elements in 16 bytes.
_MANY_PAIRS = 1 << 24  # From which a copy of the bias is worth its launch.


class Described(NamedTuple):
    """Trailing arguments of the kernels. What a call does not use is None or empty."""

    extra_key: Any = None
    extra_value: Any = None
    bias: Any = None
    extra_placements: tuple[Placement, ...] = ()
    bias_placement: Placement | tuple[()] = ()


NOTHING = Described()


def _as_tokens(problem: Problem, bias: Buffer) -> Buffer:
    """View a bias as `[batch, queries, heads, keys]`, with the keys where a head dim would be."""
    batch, head, query, key = pair_strides(bias)
    return bias.as_strided((problem.batch, problem.queries, problem.heads, problem.keys), (batch, query, head, key))


def _streamable(problem: Problem, terms: Sequence[Buffer]) -> list[tuple[int, Buffer]]:
    """Return the biases that TMA could bring if they were aligned, with their numbers."""
    if problem_width(problem) > 128 or problem.scoring.extras:  # Extra tokens would put pipelines out of step.
        return []
    places = enumerate(problem.scoring.biases)
    tensors = [(number, terms[place]) for number, place in places if problem.scoring.terms[place].role == TENSOR]
    return [(number, bias) for number, bias in tensors if bias.itemsize == 2 and 1 not in bias.shape[2:]]


def streaming(problem: Problem, terms: Sequence[Buffer]) -> Streaming:
    unit = pair_unit(problem, terms)
    for number, bias in _streamable(problem, terms) if unit > 1 else ():
        rows = _as_tokens(problem, bias)
        if can_address(rows, problem.geometry.row_shape, _UNDILATED):
            return Streaming(number, bool(rows.strides[0] == 0), unit)
    return Streaming(-1, False, unit)


def streaming_in_forward(problem: Problem, terms: Sequence[Buffer]) -> tuple[Streaming, Sequence[Buffer]]:
    """Do as `streaming`, and return the terms too. Among them, a lone bias may be a copy whose rows are aligned.

    Forward takes about four times as long if it reads a bias number by number.
    """
    found, band, biases = streaming(problem, terms), problem.band, _streamable(problem, terms)
    if found.bias >= 0 or band is None or len(problem.scoring.biases) != 1 or not biases:
        return found, terms
    bias, planner = biases[0][1], terms[0].planner
    if planner.is_exported or problem.is_invariant or 0 in bias.strides or not starts_on_vectors(band):
        return found, terms
    pairs = problem.batch * problem.heads * problem.pairs
    if pairs < _MANY_PAIRS or 2 * pairs < bias.numel():
        return found, terms
    room = bias.new_empty((*bias.shape[:3], ceil_div(bias.shape[3], _VECTOR) * _VECTOR))
    copy = room.as_strided(bias.shape, room.strides)
    planner.compute(Tensor.copy_, copy, bias)
    return Streaming(0, bool(bias.shape[0] == 1), _VECTOR), [copy if each is bias else each for each in terms]


def _sequence(buffer: Buffer, tokens: int, width: int) -> tuple[Any, Placement]:
    shape = 1, 1, buffer.shape[1]
    return describe(buffer, shape, shape, _UNDILATED, (1, 1, tokens), width)


def described(problem: Problem, terms: Sequence[Buffer], config: Forward | Backward) -> Described:
    if config.extras:
        widths = config.width, config.value_width
        tensors = (addressable(t, (1, 1, t.shape[1]), _UNDILATED) for t in extra_tensors(problem, terms))
        key, value = (_sequence(t, config.columns, w) for t, w in zip(tensors, widths, strict=True))
        return Described(key[0], value[0], extra_placements=(key[1], value[1]))
    if config.streamed < 0:
        return NOTHING
    bias = terms[problem.scoring.biases[config.streamed]]
    box = (config.columns, 64) if config.rows_are_keys else (64, config.columns)
    descriptor, placement = _sequence(_as_tokens(problem, bias), *box)
    return Described(bias=descriptor, bias_placement=placement)
