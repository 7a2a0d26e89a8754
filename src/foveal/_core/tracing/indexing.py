"""Subscripts and `torch.isin` for traced tensors, in operators that never ask for a tensor's value."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def _is_position(index: Any) -> bool:
    return isinstance(index, Tensor) and index.ndim == 0 and index.dtype not in (torch.bool, torch.uint8)


def subscript(tensor: Tensor, indices: Any) -> Tensor:
    """Return `tensor[indices]`. PyTorch would turn an index that has no axes into a Python int."""
    indices = list(indices) if isinstance(indices, tuple) else [indices]
    skipped = tensor.ndim - len([each for each in indices if each is not None and each is not ...])
    if skipped < 0:
        raise IndexError(f"too many indices for a tensor of shape {tuple(tensor.shape)}")
    axis, rest = 0, []
    for index in indices:
        if _is_position(index):
            tensor = torch.ops.aten.index.Tensor(
                tensor, [*[None] * axis, index if index.itemsize > 2 else index.long()]
            )
        else:
            if isinstance(index, list) and index and all([type(each) is int for each in index]):  # noqa: C419
                index = torch.stack([tensor.new_full((), each, dtype=torch.int64) for each in index])
            rest.append(index)
            axis += skipped if index is ... else 0 if index is None else 1
    return tensor[tuple(rest)] if rest else tensor


class Subscripts(TorchFunctionMode):
    """Has `subscript` serve all subscripts."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (subscript if function is Tensor.__getitem__ or function is operator.getitem else function)(
            *args, **(kwargs or {})
        )


def isin(elements: Any, test_elements: Any, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    """Compute `torch.isin` by a binary search. `vmap` has no rule for it, and would call it once for each pair."""
    if not (isinstance(elements, Tensor) and isinstance(test_elements, Tensor)):
        return torch.isin(elements, test_elements, invert=invert)
    members, count = test_elements.flatten().sort().values, test_elements.numel()
    place, step = torch.zeros_like(elements, dtype=torch.int64), 1
    while 2 * step < count:
        step *= 2
    while step > 0 and count > 1:  # `torch.searchsorted` would warn of the strides that `vmap` gives it.
        further = (place + step).clamp(max=count - 1)
        place, step = torch.where(members[further] <= elements, further, place), step // 2
    found = members[place] == elements if count else place != 0
    return ~found if invert else found
