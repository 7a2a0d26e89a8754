"""Refusing a checkpoint's recomputation whose patterns hold other values than they did in its forward pass.

Autograd checks the versions of the tensors that it saves, but a checkpoint saves only its own arguments. It runs its
function again in backward, on whatever the other tensors hold by then. So each checkpoint gets a list of the patterns'
tensors that were read inside it.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..._runtime.torch_compat import assert_async, disable_dispatch
from .checkpoints import base_of, may_be_in_checkpoint, recomputed_checkpoint, running_checkpoints, version_of, view_of
from .checks import can_read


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
    if not tensors or not may_be_in_checkpoint() or torch.is_inference_mode_enabled():
        return
    running, recomputed = running_checkpoints(), recomputed_checkpoint()
    earlier = None if recomputed is None else _reads.get(recomputed)
    if not running and not earlier:
        return
    with disable_dispatch():  # A selective checkpoint expects the same operations in both passes.
        for tensor in filter(can_read, tensors):
            if earlier:
                _check(tensor, earlier)
            if running:
                read = _Read(weakref.ref(base_of(tensor)), view_of(tensor), version_of(tensor), _values(tensor))
                for checkpoint in running:
                    _reads.setdefault(checkpoint, []).append(read)


def describes_sequences(tensor: Tensor) -> bool:
    """Whether it is shaped as lengths, offsets and padding masks are, with one row for all queries.

    Others may be chosen from activations, which a recomputation may round differently: see `recomputing`.
    """
    return not tensor.is_floating_point() and (tensor.ndim < 2 or tensor.shape[-2] == 1)


def _values(tensor: Tensor) -> Tensor | None:
    is_compared = describes_sequences(tensor) or tensor.is_inference()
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

    own = [read for read in reads if read.base() is base_of(tensor) and read.view == view_of(tensor)]
    for read in own:
        is_unwritten = read.version is not None and read.version == version_of(tensor)
        if not is_unwritten and (read.values is None or not equals(read.values)):
            raise RuntimeError(message)
    if describes_sequences(tensor):  # It may be computed anew, or written to by NumPy, which counts no versions.
        copies = [read.values for read in own[:1] or reads if read.values is not None]
        matches = [equals(copy) for copy in copies if (copy.shape, copy.dtype) == (tensor.shape, tensor.dtype)]
        if matches:
            assert_async(torch.stack(matches).any(), message)
