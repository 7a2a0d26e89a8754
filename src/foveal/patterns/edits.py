"""Refusing a tensor that was edited in place between a checkpointed forward pass and its recomputation.

Autograd checks the versions of the tensors that it saves, but a checkpoint saves only its own arguments. It runs its
function again in backward, on whatever the other tensors hold by then. So each use of a pattern's tensor is logged
here, with its version and autograd's sequence number, which counts the nodes that a thread has made. The number of the
node that a recomputation serves then says whether its forward pass came before the edit.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils.weak import WeakIdKeyDictionary

from .checks import can_read


@dataclass
class _Uses:
    """The forward calls that have read a tensor at one version. Times are sequence numbers."""

    version: int | Tensor
    """A copy of the values stands in for it in a tensor from inference mode, which has none."""
    thread: threading.Thread
    first: int = 0
    last: int = 0
    last_before: int = 0
    """The last use of an earlier version. With `first`, it stays 0 if the same thread made none."""
    first_is_enclosed: bool = False
    """Whether the first use was inside an autograd function, such as a reentrant checkpoint, whose node is older."""
    passed_in: int | None = None
    """The running backward pass in which the tensor has been checked."""


_uses = WeakIdKeyDictionary()


def check_unedited(tensors: Iterable[Tensor]) -> None:
    """In a forward pass, log that these tensors are read. In backward, raise if one has changed since its forward."""
    if torch.is_inference_mode_enabled():
        return
    node = torch._C._current_autograd_node()
    for tensor in tensors:
        owner = tensor if tensor._base is None else tensor._base  # Views share their base's version.
        if not can_read(tensor):  # A CUDA graph's replays will use it unseen.
            _uses.pop(owner, None)
        elif node is None:
            _log(owner)
        elif (uses := _uses.get(owner)) is not None:
            _check(owner, uses, node)


def _is_current(tensor: Tensor, uses: _Uses) -> bool:
    return torch.equal(tensor, uses.version) if isinstance(uses.version, Tensor) else tensor._version == uses.version


def _has_saving_hooks() -> bool:
    """Whether hooks take the tensors that autograd saves, as in a checkpoint that is not reentrant."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def _log(tensor: Tensor) -> None:
    in_function = not torch._C._is_fwd_grad_enabled()  # Unlike `no_grad`, an autograd function turns off both modes.
    uses, now, thread = _uses.get(tensor), torch._C._autograd._get_sequence_nr(), threading.current_thread()
    if uses is None and tensor.is_inference() and not (in_function or _has_saving_hooks()):
        return  # Outside any checkpoint, and comparing values would wait for the device.
    if uses is None or uses.thread is not thread or not _is_current(tensor, uses):
        before, uses = uses, _Uses(tensor.clone() if tensor.is_inference() else tensor._version, thread)
        if before is not None and before.thread is thread:
            in_operator = torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.AutogradFunctionality)
            uses.first, uses.last_before, uses.first_is_enclosed = now, before.last, in_function or in_operator
        _uses[tensor] = uses
    uses.last, uses.passed_in = now, None


def _check(tensor: Tensor, uses: _Uses, node: Any) -> None:
    task = torch._C._current_graph_task_id()
    # A reentrant checkpoint starts a backward pass of its own, over nodes that another thread may have numbered.
    is_nested = uses.passed_in not in (None, task)
    oldest = uses.last_before if uses.first_is_enclosed and isinstance(node, BackwardCFunction) else uses.first
    if not _is_current(tensor, uses) or (not is_nested and node._sequence_nr() < oldest):
        raise RuntimeError(
            f"a pattern's {tensor.dtype} tensor of shape {tuple(tensor.shape)} was modified by an inplace operation "
            "after the forward pass that backward, or its checkpoint, now repeats. Edit it after backward, or give "
            "each forward pass a clone"
        )
    if uses.passed_in is None:
        uses.passed_in = task
        torch.autograd.Variable._execution_engine.queue_callback(lambda: setattr(uses, "passed_in", None))
