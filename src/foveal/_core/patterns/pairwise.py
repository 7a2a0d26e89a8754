"""Map a function of one pair over many pairs with `torch.vmap`, as FlexAttention does with a `mask_mod`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._runtime.torch_compat import pytree
from ..tracing.indexing import isin
from .checks import check_held

Function = Callable[[Tensor, Tensor, Tensor, Tensor], Any]
_AXES = 4


def map_over_pairs(fn: Function, *indices: Tensor) -> Tensor:
    """Return `fn(b, h, i, j)` for every combination of four vectors of indices.

    The result has an axis for each vector, of size 1 if `fn` does not read that index.
    """

    def of_one_pair(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        with _BatchedIsin():
            result = fn(b.clone(), h.clone(), i.clone(), j.clone())  # It may change them, as in `h //= group`.
        if isinstance(result, bool):
            return torch.full((), result, device=j.device)
        check_held("the result of Predicate's fn", result, (torch.bool,))
        if result.numel() != 1:
            raise ValueError(f"Predicate's fn must return one bool for one pair, got shape {tuple(result.shape)}")
        return result.reshape(()).to(j.device)

    mapped: Callable[..., Tensor] = of_one_pair
    for axis in reversed(range(_AXES)):
        mapped = torch.vmap(mapped, tuple([0 if at == axis else None for at in range(_AXES)]))
    with torch.no_grad():
        result = mapped(*indices)
    return result[tuple([slice(1) if stride == 0 else slice(None) for stride in result.stride()])]


def probe(fn: Function, device: torch.device) -> tuple[bool, bool, list[Tensor]]:
    """Run `fn` on the first pair. Return whether it reads `b`, whether it reads `h`, and the tensors that it uses."""
    zeros = torch.zeros(2, dtype=torch.int64, device=device)
    operands = _Operands()

    def watched(*indices: Tensor) -> Any:
        with operands:
            return fn(*indices)

    try:
        shape = map_over_pairs(watched, zeros, zeros, zeros[:1], zeros[:1]).shape
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except RuntimeError as error:
        raise ValueError(
            "Predicate's fn must take one pair, as four tensors without axes, and run under torch.vmap: "
            f"use &, | and torch.where in place of `and`, `or` and `if`. It raised: {error}"
        ) from error
    return shape[0] > 1, shape[1] > 1, operands.tensors


class _Operands(TorchFunctionMode):
    """Collects the tensors that PyTorch's functions are called with."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.tensors += [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        return function(*args, **(kwargs or {}))


class _BatchedIsin(TorchFunctionMode):
    """Computes `torch.isin` by a binary search. `vmap` has no rule for it, and would call it once for each pair."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (isin if function is torch.isin else function)(*args, **(kwargs or {}))
