"""Predicates that are written for one pair at a time, as FlexAttention's are.

Most mean the same for a whole piece of pairs, which is faster. One that sums over a token's coordinates without naming
the axis, or picks one by `places[i][0]`, would take in other pairs there. It is mapped over the pairs instead.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

Function = Callable[..., Any]
_AXES = 4


class Watch(TorchFunctionMode):
    """Follows what is computed from the indices, to tell what has lost their axes or has been cut along them."""

    def __init__(self, indices: list[Tensor]) -> None:
        super().__init__()
        self._derived = {id(index): (index, False) for index in indices}
        """Each is held, so that no other tensor takes its id."""

    def has_mixed(self, value: Any) -> bool:
        return id(value) in self._derived and self._derived[id(value)][1]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "")
        sources = [each for each in tree_leaves((args, kwargs)) if id(each) in self._derived]
        if sources and not name.startswith("new_"):
            is_cut = function is Tensor.__getitem__ and id(args[0]) in self._derived and not _skips_axes(args[1])
            is_mixed = is_cut or any(map(self.has_mixed, sources)) or _names_a_leading_axis(name, args, kwargs)
            for each in tree_leaves(result):
                if isinstance(each, Tensor):
                    self._derived[id(each)] = each, is_mixed or each.ndim < _AXES
        return result


def _skips_axes(key: Any) -> bool:
    return (key[0] if isinstance(key, tuple) and key else key) is Ellipsis


def _names_a_leading_axis(name: str, args: Any, kwargs: Any) -> bool:
    """As `sum(0)` and `unbind()` do."""
    if name not in ("all", "any", "sum", "prod", "mean", "amax", "amin", "max", "min", "norm", "unbind", "select"):
        return False
    place = 2 if name == "norm" else 1
    dim = (kwargs or {}).get("dim", args[place] if len(args) > place else 0 if name == "unbind" else None)
    return isinstance(dim, int) and dim >= 0


def mapped(fn: Function) -> Function:
    """It takes indices along one of four axes each. Its result has size 1 along those that `fn` does not read."""

    def over_pairs(*indices: Tensor) -> Tensor:
        function = fn
        for axis in reversed(range(_AXES)):
            function = torch.vmap(function, tuple(0 if at == axis else None for at in range(_AXES)))
        result = function(*[index.flatten() for index in indices])
        return result[tuple(slice(None if stride else 1) for stride in result.stride())]

    return over_pairs
