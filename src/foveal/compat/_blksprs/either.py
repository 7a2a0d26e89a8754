"""One function for a name that 1.4 and 2 both have in the same module. The arguments tell which is meant."""

from __future__ import annotations

import functools
import inspect
import numbers
from collections.abc import Callable
from typing import Any

from torch import Tensor

Function = Callable[..., Any]
_HINT = "triton_block_size"


def either(new: Function, old: Function) -> Function:
    new_names, old_names = (list(inspect.signature(function).parameters) for function in (new, old))
    hint_at, takes_dim = old_names.index(_HINT), "dim" in new_names
    ends_with_cache = new_names[hint_at : hint_at + 1] == ["layout_cache"]
    takes_data = "preprocess_data" in old_names
    fewest = 0 if takes_dim else hint_at if takes_data else hint_at + 1  # With fewer arguments, a call is a new one.

    def is_old(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if takes_dim:
            return isinstance(args[2], (Tensor, tuple, list)) if len(args) > 2 else "dim" not in kwargs
        if _HINT in kwargs or "preprocess_data" in kwargs:
            return True
        if takes_data and len(args) >= hint_at and isinstance(args[hint_at - 1], dict):
            return True
        if len(args) != hint_at + 1 or isinstance(args[hint_at], (bool, dict)):
            return False
        return isinstance(args[hint_at], numbers.Integral) or not ends_with_cache

    @functools.wraps(new)
    def function(*args: Any, **kwargs: Any) -> Any:
        if not kwargs and len(args) < fewest:
            return new(*args)
        return (old if is_old(args, kwargs) else new)(*args, **kwargs)

    return function
