"""The terms that TMA reads: extra tokens, and a tensor bias where its layout allows."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ...planning.halos import problem_width
from ...planning.problem import Problem
from ...planning.scoring import TENSOR
from ..gpu.extras import extra_tensors
from ..gpu.operands import VECTOR_BYTES
from ..gpu.stage import pair_strides
from .blueprint import NOT_STREAMED, Backward, Forward, Streaming
from .descriptors import Layout, Placement, addressable, can_address, describe, template

_UNDILATED = (1, 1, 1)
_TILE = 128  # Queries, in every pass that streams.
_VECTOR = VECTOR_BYTES // 2


class Described(NamedTuple):
    """Trailing arguments of the kernels. What a call does not use is None or empty."""

    extra_key: Any = None
    extra_value: Any = None
    bias: Any = None
    extra_placements: tuple[Placement, ...] = ()
    bias_placement: Placement | tuple[()] = ()


NOTHING = Described()


def _as_tokens(problem: Problem, bias: Tensor) -> Layout:
    """`[batch, queries, heads, keys]`: the keys stand where a head dim would."""
    batch, head, query, key = pair_strides(bias)
    return Layout((problem.batch, problem.queries, problem.heads, problem.keys), (batch, query, head, key), bias.dtype)


@functools.lru_cache(maxsize=1024)
def _can_stream(problem: Problem) -> bool:
    """Shared memory must have room, and every box must start on a multiple of 16 bytes."""
    geometry = problem.geometry
    if not geometry.is_sequence or geometry.dilation != _UNDILATED or problem.scoring.extras:
        return False
    starts = geometry.parts[0].axes[-1].bounds(np.arange(0, problem.queries, _TILE))[0]
    return problem_width(problem) <= 128 and problem.keys % _VECTOR == 0 and not (starts % _VECTOR).any()


def streaming(problem: Problem, terms: Sequence[Tensor]) -> Streaming:
    for number, place in enumerate(problem.scoring.biases):
        bias = terms[place]
        if problem.scoring.terms[place].role != TENSOR or bias.itemsize != 2 or 1 in bias.shape[2:]:
            continue
        layout = _as_tokens(problem, bias)
        is_addressable = can_address(layout.shape, layout.strides, problem.geometry.row_shape, _UNDILATED)
        if is_addressable and bias.data_ptr() % VECTOR_BYTES == 0 and _can_stream(problem):
            return Streaming(number, by_head=layout.strides[0] == 0)
    return NOT_STREAMED


_template = functools.lru_cache(maxsize=1024)(template)


def _sequence(tensor: Tensor, layout: Layout, tokens: int, width: int) -> tuple[Any, Placement]:
    shape = 1, 1, layout.shape[1]
    fields, placement = _template(layout, shape, shape, _UNDILATED, (1, 1, tokens), width)
    return describe(fields, tensor), placement


def described(problem: Problem, terms: Sequence[Tensor], blueprint: Forward | Backward) -> Described:
    if blueprint.extras:
        widths = blueprint.width, blueprint.value_width if isinstance(blueprint, Forward) else blueprint.width
        tensors = (addressable(t, (1, 1, t.shape[1]), _UNDILATED) for t in extra_tensors(problem, terms))
        key, value = (_sequence(t, Layout.of(t), blueprint.columns, w) for t, w in zip(tensors, widths, strict=True))
        return Described(key[0], value[0], extra_placements=(key[1], value[1]))
    if blueprint.streamed < 0:
        return NOTHING
    bias = terms[problem.scoring.biases[blueprint.streamed]]
    box = (blueprint.columns, 64) if blueprint.rows_are_keys else (64, blueprint.columns)
    descriptor, placement = _sequence(bias, _as_tokens(problem, bias), *box)
    return Described(bias=descriptor, bias_placement=placement)
