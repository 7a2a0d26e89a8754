"""Keys and values in float8: which calls read them in place, and the half-precision copy that the others get."""

from __future__ import annotations

from ..planning.problem import Problem
from .contract import Inputs
from .pages import can_read_in_place
from .support import can_skip_padding, is_decoding

_COPY_PER_QUERY = 2  # Keys, of a copy that the faster kernels pay for.


def is_read_in_place(problem: Problem) -> bool:
    """Whether keys and values are float8, and `portable` converts them box by box.

    Many queries would convert each box many times, so they get a copy if it is small beside them. In deterministic
    mode no size may decide.
    """
    if not problem.is_float8 or problem.scoring.extras or (problem.page_size and not can_read_in_place(problem)):
        return False
    has_formula = (problem.band or problem.reach) is not None
    if problem.is_invariant:
        return has_formula
    if not (has_formula or problem.rule is None or problem.rule.sequences is None or _hides_padding(problem)):
        return False
    return is_decoding(problem) or problem.keys * problem.kv_heads > _COPY_PER_QUERY * problem.queries * problem.heads


def _hides_padding(problem: Problem) -> bool:
    """Whether a plan keeps sequences apart without PyTorch's operations on the keys, few of which take float8."""
    return not problem.sequences.is_packed and can_skip_padding(problem)


def widened(problem: Problem, inputs: Inputs) -> tuple[Problem, Inputs]:
    """Return the call with keys and values in the query's dtype, which holds them exactly. A latent value stays one."""
    key = inputs.key.to(problem.dtype)
    value = key[..., : problem.value_dim] if inputs.is_latent() else inputs.value.to(problem.dtype)
    return problem.widened, inputs._replace(key=key, value=value)
