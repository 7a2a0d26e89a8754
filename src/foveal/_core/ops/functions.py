"""Tracing the `score_mod` argument. What it captures becomes terms, and the first term's role holds its text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..planning import scoring as roles
from ..tracing import Signature, trace, warn_of_replay
from .autograd import is_intercepted
from .terms import Scored

_IDENTITIES = frozenset(f"argument/{d}//0;{rest}" for d in ("f32", "f64") for rest in ("0", f"constant/{d}//1.0;0,1"))
_SIGNATURES = [
    [Signature("score_mod", dtype, differentiates) for differentiates in (False, True)]
    for dtype in (torch.float32, torch.float64)
]


def check_score_mod(score_mod: Any) -> None:
    if not callable(score_mod):
        raise TypeError(f"score_mod must be a function of (score, b, h, i, j) or None, got {type(score_mod).__name__}")


def with_score_mod(
    scored: Scored | None, score_mod: Any, sources: Sequence[Tensor], backend: str | None
) -> Scored | None:
    """Add the function to the other options, unless it changes nothing. `sources` are the query and the key."""
    check_score_mod(score_mod)
    query, terms = sources[0], () if scored is None else scored.terms
    differentiates = torch.is_grad_enabled() or is_intercepted()  # A graph may be differentiated later.
    signature = _SIGNATURES[1 if query.dtype == torch.float64 else 0][1 if differentiates else 0]
    text, tensors = trace(score_mod, signature, query.device, (*sources, *terms))
    if text in _IDENTITIES:
        return scored
    if backend is None and not query.is_cuda:  # On a GPU, the choice of a kernel warns.
        warn_of_replay(score_mod, text, signature)
    tensors = tensors or [query.new_empty(1, dtype=torch.int32)]
    names = roles.FUNCTION + text + f" {roles.CAPTURED}" * (len(tensors) - 1)
    if scored is None:
        return Scored(names, tensors, None, 0.0)
    return Scored(f"{scored.roles} {names}".lstrip(), [*terms, *tensors], scored.softcap, scored.dropout_p)
