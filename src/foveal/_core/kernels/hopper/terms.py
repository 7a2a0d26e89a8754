"""The terms that TMA reads: extra tokens, and a tensor bias where its layout allows."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...planning.halos import problem_width
from ...planning.problem import Problem
from ...planning.scoring import TENSOR
from ..common.extras import extra_tensors
from ..common.score_mod import pair_strides, pair_unit
from .config import Backward, Forward, Streaming
from .descriptors import Layout, Placement, addressable, can_address, describe, template

_UNDILATED = (1, 1, 1)


class Described(NamedTuple):
    """Trailing arguments of the kernels. What a call does not use is None or empty."""

    extra_key: Any = None
    extra_value: Any = None
    bias: Any = None
    extra_placements: tuple[Placement, ...] = ()
    bias_placement: Placement | tuple[()] = ()


NOTHING = Described()


def _as_tokens(problem: Problem, bias: Tensor) -> Layout:
    """View a bias as `[batch, queries, heads, keys]`, with the keys where a head dim would be."""
    batch, head, query, key = pair_strides(bias)
    return Layout((problem.batch, problem.queries, problem.heads, problem.keys), (batch, query, head, key), bias.dtype)


def streaming(problem: Problem, terms: Sequence[Tensor]) -> Streaming:
    unit = pair_unit(problem, terms)
    has_room = (
        problem_width(problem) <= 128 and not problem.scoring.extras
    )  # Extra tokens would put pipelines out of step.
    for number, place in enumerate(problem.scoring.biases if unit > 1 and has_room else ()):
        bias = terms[place]
        if problem.scoring.terms[place].role == TENSOR and bias.itemsize == 2 and 1 not in bias.shape[2:]:
            layout = _as_tokens(problem, bias)
            if can_address(layout.shape, layout.strides, problem.geometry.row_shape, _UNDILATED):
                return Streaming(number, layout.strides[0] == 0, unit)
    return Streaming(-1, False, unit)


_template = functools.lru_cache(maxsize=1024)(template)


def _sequence(tensor: Tensor, layout: Layout, tokens: int, width: int) -> tuple[Any, Placement]:
    shape = 1, 1, layout.shape[1]
    fields, placement = _template(layout, shape, shape, _UNDILATED, (1, 1, tokens), width)
    return describe(fields, tensor), placement


def described(problem: Problem, terms: Sequence[Tensor], config: Forward | Backward) -> Described:
    if config.extras:
        widths = config.width, config.value_width if isinstance(config, Forward) else config.width
        tensors = (addressable(t, (1, 1, t.shape[1]), _UNDILATED) for t in extra_tensors(problem, terms))
        key, value = (_sequence(t, Layout.of(t), config.columns, w) for t, w in zip(tensors, widths, strict=True))
        return Described(key[0], value[0], extra_placements=(key[1], value[1]))
    if config.streamed < 0:
        return NOTHING
    bias = terms[problem.scoring.biases[config.streamed]]
    box = (config.columns, 64) if config.rows_are_keys else (64, config.columns)
    descriptor, placement = _sequence(bias, _as_tokens(problem, bias), *box)
    return Described(bias=descriptor, bias_placement=placement)
