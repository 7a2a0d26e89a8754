"""Refusing a checkpoint's recomputation whose patterns hold other values than they did in its forward pass.

Autograd checks the versions of the tensors that it saves, but a checkpoint saves only its own arguments. It runs its
function again in backward, on whatever the other tensors hold by then. So each checkpoint gets a list of the patterns'
tensors that were read inside it. PyTorch does not say which checkpoints are running, so they are found on the stack.
"""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils.weak import WeakIdKeyDictionary

from .checks import can_read

_NO_CHECKPOINTS = f"{__name__.rsplit('.', 3)[0]}.", "torch._"
"""The autograd functions of these modules, compiled code among them, save what they read."""


class _Read(NamedTuple):
    """A tensor as a forward pass saw it."""

    base: weakref.ref[Tensor]
    view: tuple[object, ...]
    version: int | None
    values: Tensor | None
    """On the host, since device memory that a compiled program's CUDA graphs allocate must not outlive them."""


_reads = WeakIdKeyDictionary()
"""For each checkpoint that can still be recomputed."""


def check_unedited(tensors: Sequence[Tensor]) -> None:
    """Note these tensors in the checkpoints that are running, and raise if one that is recomputed saw other values."""
    if not tensors or torch.is_inference_mode_enabled():
        return
    running, recomputed = _running(), _recomputed()
    earlier = None if recomputed is None else _reads.get(recomputed)
    if not running and not earlier:
        return
    with torch._C._DisableTorchDispatch():  # A selective checkpoint expects the same operations in both passes.
        for tensor in filter(can_read, tensors):
            if earlier:
                _check(tensor, earlier)
            if running:
                read = _Read(weakref.ref(_base(tensor)), _view(tensor), _version(tensor), _values(tensor))
                for checkpoint in running:
                    _reads.setdefault(checkpoint, []).append(read)


def _frames() -> Iterator[FrameType]:
    """Yield this thread's frames from the innermost, as far as the start of a backward pass."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        yield frame
        frame = frame.f_back


def _saving_hooks() -> list[Any]:
    """Return the hooks that take autograd's saved tensors, from the innermost. PyTorch shows only that one."""
    autograd, pairs = torch._C._autograd, []
    while pair := autograd._top_saved_tensors_default_hooks(False):
        pairs.append(pair)
        autograd._pop_saved_tensors_default_hooks()
    for pair in reversed(pairs):
        autograd._push_saved_tensors_default_hooks(*pair)
    return [inspect.unwrap(pack) for pack, _unpack in pairs]


def _captured(name: str, hooks: Sequence[Any]) -> list[Any]:
    """Return the variables of this name that these hooks have captured."""
    closures = [hook for hook in hooks if getattr(hook, "__closure__", None)]
    cells = (pair for hook in closures for pair in zip(hook.__code__.co_freevars, hook.__closure__, strict=True))
    return [cell.cell_contents for each, cell in cells if each == name]


def is_saved_unchecked() -> bool:
    """Whether a hook other than a checkpoint's takes saved tensors. Autograd then checks no versions."""
    hook = _saving_hooks()[:1]
    return bool(hook) and not (_captured("frame", hook) or _captured("target_frame_ref", hook))


def _running() -> list[object]:
    """Return the checkpoints whose forward pass this is.

    A reentrant one is an autograd function's node. Any other is the state in the hook that takes its saved tensors.
    """
    found = _captured("frame", _saving_hooks())
    in_operator = torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.AutogradFunctionality)
    if in_operator or not torch._C._is_fwd_grad_enabled():  # Unlike `no_grad`, a function turns off both modes.
        for frame in _frames():
            code = frame.f_code
            if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
                node = frame.f_locals.get(code.co_varnames[0])
                if isinstance(node, BackwardCFunction) and not frame.f_globals["__name__"].startswith(_NO_CHECKPOINTS):
                    found.append(node)
    return found


def _recomputed() -> object | None:
    """Return what may be a checkpoint that runs its function again, as `_running` named it."""
    node = torch._C._current_autograd_node()
    if node is None:
        return None
    if any(frame.f_code.co_name == "unpack_hook" for frame in _frames()):
        return next((reference() for reference in _captured("target_frame_ref", _saving_hooks())), None)
    return node if isinstance(node, BackwardCFunction) else None


def _base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _view(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def _describes_sequences(tensor: Tensor) -> bool:
    """Whether it is shaped as lengths, offsets and padding masks are, with one row for all queries.

    Others may be too large to copy, or be chosen from activations, which a recomputation may round differently.
    """
    return not tensor.is_floating_point() and (tensor.ndim < 2 or tensor.shape[-2] == 1)


def _values(tensor: Tensor) -> Tensor | None:
    is_compared = _describes_sequences(tensor) or tensor.is_inference()
    return tensor.to("cpu", non_blocking=True, copy=True) if is_compared else None


def _check(tensor: Tensor, reads: list[_Read]) -> None:
    """Only a tensor that has been written to, or that has no version, makes this wait for the device."""
    message = (
        f"a pattern's {tensor.dtype} tensor of shape {tuple(tensor.shape)}, or what it is computed from, was modified "
        "by an inplace operation after the forward pass that a checkpoint now repeats. Edit it after backward, or give "
        "each forward pass a clone"
    )

    def equals(values: Tensor) -> Tensor:
        return (tensor == values.to(tensor.device, non_blocking=True)).all()

    own = [read for read in reads if read.base() is _base(tensor) and read.view == _view(tensor)]
    for read in own:
        is_unwritten = read.version is not None and read.version == _version(tensor)
        if not is_unwritten and (read.values is None or not equals(read.values)):
            raise RuntimeError(message)
    if _describes_sequences(tensor):  # It may be computed anew, or written to by NumPy, which counts no versions.
        copies = [read.values for read in own[:1] or reads if read.values is not None]
        matches = [equals(copy) for copy in copies if (copy.shape, copy.dtype) == (tensor.shape, tensor.dtype)]
        if matches:
            torch._assert_async(torch.stack(matches).any(), message)
