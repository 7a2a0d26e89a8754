"""Validation and formatting that the modules share."""

from __future__ import annotations

from typing import Any

import torch

from .._core.ops.checks import check_tensor, checked_pattern
from .._core.patterns import Pattern
from .._core.patterns.checks import integer


def checked_heads(dim: Any, num_heads: Any) -> tuple[int, int]:
    sizes = integer("dim", dim, 1), integer("num_heads", num_heads, 1)
    if sizes[0] % sizes[1]:
        raise ValueError(f"num_heads must divide dim, got {num_heads} and {dim}")
    return sizes


def factory_kwargs(device: Any, dtype: Any) -> dict[str, Any]:
    """Return the keywords with which to make new parameters."""
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be None or a floating-point dtype, got {dtype!r}")
    return {"device": device, "dtype": dtype}


def check_tokens(x: Any, dim: int) -> None:
    check_tensor("x", x)
    if not 3 <= x.ndim <= 5 or x.shape[-1] != dim:
        raise ValueError(f"x must be [batch, *tokens, {dim}] with 1 to 3 token axes, got shape {tuple(x.shape)}")


def join_patterns(own: Pattern | None, given: Pattern | None) -> Pattern | None:
    """Join a module's own pattern and that of a call by `&`. Either may be None."""
    if own is None or given is None:
        return given if own is None else own
    return own & checked_pattern(given)


def format_options(*options: tuple[str, object, object]) -> str:
    """Format `(name, value, default)` triples for `extra_repr`, leaving out values that are the default."""
    return ", ".join(f"{name}={value}" for name, value, default in options if value != default)
