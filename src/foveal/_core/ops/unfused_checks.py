"""Validating the arguments of unfused attention. Sizes may be symbolic."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from ..patterns import Neighborhood
from ..patterns.limits import check_tokens
from ..patterns.slots import window


def checked_neighborhood(pattern: Any) -> Neighborhood:
    if not isinstance(pattern, Neighborhood):
        found = f"the class {pattern.__name__}" if isinstance(pattern, type) else type(pattern).__name__
        raise TypeError(f"pattern must be a Neighborhood, got {found}")
    return pattern


def check_weights(weights: Tensor, pattern: Neighborhood) -> None:
    shape = tuple(weights.shape)
    if not 4 <= len(shape) <= 6:
        raise ValueError(f"weights must be [batch, *tokens, heads, K] with 1 to 3 token axes, got shape {shape}")
    check_tokens("weights", shape[1:-2])
    pattern._check(shape[1:-2], shape[1:-2])
    slots = math.prod(window(pattern, len(shape) - 3))
    if shape[-1] != slots:
        raise ValueError(
            f"weights must be [batch, *tokens, heads, K] with a slot per key of the window, here K = {slots}, "
            f"got shape {shape}"
        )


def check_weighted(weights: Tensor, name: str, tensor: Tensor, pattern: Neighborhood) -> None:
    """Validate weights together with the tensor that they multiply, which errors call `name`."""
    check_weights(weights, pattern)
    if tensor.device != weights.device:
        raise ValueError(f"{name} must be on weights' device {weights.device}, got {tensor.device}")
    w, t = tuple(weights.shape), tuple(tensor.shape)
    if len(t) != len(w) or t[:-2] != w[:-2]:
        raise ValueError(
            f"{name} must be [batch, *tokens, heads, dim] with weights' batch and tokens {w[:-2]}, got shape {t}"
        )
    check_groups(name, t[-2], w[-2])


def check_groups(name: str, kv_heads: int, heads: int) -> None:
    if kv_heads < 0 or (heads != 0 and (kv_heads == 0 or heads % kv_heads != 0)):
        raise ValueError(f"{name}'s heads must divide weights' heads, got {kv_heads} and {heads}")
