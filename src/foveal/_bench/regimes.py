"""Inputs on which the terms of attention's gradients cancel, as they do in trained models."""

from __future__ import annotations

import math

import torch
from torch import Tensor

REGIMES = "normal", "key mean", "value mean", "both means", "first key", "query is key"


def _shared(like: Tensor) -> Tensor:
    """Return a random vector for each batch entry and head."""
    return torch.randn(len(like), *[1] * (like.ndim - 3), *like.shape[-2:], device=like.device)


def in_regime(regime: str, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Turn standard normal inputs into those of a regime. A mean is about eight deviations in each channel."""
    dtype, group, dim = query.dtype, query.shape[-2] // key.shape[-2], key.shape[-1]
    query, key, value = (tensor.to(torch.float32, copy=True) for tensor in (query, key, value))
    if regime in ("key mean", "both means"):
        key += 8 * _shared(key)
    if regime in ("value mean", "both means"):
        value += 8 * _shared(value)
    if regime == "first key":  # Its logit is 11, which takes about 98% of the weight from a thousand keys.
        direction = torch.nn.functional.normalize(_shared(key), dim=-1) * math.sqrt(11) * dim**0.25
        query += 2 * direction.repeat_interleave(group, -2)
        key.flatten(1, -3)[:, :1] = 0.5 * direction.flatten(1, -3)
    if regime == "query is key":  # A token's logit with itself is 9.
        key *= 0.9 * (128 / dim) ** 0.25
        query = key.repeat_interleave(group, -2)
    return [tensor.to(dtype) for tensor in (query, key, value)]


HARD_FOR_8_BITS = "normal", "key mean", "value mean", "outlier channel", "heavy key"


def hard_for_8_bits(regime: str) -> tuple[Tensor, Tensor, Tensor]:
    """Return 256 queries over 30,001 keys and values, on the GPU."""
    query, key, value = (torch.randn(1, tokens, 2, 128, device="cuda") for tokens in (256, 30001, 30001))
    if regime == "key mean":
        key += 8 * torch.randn_like(key[:, :1])
    elif regime == "value mean":
        value += 8 * torch.randn_like(value[:, :1])
    elif regime == "outlier channel":
        query[..., 5], key[..., 5], value[..., 9] = query[..., 5] / 10, key[..., 5] * 10, value[..., 9] * 100
    elif regime == "heavy key":  # It takes half of the weight. The others' values have a mean, so a loss of them shows.
        query[..., 0], key[..., 0], value[:, 1:] = 8, 0, value[:, 1:] + 1
        key[:, 0], key[:, 0, :, 0] = 0, 15.25
    return query.bfloat16(), key.bfloat16(), value.bfloat16()
