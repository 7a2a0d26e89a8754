"""The heads-first products of generation 0.17, on which those of 0.14 rest."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._core.ops.unfused import neighborhood_apply, neighborhood_scores
from ..._core.patterns import Neighborhood, RelativeBias
from .arguments import ArgumentError, check_rank, function_class, refuse_causal_bias, translated, window

_LAYOUT = "[batch, heads, *tokens, dim]"


def qk_of(rank: int) -> Callable[..., Tensor]:
    def qk(
        query: Tensor,
        key: Tensor,
        kernel_size: Any,
        dilation: Any = 1,
        additional_keys: Tensor | None = None,
        is_causal: Any = False,
        rpb: Tensor | None = None,
    ) -> Tensor:
        """`q·k + rpb` as `[batch, heads, *tokens, slots + additional keys]`, with no scale and no softmax."""
        pattern = window(rank, kernel_size, 1, dilation, is_causal, True)
        if rpb is not None:
            refuse_causal_bias(pattern)
        if _any_nested(query, key, additional_keys, rpb):
            return _each(_scores, rank, pattern, query=query, key=key, additional_keys=additional_keys, rpb=rpb)
        return _scores(rank, pattern, query, key, additional_keys, rpb)

    return qk


def av_of(rank: int) -> Callable[..., Tensor]:
    def av(
        attn: Tensor,
        value: Tensor,
        kernel_size: Any,
        dilation: Any = 1,
        additional_values: Tensor | None = None,
        is_causal: Any = False,
    ) -> Tensor:
        """The sums of each window's values, and of the additional ones, weighted by `attn`."""
        pattern = window(rank, kernel_size, 1, dilation, is_causal, True)
        if _any_nested(attn, value, additional_values):
            return _each(_sums, rank, pattern, attn=attn, value=value, additional_values=additional_values)
        return _sums(rank, pattern, attn, value, additional_values)

    return av


def functions_of(rank: int) -> dict[str, type]:
    """The autograd functions behind the two products, which order their arguments differently."""
    scores, sums = qk_of(rank), av_of(rank)

    def qk(query: Tensor, key: Tensor, bias: Any, additional_key: Any, size: Any, dilation: Any, causal: Any) -> Tensor:
        return scores(query, key, size, dilation, additional_key, causal, bias)

    def av(attn: Tensor, value: Tensor, additional_value: Any, size: Any, dilation: Any, causal: Any) -> Tensor:
        return sums(attn, value, size, dilation, additional_value, causal)

    return {
        f"NeighborhoodAttention{rank}DQKAutogradFunction": function_class(qk),
        f"NeighborhoodAttention{rank}DAVAutogradFunction": function_class(av),
    }


def _scores(rank: int, pattern: Neighborhood, query: Tensor, key: Tensor, extra: Any, rpb: Any) -> Tensor:
    check_rank("query", query, rank + 3, _LAYOUT)
    check_rank("key", key, rank + 3, _LAYOUT)
    if key.shape != query.shape:
        raise ArgumentError(f"key must have query's shape {tuple(query.shape)}, got {tuple(key.shape)}")
    if extra is not None:
        _check_additional("additional_keys", extra, "key", key)
    try:
        if rpb is None:
            scores = _heads_first(neighborhood_scores, query, key, pattern)
        else:
            bias = RelativeBias(rpb)
            scores = neighborhood_scores(query.movedim(1, -2), key.movedim(1, -2), pattern, bias=bias).movedim(-2, 1)
    except (TypeError, ValueError) as error:
        raise translated(error) from None
    if extra is not None:
        more = (query.flatten(2, -2) @ extra.mT).view(*query.shape[:-1], extra.shape[2])
        scores = torch.cat([scores, more], -1)
    return scores.contiguous()


def _sums(rank: int, pattern: Any, attn: Tensor, value: Tensor, extra: Any) -> Tensor:
    check_rank("attn", attn, rank + 3, "[batch, heads, *tokens, slots]")
    check_rank("value", value, rank + 3, _LAYOUT)
    if extra is not None:
        _check_additional("additional_values", extra, "value", value)
    slots = math.prod(pattern.kernel_size)
    shape = (*value.shape[:-1], slots if extra is None else slots + extra.shape[2])
    if attn.shape != shape:
        raise ArgumentError(
            f"attn must have value's batch, heads and tokens and a weight for each of a window's {slots} keys and each "
            f"additional value, here {shape}, got shape {tuple(attn.shape)}"
        )
    try:
        sums = _heads_first(neighborhood_apply, attn if extra is None else attn[..., :slots], value, pattern)
    except (TypeError, ValueError) as error:
        raise translated(error) from None
    if extra is not None:
        sums = (attn[..., slots:].flatten(2, -2).to(extra.dtype) @ extra).view(sums.shape) + sums
    return sums.contiguous()


def _heads_first(product: Callable[..., Tensor], left: Tensor, right: Tensor, pattern: Neighborhood) -> Tensor:
    """Where heads can count as batch entries, the result is contiguous without a copy."""
    if not (left.is_contiguous() and right.is_contiguous()):
        return product(left.movedim(1, -2), right.movedim(1, -2), pattern).movedim(-2, 1)
    batch, heads, *tokens, width = left.shape
    rows = batch * heads, *tokens, 1
    result = product(left.view(*rows, width), right.view(*rows, right.shape[-1]), pattern)
    return result.view(batch, heads, *tokens, result.shape[-1])


def _check_additional(name: str, tensor: Tensor, own: str, like: Tensor) -> None:
    check_rank(name, tensor, 4, "[batch, heads, additional tokens, dim]")
    if tensor.shape[:2] != like.shape[:2] or tensor.shape[3] != like.shape[-1]:
        raise ArgumentError(
            f"{name} must have the batch, heads and dim of {own}'s shape {tuple(like.shape)}, got {tuple(tensor.shape)}"
        )
    if tensor.device != like.device:
        raise ArgumentError(f"{name} must be on {own}'s device {like.device}, got {tensor.device}")
    if tensor.dtype != like.dtype and not torch.is_autocast_enabled(like.device.type):
        raise ArgumentError(f"{name} must have {own}'s dtype {like.dtype}, got {tensor.dtype}")


def _any_nested(*operands: Any) -> bool:
    for operand in operands:  # noqa: SIM110  # A generator takes microseconds.
        if isinstance(operand, Tensor) and operand.is_nested:
            return True
    return False


def _each(product: Callable[..., Tensor], rank: int, pattern: Neighborhood, **operands: Any) -> Tensor:
    """Every component of nested operands is a problem of its own. They may share a plain `rpb`."""
    components = {}
    for name, operand in operands.items():
        if _any_nested(operand):
            components[name] = operand.unbind()
        elif operand is not None and name != "rpb":
            raise ArgumentError(f"{name} must be nested like the other operands, got {type(operand).__name__}")
        if getattr(operand, "requires_grad", False) and torch.is_grad_enabled():
            raise ArgumentError(f"nested operands have no gradients, but {name} requires one")
    counts = {name: len(parts) for name, parts in components.items()}
    if len(set(counts.values())) > 1:
        raise ArgumentError(f"nested operands must have equally many components, got {counts}")
    results = [
        product(rank, pattern, *(operands | dict(zip(components, parts, strict=True))).values())
        for parts in zip(*components.values(), strict=True)
    ]
    return torch.nested.as_nested_tensor(results, layout=next(iter(operands.values())).layout)
