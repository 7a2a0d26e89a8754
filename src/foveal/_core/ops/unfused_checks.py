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


def check_weights(weights: Tensor, pattern: Neighborhood, keys: tuple[int, ...] | None = None) -> None:
    """Validate weights over keys of this token shape, which defaults to their own."""
    shape = tuple(weights.shape)
    if not 4 <= len(shape) <= 6:
        raise ValueError(f"weights must be [batch, *tokens, heads, K] with 1 to 3 token axes, got shape {shape}")
    check_tokens("weights", shape[1:-2])
    pattern._check(shape[1:-2], shape[1:-2] if keys is None else keys)
    slots = math.prod(window(pattern, len(shape) - 3))
    if shape[-1] != slots:
        raise ValueError(
            f"weights must be [batch, *tokens, heads, K] with a slot per key of the window, here K = {slots}, "
            f"got shape {shape}"
        )


def check_weighted(
    weights: Tensor, name: str, tensor: Tensor, pattern: Neighborhood, keys: tuple[int, ...] | None = None
) -> None:
    """Validate weights together with the tensor that they multiply, which errors call `name`.

    That tensor has the keys' token shape, unless `keys` gives that. Then it has the queries'.
    """
    w, t = tuple(weights.shape), tuple(tensor.shape)
    check_weights(weights, pattern, t[1:-2] if keys is None and len(t) == len(w) else keys)
    if tensor.device != weights.device:
        raise ValueError(f"{name} must be on weights' device {weights.device}, got {tensor.device}")
    if len(t) != len(w) or t[0] != w[0] or (keys is not None and t[:-2] != w[:-2]):
        shared = "number of token axes" if keys is None else "tokens"
        raise ValueError(
            f"{name} must be [batch, *tokens, heads, dim] with the batch and {shared} of weights' {w[:-2]}, "
            f"got shape {t}"
        )
    check_tokens(name, t[1:-2])
    check_groups(name, t[-2], w[-2])


def check_groups(name: str, kv_heads: int, heads: int) -> None:
    if kv_heads < 0 or (heads != 0 and (kv_heads == 0 or heads % kv_heads != 0)):
        raise ValueError(f"{name}'s heads must divide weights' heads, got {kv_heads} and {heads}")
