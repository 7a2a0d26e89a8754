"""A mask that is an ordinary tensor to whoever looks at it, and costs nothing until then.

Models and `generate` pass masks around as 4-D tensors, and some models slice them or add them to logits of their own.
All of them handle the float mask of eager attention, so that is what these stand for.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._core.ops.autograd import is_intercepted
from ..._runtime import torch_compat
from ..._runtime.lifetimes import is_capturing
from .pairs import Pairs

_PROPERTIES = "shape", "ndim", "dtype", "device", "layout", "requires_grad", "is_cuda", "is_cpu", "is_meta", "is_nested"
_METADATA = (
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.get_device, Tensor.is_floating_point, torch.is_floating_point),
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
    Tensor.grad.__get__,  # type: ignore[union-attr]  # A reentrant checkpoint asks it of its arguments.
)


class Deferred(Tensor):
    """Unless the mask exists, its storage is one NaN, so that what gets past `__torch_function__` is noticed."""

    _foveal_pairs: Pairs | None
    _make: Callable[[], Tensor]
    _made: Tensor | None

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _METADATA or _is_being_inspected():
            with torch_compat.disable_subclass_functions():
                return function(*args, **kwargs)
        mask = args[0] if args else None
        if isinstance(mask, Deferred) and mask._foveal_pairs is not None:
            # Activation checkpointing and models that are spread over devices.
            if function in (Tensor.detach, Tensor.contiguous):
                return mask
            if function is Tensor.to and not any(isinstance(arg, Tensor) for arg in args[1:]):
                target = torch.empty(0, dtype=mask.dtype, device=mask.device).to(*args[1:], **kwargs)
                if target.dtype == mask.dtype and not kwargs.get("copy"):
                    return mask if target.device == mask.device else mask._moved(target.device)
        args, kwargs = torch_compat.pytree.tree_map_only(Deferred, Deferred._dense, (args, kwargs))
        return function(*args, **kwargs)

    def _moved(self, device: torch.device) -> Tensor:
        if self._made is not None:
            return labelled(self._made.to(device), self._foveal_pairs)
        make = self._make
        return defer(self._foveal_pairs, lambda: make().to(device), tuple(self.shape), self.dtype, device)

    def _dense(self) -> Tensor:
        """Once it is out, it may be edited in place, so it replaces the pairs."""
        made = self._make() if self._made is None else self._made
        # A subgraph, such as a checkpoint, may change nothing outside itself.
        in_subgraph = torch.compiler.is_dynamo_compiling() and torch_compat.is_tracing_subgraph()
        if self._foveal_pairs is not None and not in_subgraph:
            self._made, self._foveal_pairs = made, None
        return made


def _is_being_inspected() -> bool:
    """Dynamo looks at the strides, storage and flags of an input while it compiles, apart from the code it traces."""
    return not torch.compiler.is_dynamo_compiling() and torch_compat.is_in_compiler()


def _new_nan(dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.full((), math.nan, dtype=dtype, device=device)


_shared_nan = functools.cache(_new_nan)


def defer(
    pairs: Pairs | None, make: Callable[[], Tensor], shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    nan = _new_nan(dtype, device) if is_intercepted() or is_capturing(device) else _shared_nan(dtype, device)
    mask = torch_compat.make_subclass(Deferred, nan.as_strided(shape, (0,) * len(shape)))
    mask._foveal_pairs, mask._make, mask._made = pairs, make, None
    return mask


def labelled(mask: Tensor, pairs: Pairs | None) -> Tensor:
    """Attach pairs to a mask that exists. In compiled code, the compiler drops the mask if nothing reads it.

    It becomes a `Deferred`, since Dynamo has no guard that tells whether a plain tensor has been edited. The tracer of
    `torch.export` takes no subclass, but its masks stay within one trace, which counts their edits.
    """
    if torch.compiler.is_dynamo_compiling() or not torch.compiler.is_compiling():
        made, mask = mask, mask.as_subclass(Deferred)
        mask._made = made
    else:
        mask._foveal_version = torch_compat.tensor_version(mask)  # type: ignore[attr-defined]
    mask._foveal_pairs = pairs  # type: ignore[attr-defined]
    return mask


def pairs_of(mask: Tensor) -> Pairs | None:
    """Return the pairs that a mask stands for, unless it is someone else's or may have been edited."""
    if isinstance(mask, Deferred):
        return mask._foveal_pairs
    if not torch.compiler.is_dynamo_compiling() and getattr(mask, "_foveal_version", None) is not None:
        return mask._foveal_pairs if mask._foveal_version == torch_compat.tensor_version(mask) else None  # type: ignore[attr-defined]
    return None


def shape_of(mask: Tensor) -> torch.Size:
    """Return a mask's shape, without the detour through `__torch_function__`."""
    if torch.compiler.is_compiling():
        return mask.shape
    with torch_compat.disable_subclass_functions():
        return mask.shape


def dense(mask: Tensor) -> Tensor:
    return mask._dense() if isinstance(mask, Deferred) else mask
