"""NATTEN's rules for windows and operands, where they are stricter than foveal's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._core.patterns import Neighborhood
from .._errors import ArgumentError, translator

_NAMES = {
    "causal": "is_causal",
    "extra_key": "additional_keys",
    "extra_value": "additional_values",
    "bias: RelativeBias's table": "rpb",
    "RelativeBias's table": "rpb",
    "table": "rpb",
    "query_offsets": "cumulative_seqlen_Q",
    "key_offsets": "cumulative_seqlen_KV",
    "Packed": "variable-length attention",
    "weights'": "attn's",
    "weights": "attn",
    "outs": "outputs",
    "lses": "lse_tensors",
}
_OLDER_KEYWORDS = {"dim", "bias", "rel_pos_bias", "attn_drop", "use_experimental_ops", "rpb", "xformers_kwargs"}
_CHOOSE = "name the generation, as in foveal.compat.install('natten', '0.17') or foveal run --replace natten==0.17"
_Function = TypeVar("_Function", bound=Callable[..., Any])
translated = translator(_NAMES)


def window(rank: int, kernel_size: Any, stride: Any, dilation: Any, is_causal: Any, odd: bool) -> Neighborhood:
    """With a tuple for each argument. Validating takes as long as a launch, so the result is kept."""
    if torch.compiler.is_compiling():
        return _window(rank, kernel_size, stride, dilation, is_causal, odd)
    values: list[Any] = [rank]
    items: list[Any] = []
    for value in (kernel_size, stride, dilation, is_causal):
        if type(value) is tuple or type(value) is list:
            items += value
            value = tuple(value)
        values.append(value)
    try:
        return _known_window(*values, odd, *items)
    except TypeError:  # Something has no hash.
        return _window(rank, kernel_size, stride, dilation, is_causal, odd)


@functools.lru_cache(maxsize=1024, typed=True)
def _known_window(*arguments: Any) -> Neighborhood:
    """The tuples' items follow the arguments, so that their types tell 1 from 1.0 and True as well."""
    return _window(*arguments[:6])


def _window(rank: int, kernel_size: Any, stride: Any, dilation: Any, is_causal: Any, odd: bool) -> Neighborhood:
    if isinstance(dilation, bool):
        raise ArgumentError(f"dilation must be an integer, got {dilation}; if this is for an older natten, {_CHOOSE}")
    sizes = _per_axis("kernel_size", kernel_size, rank)
    strides = _per_axis("stride", 1 if stride is None else stride, rank)
    dilations = _per_axis("dilation", 1 if dilation is None else dilation, rank)
    causal = _per_axis("is_causal", False if is_causal is None else is_causal, rank)
    try:
        pattern = Neighborhood(sizes, stride=strides, dilation=dilations, causal=causal)
    except (TypeError, ValueError) as error:
        raise translated(error) from None
    for size in sizes:
        if size < 2:
            raise ArgumentError(f"kernel_size must be at least 2 on every axis, got {kernel_size}")
        if odd and size % 2 == 0:
            raise ArgumentError(f"kernel_size must be odd for unfused calls and with rpb, got {kernel_size}")
    return pattern


def _per_axis(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    if not isinstance(value, (tuple, list)):
        value = (value,) * rank
    if len(value) != rank:
        raise ArgumentError(f"{name} must be one value, or one for each of {rank} axes, got {value!r}")
    return tuple([plain(item) for item in value])


def plain(number: Any) -> Any:
    """What follows from a shape is a tensor under `torch.jit.trace`."""
    is_number = isinstance(number, Tensor) and number.ndim == 0 and not number.requires_grad
    return number.item() if is_number else number


def of_newest(function: _Function) -> _Function:
    """Tells a program that passes an older generation's keyword how to get that generation."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        for name in keywords:
            if name in _OLDER_KEYWORDS:
                raise TypeError(f"natten 0.21 has no argument {name!r}, which is of 0.14 or 0.17: {_CHOOSE}")
        return function(*arguments, **keywords)

    return call  # type: ignore[return-value]


def unambiguous(function: _Function, place: int) -> _Function:
    """Refuses positional arguments to which generations give different meanings, for when none has been named.

    The one at `place` is a stride in 0.21 and a dilation before. The next is a dilation in 0.21 and a flag before, so
    its type tells how to read the rest, unless it is None.
    """

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if len(arguments) > place:
            step = arguments[place]
            steps = step if isinstance(step, (tuple, list)) else (step,)
            if step is not None and any([plain(each) != 1 for each in steps]):  # noqa: C419
                raise ArgumentError(
                    f"the argument after kernel_size is a stride in natten 0.21 and a dilation before, got {step!r}: "
                    f"pass it as stride= or dilation=, or {_CHOOSE}"
                )
            if len(arguments) > place + 2 and arguments[place + 1] is None and arguments[place + 2] is not None:
                raise ArgumentError(
                    "natten's generations read the third argument after kernel_size differently, got "
                    f"{arguments[place + 2]!r}: pass it by keyword, or {_CHOOSE}"
                )
        return function(*arguments, **keywords)

    return call  # type: ignore[return-value]


def function_class(apply: Callable[..., Any]) -> type:
    """Stands in for an autograd function of NATTEN's, of which programs only call `apply`."""
    return type("Function", (), {"apply": staticmethod(apply), "__module__": __name__})


def refuse_causal_bias(pattern: Any) -> None:
    if any(pattern.causal):
        raise NotImplementedError(
            f"rpb cannot be combined with is_causal={pattern.causal}; foveal.attention takes a RelativeBias with both"
        )


def check_rank(name: str, tensor: Any, ndim: int, layout: str) -> None:
    if not isinstance(tensor, Tensor):
        raise ArgumentError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.is_nested:
        raise NotImplementedError(f"{name} is a nested tensor, which only the unfused calls take")
    if tensor.ndim != ndim:
        raise ArgumentError(f"{name} must be {layout} with {ndim} axes in all, got shape {tuple(tensor.shape)}")
