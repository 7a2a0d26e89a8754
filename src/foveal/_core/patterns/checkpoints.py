"""Finding the activation checkpoints that are running or being recomputed.

PyTorch does not say which they are, so they are found on the stack. A reentrant checkpoint is named by its autograd
function's node, and any other by the state in the hook that takes its saved tensors.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ..._runtime import torch_compat

_PACKAGE = __name__.rsplit(".", 3)[0]
_NO_CHECKPOINTS = f"{_PACKAGE}.", "torch._"
"""The autograd functions of these modules, compiled code among them, save what they read."""


def frames() -> Iterator[FrameType]:
    """Yield this thread's frames from the innermost, as far as the start of a backward pass."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != torch_compat.RUN_BACKWARD:
        yield frame
        frame = frame.f_back


def is_selective() -> bool:
    """Whether a selective checkpoint runs this operator, which its recomputation may then skip."""
    return any(map(torch_compat.is_selective_checkpoint, frames()))


def is_eager_call() -> bool:
    """Whether `attention` has called this operator, and not a compiled or exported program."""
    return any(frame.f_globals.get("__name__") == f"{_PACKAGE}._core.ops.attention" for frame in frames())


def may_be_in_checkpoint() -> bool:
    """Whether one of the next two functions could find a checkpoint. This takes a fraction of their time."""
    return (
        torch_compat.innermost_saving_hooks() is not None
        or torch_compat.is_below_autograd()
        or not torch_compat.is_forward_ad_enabled()
        or torch_compat.current_autograd_node() is not None
    )


def running_checkpoints() -> list[object]:
    """Return the checkpoints whose forward pass this is.

    If a recomputation skips a program's operator, only the backward operator sees the recomputed pattern. So under a
    selective checkpoint the program's own autograd node counts as one too.
    """
    found = torch_compat.saving_checkpoints()
    # Unlike `no_grad`, an autograd function turns off both modes.
    if torch_compat.is_below_autograd() or not torch_compat.is_forward_ad_enabled():
        excluded: tuple[str, ...] = _NO_CHECKPOINTS
        for frame in frames():
            code = frame.f_code
            if torch_compat.is_selective_checkpoint(frame) and not is_eager_call():
                excluded = ()
            elif code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
                node = frame.f_locals.get(code.co_varnames[0])
                if isinstance(node, BackwardCFunction) and not frame.f_globals["__name__"].startswith(excluded):
                    found.append(node)
    return list(dict.fromkeys(found))  # One `forward` may call another with the same node.


def recomputed_checkpoint() -> object | None:
    """Return the checkpoint that runs its function again. Any autograd function in backward may be one."""
    node = torch_compat.current_autograd_node()
    if node is None:
        return None
    if any(frame.f_code.co_name == "unpack_hook" for frame in frames()):
        return torch_compat.recomputing_checkpoint()
    return node if isinstance(node, BackwardCFunction) else None


def base_of(tensor: Tensor) -> Tensor:
    base = torch_compat.view_base(tensor)
    return tensor if base is None else base


def view_of(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def version_of(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else torch_compat.tensor_version(tensor)
