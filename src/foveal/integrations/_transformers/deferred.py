"""A mask that is an ordinary tensor to whoever looks at it, and costs nothing until then.

Models and `generate` pass masks around as 4-D tensors, and some models slice them or add them to logits of their own.
All of them handle the float mask of eager attention, so that is what these stand for.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.comptime import comptime
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.utils._pytree import tree_map_only

from .pairs import Pairs

_PROPERTIES = "shape", "ndim", "dtype", "device", "layout", "requires_grad", "is_cuda", "is_cpu", "is_meta", "is_nested"
_METADATA = (
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.get_device, Tensor.is_floating_point, torch.is_floating_point),
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
)


class Deferred(Tensor):
    """Its own storage is one NaN, so that whatever gets past `__torch_function__` does not go unnoticed."""

    _foveal_pairs: Pairs | None
    _make: Callable[[], Tensor]
    _made: Tensor | None

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _METADATA or _is_being_inspected():
            with torch._C.DisableTorchFunctionSubclass():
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
        args, kwargs = tree_map_only(Deferred, Deferred._dense, (args, kwargs))
        return function(*args, **kwargs)

    def _moved(self, device: torch.device) -> Tensor:
        make = self._make
        return defer(self._foveal_pairs, lambda: make().to(device), tuple(self.shape), self.dtype, device)

    def _dense(self) -> Tensor:
        """Once it is out, it may be edited in place, so it replaces the pairs."""
        if self._made is None:
            if torch.compiler.is_dynamo_compiling() and _is_in_a_subgraph():
                return self._make()
            self._made, self._foveal_pairs = self._make(), None
        return self._made


@torch.compiler.assume_constant_result
def _is_in_a_subgraph() -> bool:
    """Such as a checkpoint, which may change nothing outside itself."""
    return not InstructionTranslator.current_tx().output.is_root_tracer()


def _is_being_inspected() -> bool:
    """Dynamo looks at the strides, storage and flags of an input while it compiles, apart from the code it traces."""
    return not torch.compiler.is_dynamo_compiling() and torch._guards.CompileContext.try_get() is not None


def defer(
    pairs: Pairs | None, make: Callable[[], Tensor], shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    stand_in = torch.empty_strided(shape, (0,) * len(shape), dtype=dtype, device=device).fill_(math.nan)
    mask = Tensor._make_subclass(Deferred, stand_in)
    mask._foveal_pairs, mask._make, mask._made = pairs, make, None
    return mask


def labelled(mask: Tensor, pairs: Pairs) -> Tensor:
    """The same for a mask that exists. Tensors derived from it do not inherit the label, and an edit voids it."""
    if not torch.compiler.is_compiling():
        if mask.is_inference():  # It would keep no count of edits.
            with torch.inference_mode(False):
                mask = mask.clone()
        mask._foveal_version = mask._version  # type: ignore[attr-defined]
    mask._foveal_pairs = pairs  # type: ignore[attr-defined]
    return mask


_traced = threading.local()


def _note_edits(context: Any) -> None:
    """Dynamo's stand-in for a tensor counts the edits within the graph. Traced code itself cannot branch on that."""
    _traced.is_edited = context.get_local("mask").as_fake()._version > 0


@torch.compiler.assume_constant_result
def _noted() -> bool:
    return _traced.is_edited


def _is_edited(mask: Tensor) -> bool:
    if torch.compiler.is_dynamo_compiling():
        comptime(_note_edits)
        return _noted()
    return (
        not torch.compiler.is_compiling() and hasattr(mask, "_foveal_version") and mask._foveal_version != mask._version
    )


def pairs_of(mask: Tensor) -> Pairs | None:
    if not hasattr(mask, "_foveal_pairs") or (not isinstance(mask, Deferred) and _is_edited(mask)):
        return None
    return mask._foveal_pairs


def dense(mask: Tensor) -> Tensor:
    return mask._dense() if isinstance(mask, Deferred) else mask
