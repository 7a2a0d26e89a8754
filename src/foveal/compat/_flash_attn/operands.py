"""FlashAttention 3's float8 tensors and its `qv`, as ordinary queries, keys and values."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._core.ops.autograd import is_plain
from ..._core.ops.checks import FLOAT8
from .._errors import ArgumentError
from .arguments import check_rank, translated
from .sequences import Sequences


def dequantized(q: Any, k: Any, v: Any, qv: Any, descales: tuple[Any, ...], sequences: Sequences) -> tuple[Any, ...]:
    """Return `q, k, v, qv`, with the queries in bfloat16. Keys and values stay in float8.

    A cache's pages belong to no one sequence, so the scales of keys and values go into the queries and the output.
    """
    try:
        sequences.layout(q, k, v)
    except (TypeError, ValueError) as error:
        raise translated(error) from None
    for name, tensor in (("k", k), ("v", v), ("qv", qv)):
        if tensor is not None and getattr(tensor, "dtype", None) is not FLOAT8:
            raise ArgumentError(f"{name} must have q's dtype {FLOAT8}, got {getattr(tensor, 'dtype', type(tensor))}")
    shape = sequences.count(q), k.shape[-2]
    for name, scales in zip(("q_descale", "k_descale", "v_descale"), descales, strict=True):
        if scales is not None:
            check_rank(name, scales, 2, "[batch, kv_heads]")
            if scales.shape != shape or scales.device != q.device or q.shape[-2] % max(shape[1], 1):
                raise ArgumentError(
                    f"{name} must be [batch, kv_heads], here {shape}, on {q.device} and for a divisor of q's heads, "
                    f"got shape {tuple(scales.shape)} on {scales.device}"
                )
    qv = None if qv is None else _scaled(qv, (descales[0], descales[2]), sequences)
    return _scaled(q, descales[:2], sequences), k, v, qv


def with_value_scales(out: Tensor, v_descale: Tensor | None, sequences: Sequences) -> Tensor:
    return out if v_descale is None else _scaled(out, (v_descale,), sequences)


def _scaled(rows: Tensor, descales: tuple[Any, ...], sequences: Sequences) -> Tensor:
    """Multiply a tensor that is shaped as the queries by those `[sequences, kv_heads]` factors that are given."""
    given = [each for each in descales if each is not None]
    if not given:
        return rows.bfloat16()
    factors = (given[0] if len(given) == 1 else given[0] * given[1])[sequences.locate_queries(rows)[0]]
    groups = rows.float().unflatten(-2, (factors.shape[-1], -1))
    return (groups * factors[..., None, None]).flatten(-3, -2).bfloat16()


def with_latent(q: Any, k: Any, v: Any, qv: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Return `q, k, v` whose scores are `q·k + qv·v`. The values are the new keys' first channels."""
    for name, tensor, like in (("q", q, qv), ("k", k, v), ("v", v, k), ("qv", qv, q)):
        if not isinstance(tensor, Tensor) or tensor.ndim < 3:
            check_rank(name, tensor, 4, "[batch, tokens, heads, dim]")
        if isinstance(like, Tensor) and (tensor.shape[:-1], tensor.dtype) != (like.shape[:-1], like.dtype):
            raise ArgumentError(
                f"qv must have the tokens, heads and dtype of q, and v those of k, but {name} is {tensor.dtype} of "
                f"shape {tuple(tensor.shape)} beside {like.dtype} of shape {tuple(like.shape)}"
            )
    if qv.shape[-1] != v.shape[-1]:
        raise ArgumentError(f"qv must have v's head dim {v.shape[-1]}, got shape {tuple(qv.shape)}")
    shape = *k.shape[:-1], v.shape[-1] + k.shape[-1]
    keys = v.as_strided(shape, v.stride()) if _follows(k, v) else torch.cat((v, k), -1)
    return torch.cat((qv, q), -1), keys, keys[..., : v.shape[-1]]


def _follows(k: Tensor, v: Tensor) -> bool:
    """Whether each key lies right after its value, as in a latent cache, so that a view holds both."""
    if not is_plain(k, v) or k.requires_grad or v.requires_grad or k.untyped_storage() is not v.untyped_storage():
        return False
    gap = int(k.storage_offset() - v.storage_offset())
    return k.stride() == v.stride() and k.stride(-1) == 1 and gap == v.shape[-1]
