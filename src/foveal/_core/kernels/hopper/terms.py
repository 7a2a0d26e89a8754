"""The terms that TMA reads: extra tokens, and a tensor bias where its layout allows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...._runtime import Buffer
from ...planning.halos import problem_width
from ...planning.problem import Problem
from ...planning.scoring import TENSOR
from ..common.extras import extra_tensors
from ..common.score_mod import pair_strides, pair_unit
from .config import Backward, Forward, Streaming
from .descriptors import Placement, addressable, can_address, describe

_UNDILATED = (1, 1, 1)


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


def streaming(problem: Problem, terms: Sequence[Buffer]) -> Streaming:
    unit = pair_unit(problem, terms)
    # Extra tokens would put pipelines out of step.
    has_room = problem_width(problem) <= 128 and not problem.scoring.extras
    for number, place in enumerate(problem.scoring.biases if unit > 1 and has_room else ()):
        bias = terms[place]
        if problem.scoring.terms[place].role == TENSOR and bias.itemsize == 2 and 1 not in bias.shape[2:]:
            rows = _as_tokens(problem, bias)
            if can_address(rows, problem.geometry.row_shape, _UNDILATED):
                return Streaming(number, bool(rows.strides[0] == 0), unit)
    return Streaming(-1, False, unit)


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
