"""Handing a checkpoint's recomputation the masks and block lists of its forward pass.

One that the checkpointed function computes may come out differently the second time: because its source was edited,
or because a top-k rounds another way. Neither can be told from the other, and the gradient needs the first result. So
that is kept, as bits, on the host: device memory that a compiled program's CUDA graphs allocate must not outlive them.
"""

from __future__ import annotations

import math
import operator
import weakref
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.weak import WeakIdKeyDictionary

from ..._runtime import torch_compat
from .base import PACKAGE, Pattern
from .blocks import Blocks, Mask, unexpanded
from .cells import Cells, packed
from .checkpoints import (
    base_of,
    frames,
    is_eager_call,
    is_selective,
    recomputed_checkpoint,
    running_checkpoints,
    version_of,
    view_of,
)
from .checks import can_read
from .edits import describes_sequences
from .joins import Joined

_BOOLS_AT_ONCE = 1 << 26


class _Copy(NamedTuple):
    """A tensor's values on the host, and which tensor they are from."""

    base: weakref.ref[Tensor]
    view: tuple[object, ...]
    version: int | None
    data: Tensor
    """Bools are packed into bits. Axes that only repeat are left out."""
    data_shape: torch.Size
    shape: torch.Size

    def is_of(self, tensor: Tensor) -> bool:
        return self.base() is base_of(tensor) and self.view == view_of(tensor)


@dataclass
class _Log:
    """What one checkpoint's forward pass has read."""

    copies: dict[Hashable, list[list[_Copy]]] = field(default_factory=dict)
    """For each line of code and kind of pattern, the tensors of each call in turn."""
    calls: Counter[Hashable] = field(default_factory=Counter)
    """How many of those calls each backward pass has repeated."""
    bases: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    may_skip: bool = False
    """Whether a selective checkpoint may skip its operators, so that their order does not tell them apart."""


_logs = WeakIdKeyDictionary()
"""For each checkpoint that can still be recomputed."""
_latest = WeakIdKeyDictionary()
"""The last copy of each tensor, so that layers which share a mask copy it once."""
_for_backward = WeakIdKeyDictionary()
"""Compiled code saves the tensor that it has recomputed. For its storage, the copy that backward must use instead."""


def as_in_forward(pattern: Pattern, *, in_operator: bool = False) -> Pattern:
    """Return the pattern with the masks and block lists that it had in the forward pass, if a checkpoint repeats that.

    In a checkpoint's forward pass, note them. Compiled code runs none of foveal's Python but the operators, which
    therefore call this too, `in_operator`.
    """
    if isinstance(pattern, Joined):
        parts = tuple([as_in_forward(part, in_operator=in_operator) for part in pattern.parts])
        return pattern if all(map(operator.is_, parts, pattern.parts)) else type(pattern)(parts)
    is_kept = isinstance(pattern, (Blocks, Cells)) or (
        isinstance(pattern, Mask) and not describes_sequences(pattern.visible)
    )
    if not is_kept or torch.is_inference_mode_enabled():
        return pattern
    running, recomputed, tensors = running_checkpoints(), recomputed_checkpoint(), pattern._tensors()
    if (not running and recomputed is None) or not all(map(can_read, tensors)):
        return pattern
    may_skip = in_operator and is_selective()
    if may_skip and is_eager_call():
        return pattern  # `attention` has restored it.
    with torch_compat.disable_dispatch():  # A selective checkpoint expects the same operations in both passes.
        key = None if in_operator else _caller(), type(pattern).__name__, tuple(pattern._numbers()), tensors[0].shape
        if recomputed is not None and recomputed not in _logs:
            copies = [_saved_for_backward(tensor) if in_operator else None for tensor in tensors]
        else:
            copies = _repeat(recomputed, key, tensors, in_operator)
            _note([_logs.setdefault(checkpoint, _Log()) for checkpoint in running], key, tensors, copies, may_skip)
        if not any(copies):
            return pattern
        restored = [
            tensor if copy is None else _restore(copy, tensor) for tensor, copy in zip(tensors, copies, strict=True)
        ]
    return pattern._from_numbers(pattern._numbers(), *restored)


def _caller() -> Hashable:
    """Return the place in the code from which the core was called. A pass may skip some calls, as for a cache."""
    inside = f"{PACKAGE}._core.", "torch."
    outside = (frame for frame in frames() if not frame.f_globals.get("__name__", "").startswith(inside))
    return next(((frame.f_code.co_filename, frame.f_lineno) for frame in outside), ())


def _repeat(checkpoint: object | None, key: Hashable, tensors: list[Tensor], in_operator: bool) -> list[_Copy | None]:
    """Return the forward pass's copy of each tensor, or None for one that needs none: `edits` checks its version."""
    copies: list[_Copy | None] = [None] * len(tensors)
    if checkpoint is None:
        return copies
    log, counted = _logs[checkpoint], (torch_compat.current_backward_id(), key)
    calls, call = log.copies.get(key, []), log.calls[counted]
    log.calls[counted] += 1
    if in_operator and log.may_skip:
        call = 0 if len(calls) == 1 else len(calls)
        if len(calls) > 1:
            _assert_among(tensors, calls)
    if call < len(calls):
        copies = [None if copy.is_of(tensor) else copy for tensor, copy in zip(tensors, calls[call], strict=True)]
    if in_operator:
        for tensor, copy in zip(tensors, copies, strict=True):
            views = _for_backward.setdefault(tensor.untyped_storage(), {})
            views[view_of(tensor)] = copy
            torch_compat.call_after_backward(views.clear)  # The tensor may be the user's, and be used again.
    return copies


def _assert_among(tensors: list[Tensor], calls: list[list[_Copy]]) -> None:
    """Assert on the device that each tensor equals that of one of the calls, without knowing which call this is."""
    for tensor, copies in zip(tensors, zip(*calls, strict=True), strict=True):
        if not any(copy.is_of(tensor) for copy in copies):
            matches = [(_restore(copy, tensor) == tensor).all() for copy in copies if copy.shape == tensor.shape]
            torch_compat.assert_async(
                torch.stack([tensor.new_zeros((), dtype=torch.bool), *matches]).any(),
                f"a pattern's {tensor.dtype} tensor of shape {tuple(tensor.shape)} was modified after the forward pass "
                "that a selective checkpoint now repeats. Give each call of attention in compiled code its own "
                "checkpoint, or compute the tensor outside the checkpoint",
            )


def _saved_for_backward(tensor: Tensor) -> _Copy | None:
    return _for_backward.get(tensor.untyped_storage(), {}).get(view_of(tensor)) if _for_backward else None


def _note(logs: list[_Log], key: Hashable, tensors: list[Tensor], copies: list[_Copy | None], may_skip: bool) -> None:
    """Add a call to the logs of the running checkpoints, with `copies` in place of the tensors that have one."""
    if logs:
        call = [copy or _copy(tensor, logs) for tensor, copy in zip(tensors, copies, strict=True)]
        for log in logs:
            log.copies.setdefault(key, []).append(call)
            log.may_skip |= may_skip


def _copy(tensor: Tensor, logs: list[_Log]) -> _Copy:
    """Start a copy to the host, unless an earlier checkpoint has made it.

    Within one checkpoint a version proves nothing, since compiled code reuses its buffers and counts no writes.
    """
    base, version = base_of(tensor), version_of(tensor)
    copy, is_read_again = _latest.get(base), any(base in log.bases for log in logs)
    if copy is None or is_read_again or version is None or copy.version != version or not copy.is_of(tensor):
        values = unexpanded(tensor)
        data = _to_bits(values) if values.dtype == torch.bool else values
        on_host = data.to("cpu", non_blocking=True, copy=data is values)
        copy = _latest[base] = _Copy(weakref.ref(base), view_of(tensor), version, on_host, values.shape, tensor.shape)
    for log in logs:
        log.bases[base] = True
    return copy


def _to_bits(bools: Tensor) -> Tensor:
    pieces = bools.reshape(-1).split(_BOOLS_AT_ONCE)
    return torch.cat([packed(pad(piece, (0, -len(piece) % 8)) if len(piece) % 8 else piece) for piece in pieces])


def _restore(copy: _Copy, like: Tensor) -> Tensor:
    values = copy.data.to(like.device, non_blocking=True)
    if like.dtype == torch.bool:
        shifts = torch.arange(8, dtype=torch.uint8, device=like.device)
        values = (values[:, None] >> shifts).bitwise_and_(1).view(torch.bool).flatten()[: math.prod(copy.data_shape)]
    return values.reshape(copy.data_shape).expand(copy.shape)
