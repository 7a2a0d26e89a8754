"""Predicates that are written for one pair at a time, as FlexAttention's are.

Most mean the same for a whole piece of pairs, which is faster. One that sums over a token's coordinates without naming
the axis, or picks one by `places[i][0]`, would take in other pairs there. It is mapped over the pairs instead.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

Function = Callable[..., Any]
_AXES = 4
_AXIS_AT = {
    **dict.fromkeys(("all", "any", "sum", "prod", "mean", "median", "std", "var", "logsumexp", "count_nonzero"), 1),
    **dict.fromkeys(("max", "min", "amax", "amin", "argmax", "argmin", "sort", "argsort", "cumsum", "cumprod"), 1),
    **dict.fromkeys(("softmax", "log_softmax", "flip", "unbind", "select", "narrow", "gather", "index_select"), 1),
    **dict.fromkeys(("norm", "linalg_norm", "linalg_vector_norm", "normalize", "cosine_similarity", "cross"), 2),
    **dict.fromkeys(("topk", "roll", "diff", "split", "chunk"), 2),
}
"""Where functions take an axis among their positional arguments."""
_FIRST_BY_DEFAULT = "unbind", "split", "chunk", "roll"


class _Derived(NamedTuple):
    tensor: Tensor
    """Held, so that no other takes its id."""
    is_mixed: bool = False
    is_stack: bool = False
    """Its first axis is then none of the indices'."""


class Watch(TorchFunctionMode):
    """Follows what is computed from the indices, to tell what has lost their axes or has worked along them."""

    def __init__(self, indices: list[Tensor]) -> None:
        super().__init__()
        self._derived = {id(index): _Derived(index) for index in indices}

    def has_mixed(self, value: Any) -> bool:
        return id(value) in self._derived and self._derived[id(value)].is_mixed

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), getattr(function, "__name__", "")
        read = () if name.startswith("new_") else args[:1] if name in ("to", "type_as") else (args, kwargs)
        sources = [self._derived[id(each)] for each in tree_leaves(read) if id(each) in self._derived]
        if sources:
            first = self._derived.get(id(args[0])) if args else None
            is_along = first is not None and not first.is_stack and _counts_from_the_front(name, args, kwargs or {})
            is_mixed = is_along or any(source.is_mixed for source in sources)
            for each in tree_leaves(result):
                if isinstance(each, Tensor):
                    self._derived[id(each)] = _Derived(each, is_mixed or each.ndim < _AXES, name == "stack")
        return result


def _counts_from_the_front(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call names an axis of its first argument that way, as `x[0]` and `x.sum(0)` do."""
    if name == "__getitem__":
        return (args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]) is not Ellipsis
    place = _AXIS_AT.get(name, len(args))
    given = args[place] if place < len(args) else 0 if name in _FIRST_BY_DEFAULT else None
    axes = next((kwargs[word] for word in ("dim", "dims", "axis") if word in kwargs), given)
    return any(type(axis) is int and axis >= 0 for axis in tree_leaves(axes))


def mapped(fn: Function) -> Function:
    """It takes indices along one of four axes each. Its result has size 1 along those that `fn` does not read."""

    def over_pairs(*indices: Tensor) -> Tensor:
        function = fn
        for axis in reversed(range(_AXES)):
            function = torch.vmap(function, tuple(0 if at == axis else None for at in range(_AXES)))
        result = function(*[index.flatten() for index in indices])
        return result[tuple(slice(None if stride else 1) for stride in result.stride())]

    return over_pairs
