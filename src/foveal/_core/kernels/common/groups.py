"""Backward with few key heads, where each tile of keys sums over a whole group of query heads.

Such tiles can be too few to fill a GPU. If they differ in length, they also drift apart from head to head, and stop
sharing queries in the L2 cache. So a key head may count as several *copies*, each with a part of its group, whose
gradients are added up.
"""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from ...._runtime import Buffer, memoize
from ...planning.problem import Problem, width_of
from ..contract import Gradients, Inputs
from .regrouping import regrouped

_TILE = 128  # Keys.
_SAMPLES = 65
_UNDER_A_RULE = 2048  # Queries that a key is taken to meet, at most.
_MOST_WAVES = 16  # Of tiles, unless their gradients take less memory than the query's does in float32.
_FLOPS = 4e12  # Of one multiprocessor.
_BYTES = 3e12
_LAUNCH = 5e-6  # Seconds.
_DRIFT, _MOST_DRIFT = 0.09, 0.6  # The time that each further head of a group adds, as a share, on an H100.
_WORTH_THE_MEMORY = 1.05


@memoize
def _queries_of_a_key(problem: Problem) -> tuple[float, float]:
    """Estimate the mean and the largest number of queries that see a key, from a sample."""
    if problem.rule is not None:
        return min(problem.queries / 2, _UNDER_A_RULE), problem.queries
    axes = problem.geometry.transposed().parts[0].axes
    bounds = (axis.bounds(np.linspace(0, axis.rows - 1, _SAMPLES).astype(int)) for axis in axes)
    counts = [high - low for low, high in bounds]
    return math.prod(float(each.mean()) for each in counts), math.prod(float(each.max()) for each in counts)


def _seconds(problem: Problem, copies: int, waves: float, repeats_inputs: bool) -> float:
    (mean, most), group = _queries_of_a_key(problem.rounded), problem.group // copies
    if most > 1.5 * mean:  # Uneven tiles pack well.
        queries = max(most, waves * mean) * (1 + min(_DRIFT * max(group - 1.5, 0), _MOST_DRIFT))
    else:
        queries = math.ceil(waves) * mean
    products = queries * group * _TILE * 10 * width_of(max(problem.dim, problem.value_dim), 64) / _FLOPS
    moved = 2 * copies * sum(map(math.prod, problem.shapes[1:])) * problem.dtype.itemsize
    return products + (copies > 1) * (1 + repeats_inputs) * (moved / _BYTES + 2 * _LAUNCH)


def _count_copies(problem: Problem, repeats_inputs: bool) -> int:
    assert problem.hardware is not None
    waves = problem.batch * problem.kv_heads * -(-problem.keys // _TILE) / problem.hardware.multiprocessors
    query, key, value = map(math.prod, problem.shapes)
    most = max(_MOST_WAVES / waves, 0 if repeats_inputs else 2 * query / (key + value))
    choices = [n for n in range(1, problem.group + 1) if problem.group % n == 0 and (n == 1 or n <= most)]
    seconds = {n: _seconds(problem, n, n * waves, repeats_inputs) for n in choices}
    copies = next(n for n in choices if seconds[n] <= _WORTH_THE_MEMORY * min(seconds.values()))
    return copies if key // problem.dim < 2**31 else 1


def with_smaller_groups(problem: Problem, repeats_inputs: bool) -> Problem:
    """Split the groups of query heads if that pays, and otherwise return the problem itself.

    A backend whose kernel cannot share a key head among copies repeats it.
    """
    if problem.hardware is None or problem.group == 1 or problem.scoring.extras:
        return problem
    copies = problem.decide(lambda each: _count_copies(each, repeats_inputs))
    if copies == 1:
        return problem
    heads = problem.kv_heads * copies
    shapes = problem.shapes[0], *((*shape[:-2], heads, shape[-1]) for shape in problem.shapes[1:])
    return dataclasses.replace(problem, shapes=shapes, kv_heads=heads)


def _with_heads(tensor: Buffer, heads: int) -> Buffer:
    if tensor.shape[-2] == heads:
        return tensor
    if tensor.shape[-2] > 1:
        return regrouped(tensor, heads)
    return tensor.as_strided(
        (*tensor.shape[:-2], heads, tensor.shape[-1]), (*tensor.strides[:-2], 0, tensor.strides[-1])
    )


def repeated(inputs: Inputs, heads: int) -> Inputs:
    return inputs._replace(key=_with_heads(inputs.key, heads), value=_with_heads(inputs.value, heads))


def added_up(grads: Gradients, heads: int) -> Gradients:
    key, value = (None if grad is None else _with_heads(grad, heads) for grad in grads[1:3])
    return grads._replace(key=key, value=value)
