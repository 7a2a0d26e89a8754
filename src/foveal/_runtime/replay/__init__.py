"""Repeating a call's allocations and launches without the Python that worked them out. Private.

That Python takes longer than a small kernel. So a call that keeps coming back is recorded, and from then on only the
addresses of its tensors are filled in. One that does anything but allocate, take views and launch is left as it is.
"""

from __future__ import annotations

import importlib
import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .steps import Address, Layout, Replay, allocate, this_thread

__all__ = ["Address", "Layout", "allocate", "fix", "replayed", "replayed_as", "this_thread"]

_R = TypeVar("_R")
_PATIENCE = 16
"""Calls before a recording. It costs about as much as so many replays save."""
_PAUSE = 4096
"""Calls before another try, if it fails."""
_MOST = 2048
_known: dict[Hashable, Replay | int] = {}
"""A replay, or how many calls are left until there is one."""
_precision = torch._C._get_fp32_precision_getter


class _Fixed(NamedTuple):
    tensors: tuple[Tensor, ...]
    layouts: str
    """A string keeps its hash."""
    addresses: list[int]


_fixed: dict[int, _Fixed] = {}
"""By the identity of the tuple."""


def _place(tensor: Tensor) -> tuple[int, int] | None:
    """The GPU and the stream of a call that may be replayed."""
    if (
        allocate is None
        or not tensor.is_cuda
        or (device := torch._C._cuda_getDevice()) != tensor.get_device()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._get_deterministic_algorithms()  # It fills new memory.
        or torch._C._cuda_isCurrentStreamCapturing()  # Asking also gives a new thread its context.
    ):
        return None
    return device, torch._C._cuda_getCurrentRawStream(device)


def _layouts(tensors: Sequence[Tensor]) -> list[Hashable]:
    return [(tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device()) for tensor in tensors]


def fix(owner: object, tensors: tuple[Tensor, ...]) -> None:
    """Promise that these plain tensors keep their layouts and addresses while `owner` lives.

    A call that is given this very tuple then need not look at them.
    """
    _fixed[id(tensors)] = _Fixed(tensors, repr(_layouts(tensors)), [tensor.data_ptr() for tensor in tensors])
    weakref.finalize(owner, _fixed.pop, id(tensors), None)


def replayed(function: Callable[..., _R], *arguments: Any) -> _R:
    """`function(*arguments)`, which returns a new tensor or a tuple of new tensors and None.

    An argument is a tensor, a list or tuple of tensors, or hashable. What the function does must follow from these and
    the TF32 switch, but not from what the tensors hold.
    """
    options: list[Hashable] = []
    tensors: list[Tensor] = []
    fixed: list[_Fixed] = []
    for argument in arguments:
        if (group := _fixed.get(id(argument))) is not None:
            fixed.append(group)
            options.append(group.layouts)
        elif isinstance(argument, Tensor):
            tensors.append(argument)
            options.append(Tensor)
        elif isinstance(argument, (list, tuple)):
            tensors += argument
            options.append(len(argument))
        else:
            options.append(repr(argument) if isinstance(argument, float) else argument)  # -0.0 equals 0.0.
    return replayed_as(tuple(options), tensors, function, arguments, fixed)


def replayed_as(
    options: Hashable,
    tensors: Sequence[Tensor],
    function: Callable[..., _R],
    arguments: tuple[Any, ...],
    fixed: Sequence[_Fixed] = (),
) -> _R:
    """The same for any arguments, which `options` and `tensors` must hold all of. A replay's tuple is a plain one."""
    place = _place(tensors[0])
    if place is None:
        return function(*arguments)
    addresses = [tensor.data_ptr() for tensor in tensors]
    for group in fixed:
        addresses += group.addresses
    if math.gcd(16, *addresses) < 16 or 0 in addresses:
        return function(*arguments)
    key = function, options, place, *_layouts(tensors), _precision("cuda", "matmul")
    known = _known.get(key, _PATIENCE)
    if isinstance(known, Replay):
        result = known.run(addresses)
        if result is not None:
            return result
        known = _PATIENCE
    if len(_known) >= _MOST:
        _known.clear()
    if known:
        _known[key] = known - 1
        return function(*arguments)
    tensors = [*tensors, *(tensor for group in fixed for tensor in group.tensors)]
    result, replay = importlib.import_module(".recording", __name__).record(tensors, place[1], function, arguments)
    is_steady = _place(tensors[0]) == place and _precision("cuda", "matmul") == key[-1]  # Other threads share switches.
    _known[key] = replay if replay and is_steady else _PAUSE
    return result
