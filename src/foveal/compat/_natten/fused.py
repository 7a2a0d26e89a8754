"""Fused neighborhood attention, as generations 0.17 and 0.21 take it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._core.ops.attention import attention
from ..._core.patterns import Neighborhood, Pattern, RelativeBias
from . import hints
from .arguments import (
    ArgumentError,
    check_rank,
    function_class,
    of_newest,
    plain,
    refuse_causal_bias,
    translated,
    window,
)

LAYOUT = "[batch, *tokens, heads, dim]"


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern | None,
    scale: Any,
    rpb: Tensor | None = None,
    extra_key: Tensor | None = None,
    extra_value: Tensor | None = None,
    return_lse: bool = False,
    keeps_zero_scale: bool = False,
) -> Any:
    """`foveal.attention` with NATTEN's errors, where a zero scale stands for the default unless it is kept."""
    are_dense = isinstance(query, Tensor) and isinstance(key, Tensor) and not (query.is_nested or key.is_nested)
    if isinstance(pattern, Neighborhood) and are_dense and key.shape[1:-2] != query.shape[1:-2]:
        raise ArgumentError(f"key must have query's tokens {tuple(query.shape[1:-2])}, got shape {tuple(key.shape)}")
    try:
        return attention(
            query,
            key,
            value,
            pattern,
            scale=None if scale is None else plain(scale) if keeps_zero_scale else plain(scale) or None,
            bias=None if rpb is None else RelativeBias(rpb),
            extra_key=extra_key,
            extra_value=extra_value,
            return_lse=return_lse,
        )
    except (TypeError, ValueError) as error:
        raise translated(error) from None


def _biased_window(rank: int, operands: tuple[Any, ...], rpb: Any, *sizes: Any) -> Pattern:
    """Checks the operands of a call of 0.17, and returns the window of `kernel_size`, `dilation` and `is_causal`."""
    for name, tensor in zip(("query", "key", "value"), operands, strict=True):
        check_rank(name, tensor, rank + 3, LAYOUT)
    kernel_size, dilation, is_causal = sizes
    pattern = window(rank, kernel_size, 1, dilation, is_causal, rpb is not None)
    if rpb is not None:
        refuse_causal_bias(pattern)
    return pattern


def function_of(rank: int, returns_lse: bool) -> type:
    """0.17's `FusedNeighborhoodAttention1D` and its kin, which return the lse too from 0.17.4 on."""

    def apply(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        kernel_size: Any,
        dilation: Any,
        is_causal: Any,
        scale: float,
        tiling_config: Any,
        tiling_config_backward: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Neighborhood attention on `[batch, *tokens, heads, dim]` tensors. The tiling configs have no effect."""
        pattern = _biased_window(rank, (query, key, value), bias, kernel_size, dilation, is_causal)
        hints.check_tiling_config(rank, tiling_config)
        hints.check_backward_tiling_config(rank, tiling_config_backward)
        return attend(query, key, value, pattern, scale, bias, return_lse=returns_lse, keeps_zero_scale=True)

    return function_class(apply)


def biased_of(rank: int) -> Callable[..., Tensor]:
    def na(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kernel_size: Any,
        dilation: Any = 1,
        is_causal: Any = False,
        rpb: Tensor | None = None,
        scale: float | None = None,
        additional_keys: Tensor | None = None,
        additional_values: Tensor | None = None,
        xformers_kwargs: dict[str, Any] | None = None,
    ) -> Tensor:
        """Neighborhood attention on `[batch, *tokens, heads, dim]` tensors."""
        pattern = _biased_window(rank, (query, key, value), rpb, kernel_size, dilation, is_causal)
        if xformers_kwargs is not None:
            hints.check_mapping("xformers_kwargs", xformers_kwargs)
        if additional_keys is None or additional_values is None:
            return attend(query, key, value, pattern, scale, rpb)
        return attend(query, key, value, pattern, scale, rpb, additional_keys, additional_values)

    return na


@of_newest
def neighborhood_attention_generic(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kernel_size: Any,
    stride: Any = 1,
    dilation: Any = 1,
    is_causal: Any = False,
    scale: float | None = None,
    additional_keys: Tensor | None = None,
    additional_values: Tensor | None = None,
    attention_kwargs: dict[str, Any] | None = None,
    backend: str | None = None,
    q_tile_shape: tuple[int, ...] | None = None,
    kv_tile_shape: tuple[int, ...] | None = None,
    backward_q_tile_shape: tuple[int, ...] | None = None,
    backward_kv_tile_shape: tuple[int, ...] | None = None,
    backward_kv_splits: tuple[int, ...] | None = None,
    backward_use_pt_reduction: bool = False,
    run_persistent_kernel: bool = True,
    kernel_schedule: str | hints.KernelSchedule | None = None,
    torch_compile: bool = False,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Neighborhood attention on `[batch, *tokens, heads, dim]` tensors with one to three token axes.

    The arguments from `attention_kwargs` to `torch_compile` have no effect.
    """
    if not isinstance(query, Tensor) or query.is_nested:
        check_rank("query", query, 0, LAYOUT)
    rank = query.ndim - 3
    if not 1 <= rank <= 3:
        raise ArgumentError(f"query must be {LAYOUT} with 1 to 3 token axes, got shape {tuple(query.shape)}")
    pattern = window(rank, kernel_size, stride, dilation, is_causal, False)
    shapes = q_tile_shape, kv_tile_shape, backward_q_tile_shape, backward_kv_tile_shape, backward_kv_splits
    flags = backward_use_pt_reduction, run_persistent_kernel, torch_compile
    hints.check_neighborhood(rank, backend, shapes, flags, kernel_schedule)
    if attention_kwargs is not None:
        hints.check_attention_kwargs(attention_kwargs)
    return attend(query, key, value, pattern, scale, None, additional_keys, additional_values, return_lse)
