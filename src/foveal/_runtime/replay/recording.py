"""Watching one call, and tracing every address that it launches with back to a buffer."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from triton import knobs

from ..._errors import UnsupportedError
from .driver import Launch, Place
from .steps import Address, Layout, Replay, this_thread

_aten = torch.ops.aten
_ALLOCATING = {_aten.empty.memory_format, _aten.empty_like.default, _aten.new_empty.default}


def _is_view(result: Any, source: Tensor) -> bool:
    """In inference mode, operations such as `reshape` arrive whole, and may have copied."""
    return isinstance(result, Tensor) and torch._C._is_alias_of(result, source)  # type: ignore[attr-defined]


def _is_watched() -> Any:
    return getattr(knobs.runtime.launch_enter_hook, "calls", True)


class _Recorder:
    """A dispatch mode. PyTorch's base class for those would import Dynamo, and set flags that all threads share."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._buffers, self._given = list(tensors), len(tensors)
        self._origins: dict[int, tuple[int, Tensor]] = {}
        """By a tensor's identity: its buffer, and itself, so that no other gets that identity."""
        firsts = [self._origins.setdefault(tensor._cdata, (at, tensor))[0] for at, tensor in enumerate(tensors)]
        self._twins = tuple((first, at) for at, first in enumerate(firsts) if first != at)
        self._launches: list[tuple[Any, int, Sequence[Any]]] = []
        self._residents: dict[int, Tensor] = {}
        self._does_more = False

    def __torch_dispatch__(self, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        if self._does_more:
            return result
        if operation in _ALLOCATING and result.device == self._buffers[0].device:
            self._origins[result._cdata] = len(self._buffers), result
            self._buffers.append(result)
        elif operation.is_view and _is_view(result, args[0]):
            if (origin := self._origins.get(args[0]._cdata)) is not None:
                self._origins[result._cdata] = origin[0], result
        else:
            self._does_more = True
            for kept in self._buffers, self._origins, self._launches:  # Or its temporaries would pile up.
                kept.clear()
        return result

    def note(self, compiled: Any, programs: int, arguments: Sequence[Any]) -> None:
        if programs and not self._does_more:
            self._launches.append((compiled, programs, arguments))

    def _place_of(self, argument: Any) -> Place | int:
        if isinstance(argument, Address):
            self._residents[id(argument.memory)] = argument.memory
            return int(argument)
        if not isinstance(argument, Tensor) or argument._cdata not in self._origins:
            raise UnsupportedError("it uses memory that it was not given")
        buffer = self._origins[argument._cdata][0]
        return Place(buffer, argument.data_ptr() - self._buffers[buffer].data_ptr() if argument.numel() else 0)

    def _allocation_of(self, result: Any) -> int:
        place = self._place_of(result)
        assert isinstance(place, Place)
        if place.buffer < self._given or place.offset or Layout.of(result) != Layout.of(self._buffers[place.buffer]):
            raise UnsupportedError("it returns a view")
        return place.buffer - self._given

    def replay(self, result: Any, stream: int) -> Replay:
        if self._does_more or not self._launches:
            raise UnsupportedError("PyTorch's operations do some of its work")
        launches = tuple(Launch(*each, stream, self._place_of).start for each in self._launches)
        results: Any = self._allocation_of(result) if isinstance(result, Tensor) else None
        if results is None:
            results = tuple(None if each is None else self._allocation_of(each) for each in result)
        allocations = tuple(map(Layout.of, self._buffers[self._given :]))
        residents = tuple(map(weakref.ref, self._residents.values()))
        return Replay(allocations, launches, results, self._twins, residents, _is_watched, threading.Lock())


def record(
    tensors: Sequence[Tensor], stream: int, function: Callable[..., Any], arguments: Sequence[Any]
) -> tuple[Any, Replay | None]:
    """The call's result, and its replay if it can have one."""
    recorder = this_thread.recorder = _Recorder(tensors)
    torch._C._push_on_torch_dispatch_stack(recorder)  # type: ignore[arg-type]
    try:
        result = function(*arguments)
    finally:
        torch._C._pop_torch_dispatch_stack(None)
        this_thread.recorder = None
    try:
        return result, recorder.replay(result, stream)
    except UnsupportedError:
        return result, None
