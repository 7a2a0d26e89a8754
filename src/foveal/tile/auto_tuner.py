"""Choosing among functions that do the same work, by timing them."""

from __future__ import annotations

import enum
import math
import numbers
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import torch

from . import _cache
from ._launcher import is_traced
from ._lowering.functions import TooLarge
from ._runtime import trials

__all__ = ["AutoTuner"]


class AutoTuner:
    """Calls the fastest of `funcs`, and returns what that returns.

    A first call with a new signature times them all, unless the cache has their times. The signature holds each
    tensor's shape, strides, dtype and device, the values of numbers, strings and the like, and the types of other
    objects, also inside lists, tuples and dicts. Tensors among the arguments, unless sparse, are restored after every
    trial, and trials run without autograd, so only the last call changes them. A function that runs out of memory, or
    of a GPU's resources, is skipped. Nothing is timed under a tracer or a dispatch mode, where a new signature gets the
    first function that fits.

    Args:
        funcs: functions that take the same arguments.
        keys: one for each function, whose `repr` names it in the cache. A function that changes needs a new key.
    """

    def __init__(self, funcs: Iterable[Callable[..., Any]], keys: Iterable[Any]) -> None:
        for what, given in ("funcs", funcs), ("keys", keys):
            if isinstance(given, str) or not isinstance(given, Iterable):
                raise TypeError(f"{what} must be a sequence, got {given!r}")
        self._funcs, self._keys = tuple(funcs), tuple(keys)
        if not self._funcs or len(self._keys) != len(self._funcs):
            counts = f"{len(self._funcs)} functions and {len(self._keys)} keys"
            raise ValueError(f"AutoTuner needs at least one function, and a key for each, got {counts}")
        for place, func in enumerate(self._funcs):
            if not callable(func):
                raise TypeError(f"funcs[{place}] must be callable, got {func!r}")
        self._fastest: dict[Hashable, Callable[..., Any]] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if len(self._funcs) == 1:
            return self._funcs[0](*args, **kwargs)
        signature = _signature((args, kwargs))
        if signature not in self._fastest:
            if is_traced():  # It would take the trials for a part of the program.
                return self._first_that_fits(args, kwargs)
            times = self._times(signature, args, kwargs)
            self._fastest[signature] = self._funcs[times.index(min(times))]
        return self._fastest[signature](*args, **kwargs)

    def _first_that_fits(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for func in self._funcs[:-1]:
            try:
                return func(*args, **kwargs)
            except Exception as error:
                if not _lacked_resources(error):
                    raise
        return self._funcs[-1](*args, **kwargs)

    def _times(self, signature: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[float]:
        """In milliseconds. Infinite for a function that does not fit."""
        tensors = list(_tensors((args, kwargs)))
        device = _device(tensors)
        machine = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.get_num_threads()
        entry = _cache.digest("AutoTuner", self._keys, signature, machine, str(torch.__version__))
        if _are_times(times := _cache.recall(entry), len(self._funcs)):
            return times
        attempts = [_Attempt(func, args, kwargs) for func in self._funcs]
        timed = _race(attempts, [each for each in tensors if each.layout in (torch.strided, torch.jagged)], device)
        if not timed:
            reasons = (f"{key!r}: {attempt.misfit}" for key, attempt in zip(self._keys, attempts, strict=True))
            raise RuntimeError(f"none of the functions fits {device}. {'; '.join(reasons)}")
        times = [timed.get(attempt, math.inf) for attempt in attempts]
        if not any(attempt.lacked_memory for attempt in attempts):  # Another process may have more to spare.
            _cache.remember(entry, times)
        return times


class _Attempt:
    """A call that does nothing more once it has been found not to fit."""

    def __init__(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.func, self.args, self.kwargs = func, args, kwargs
        self.misfit, self.lacked_memory = "", False

    def __call__(self) -> None:
        if self.misfit:
            return
        try:
            with torch.no_grad():  # Restoring a tensor's values would leave each trial in its history.
                self.func(*self.args, **self.kwargs)
        except Exception as error:
            self.lacked_memory = isinstance(error, (torch.OutOfMemoryError, MemoryError))
            if not (self.lacked_memory or _lacked_resources(error)):
                raise
            self.misfit = str(error) or type(error).__name__


def _lacked_resources(error: Exception) -> bool:
    """As a Triton kernel says it, or one of this language."""
    return isinstance(error, (TooLarge, getattr(sys.modules.get("triton"), "OutOfResources", TooLarge)))


def _race(attempts: list[_Attempt], written: list[torch.Tensor], device: torch.device) -> dict[_Attempt, float]:
    """Of those that fit. One that does not takes no time and would end the race early, so the rest race again."""
    while fitting := [attempt for attempt in attempts if not attempt.misfit]:
        times = trials.race(fitting, written, device)
        if not any(attempt.misfit for attempt in fitting):
            return dict(zip(fitting, times, strict=True))
    return {}


def _signature(value: Any) -> Hashable:
    """Its `repr` is the same in every process."""
    if isinstance(value, torch.Tensor):
        if value.layout == torch.jagged:
            return "jagged", value.size(0), _signature(value.values())
        return tuple(value.shape), value.stride() if value.layout == torch.strided else None, value.dtype, value.device
    if isinstance(value, (tuple, list)):
        return tuple(map(_signature, value))
    if isinstance(value, Mapping):
        return tuple((repr(name), _signature(value[name])) for name in sorted(value, key=repr))
    if isinstance(value, (numbers.Number, str, bytes, enum.Enum, torch.dtype, torch.device)):
        return repr(value)
    return type(value).__qualname__


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (tuple, list, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)


def _device(tensors: list[torch.Tensor]) -> torch.device:
    """The first GPU among the arguments. Without tensors to go by, any GPU that is in use."""
    if not tensors and torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    return next((tensor.device for tensor in tensors if tensor.is_cuda), torch.device("cpu"))


def _are_times(entry: Any, count: int) -> bool:
    if not isinstance(entry, list) or len(entry) != count:
        return False
    return all(isinstance(time, float) and time >= 0 for time in entry) and math.isfinite(min(entry))
