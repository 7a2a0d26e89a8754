"""Calls without keys that still have results, from a sink or extra tokens. Backends get one key that nothing sees."""

from __future__ import annotations

import dataclasses
import functools

from ..patterns.geometry import Band, Geometry
from ..planning.problem import Problem
from ..planning.scoring import SINK, TENSOR
from .contract import Inputs


def is_keyless(problem: Problem) -> bool:
    has_rows = 0 not in (problem.batch, problem.heads, problem.queries)
    return has_rows and problem.keys == 0 and (problem.scoring.extras > 0 or SINK in problem.scoring.places)


@functools.lru_cache(maxsize=64)
def _with_a_key(problem: Problem) -> Problem:
    terms = tuple(term._replace(shape=()) if term.role == TENSOR else term for term in problem.scoring.terms)
    query, key, value = problem.shapes
    return dataclasses.replace(
        problem,
        shapes=(query, (key[0], 1, *key[-2:]), (value[0], 1, *value[-2:])),
        geometry=Geometry.sequence(Band(problem.queries, 1, 1, 0)),
        scoring=dataclasses.replace(problem.scoring, terms=terms),
        rule=None,
        is_float8=False,
    )


def with_a_hidden_key(problem: Problem, inputs: Inputs) -> tuple[Problem, Inputs]:
    """Tensor biases, which may have no elements, become a single 0."""
    problem, query = _with_a_key(problem), inputs.query
    roles = (term.role for term in problem.scoring.terms)
    terms = [term.new_zeros(()) if role == TENSOR else term for role, term in zip(roles, inputs.terms, strict=True)]
    return problem, Inputs(query, query.new_zeros(problem.shapes[1]), query.new_zeros(problem.shapes[2]), terms)
