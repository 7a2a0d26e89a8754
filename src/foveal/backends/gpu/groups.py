"""Backward with few key heads, whose tiles would be too few to fill a GPU: each sums over a whole group of query heads.

Backends then get copies of every key head, each with a part of its group, and the copies' gradients are added up.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np
from torch import Tensor

from ...planning.problem import Problem, width_of
from ..contract import Gradients, Incoming, Inputs, Outputs, Wanted
from .regrouping import regrouped

_Backward = Callable[[Problem, Inputs, Outputs, Incoming, Wanted], Gradients]

_TILE = 128  # Keys.
_SAMPLES = 65
_ENOUGH_WAVES, _MOST_WAVES = 4, 16  # Of tiles. The second bounds the copies' memory.
_FLOPS = 4e12  # Of one multiprocessor.
_BYTES = 3e12
_LAUNCHES = 3e-5  # Seconds, of the four that copy and add up.


@functools.lru_cache(maxsize=1)  # Every choice of copies asks.
def _queries_of_a_key(problem: Problem) -> tuple[float, float]:
    """The mean and the most, from a sample."""
    axes = problem.geometry.transposed().parts[0].axes
    bounds = (axis.bounds(np.linspace(0, axis.rows - 1, _SAMPLES).astype(int)) for axis in axes)
    counts = [high - low for low, high in bounds]
    return math.prod(float(each.mean()) for each in counts), math.prod(float(each.max()) for each in counts)


def _seconds(problem: Problem, copies: int, tiles: int, multiprocessors: int) -> float:
    (mean, most), waves = _queries_of_a_key(problem), tiles * copies / multiprocessors
    queries = max(most, waves * mean) if most > 1.5 * mean else math.ceil(waves) * mean  # Uneven tiles pack well.
    width = width_of(max(problem.dim, problem.value_dim), 64)
    products = queries * problem.group / copies * _TILE * 10 * width / _FLOPS
    moved = 4 * copies * sum(map(math.prod, problem.shapes[1:])) * problem.dtype.itemsize
    return products if copies == 1 else products + moved / _BYTES + _LAUNCHES


@functools.lru_cache(maxsize=1024)
def with_smaller_groups(problem: Problem) -> Problem:
    """The problem itself, unless that pays."""
    if problem.hardware is None or problem.group == 1 or problem.scoring.extras:
        return problem
    tiles, most = problem.batch * problem.kv_heads * -(-problem.keys // _TILE), problem.hardware.multiprocessors
    choices = [1]
    for copies in range(2, problem.group + 1):
        is_needed = tiles * choices[-1] < _ENOUGH_WAVES * most
        if is_needed and problem.group % copies == 0 and tiles * copies <= _MOST_WAVES * most:
            choices.append(copies)
    if len(choices) == 1 or (copies := min(choices, key=lambda n: _seconds(problem, n, tiles, most))) == 1:
        return problem
    heads = problem.kv_heads * copies
    shapes = problem.shapes[0], *((*shape[:-2], heads, shape[-1]) for shape in problem.shapes[1:])
    return dataclasses.replace(problem, shapes=shapes, kv_heads=heads)


def _repeated(tensor: Tensor, heads: int) -> Tensor:
    return tensor.expand(*tensor.shape[:-2], heads, -1) if tensor.shape[-2] == 1 else regrouped(tensor, heads)


def in_smaller_groups(backward: _Backward) -> _Backward:
    """A backend's `backward`, which splits groups where that pays."""

    @functools.wraps(backward)
    def run(problem: Problem, inputs: Inputs, outputs: Outputs, incoming: Incoming, wanted: Wanted) -> Gradients:
        split = with_smaller_groups(problem) if wanted.key or wanted.value else problem
        if split is problem:
            return backward(problem, inputs, outputs, incoming, wanted)
        inputs = inputs._replace(
            key=_repeated(inputs.key, split.kv_heads), value=_repeated(inputs.value, split.kv_heads)
        )
        grads = backward(split, inputs, outputs, incoming, wanted)
        del inputs  # The sums can take the copies' memory.
        key, value = (None if grad is None else regrouped(grad, problem.kv_heads) for grad in grads[1:3])
        return grads._replace(key=key, value=value)

    return run
