"""Reusing a function's trace, where it is proven that running the function again would give the same.

Each call collects the function's guards: its code, and every value that this code can read, through the functions that
it calls too. A tensor counts by its shape, dtype and device. Equal guards give an equal trace unless the function
computes something from real tensors, which a watched run under those guards shows. Any other function runs each time.
"""

from __future__ import annotations

import enum
import functools
import itertools
import math
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType, NoneType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, get_overridable_functions

from ..._runtime import memoize
from ..._runtime.cache import PlanCache
from ..._runtime.torch_compat import is_function_mode_enabled
from .bytecode import Opaque, Reads, reads_of
from .functions import FAILED, Signature, run
from .symbols import has_symbol

_MOST_ITEMS = 64  # Of a container. A longer one would take more time than the function.
_EQUAL_ONLY_TO_ITS_KIND = frozenset({int, str, NoneType, torch.dtype, torch.device})
_TENSORS, _CONTAINERS = {Tensor, torch.nn.Parameter}, {tuple, list, dict, torch.Size}
_CALLABLES, _WITH_ATTRIBUTES = {BuiltinFunctionType, FunctionType, type}, {FunctionType, functools.partial, *_TENSORS}
_GUARDED_WHOLE = _EQUAL_ONLY_TO_ITS_KIND | _TENSORS | _CONTAINERS | {bool, float}
_BUILTINS = abs, all, any, bool, divmod, enumerate, float, int, len, list, max, min, pow, range, round, sum, tuple, zip
_GUARDED_FACTS = {"shape", "dtype", "device", "ndim", "size", "dim", "numel", "__len__", "is_meta"}
_READ_BY_TRACE = {"is_inference", "_version"}
_UNWATCHED = _READ_BY_TRACE | {"set_"}  # No function mode sees `set_`. A function that names one of these is opaque.
_PLAIN_LOOKUPS = object.__getattribute__, SimpleNamespace.__getattribute__


class _Traced(NamedTuple):
    text: str
    places: tuple[int, ...]
    """Of the captured tensors, among the guards' objects."""


class _Untraced(enum.Enum):
    SEEN_ONCE = enum.auto()
    MUST_RUN = enum.auto()


_traces: PlanCache[_Traced | _Untraced] = PlanCache(most_entries=1024)


def _name_of(function: Any) -> str:
    """Return the name of a function as `__torch_function__` gets it, which for a property is its `__get__`."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name == "__get__" else name


def _is_original(function: Any) -> bool:
    """Whether a function is PyTorch's or Python's own, and not one that a program has put in its place."""
    if type(function) is FunctionType:
        return function.__globals__.get("__name__", "").startswith("torch.")
    return type(function) is BuiltinFunctionType and (function.__module__ or "").split(".")[0] in ("torch", "math")


@functools.cache
def _known_functions() -> frozenset[Any]:
    """Return the functions that depend only on their arguments, and those of PyTorch that a function mode sees."""
    listed, spaces = get_overridable_functions(), (torch, torch.functional, torch.nn.functional, torch.special)
    functions = filter(_is_original, itertools.chain(vars(math).values(), *(listed[space] for space in spaces)))
    return frozenset([*_BUILTINS, *(each for each in functions if each.__name__ not in _UNWATCHED)])


@functools.cache
def _tensor_attributes() -> frozenset[str]:
    """Return the public methods and properties of tensors that a function mode sees."""
    names = {_name_of(each) for listed in get_overridable_functions().values() for each in listed}
    public = {name for name in names if hasattr(Tensor, name) and not name.startswith("_")}
    return frozenset(public - _UNWATCHED | {"new_full", "new_ones", "new_zeros"})


@memoize
def _checked_reads(code: CodeType) -> Reads | None:
    """Return what some code reads, or None if it is opaque. Of its own variables it may take a tensor's attributes."""
    try:
        reads = reads_of(code)
    except Opaque:
        return None
    return reads if reads.attributes <= _tensor_attributes() else None


def _attribute(owner: Any, name: str) -> Any:
    """Return an attribute that is stored, and refuse one that code would compute."""
    kind = type(owner)
    if kind is ModuleType:
        return vars(owner)[name]
    is_computed = any(name in vars(base) and hasattr(vars(base)[name], "__get__") for base in kind.__mro__)
    is_plain = getattr(kind, "__getattr__", None) in (None, torch.nn.Module.__getattr__)
    if is_computed or not is_plain or kind.__getattribute__ not in _PLAIN_LOOKUPS:
        raise Opaque
    return getattr(owner, name)


def _values_read_by(function: FunctionType, reads: Reads) -> list[Any]:
    values: list[Any] = [function.__defaults__, function.__kwdefaults__]
    closure: Any = function.__closure__
    for cell, name, attributes in reads.variables:
        if cell is not None:
            value = closure[cell].cell_contents
        else:
            value = (function.__globals__ if name in function.__globals__ else function.__builtins__)[name]  # type: ignore[attr-defined]
        for attribute in attributes:
            is_taken = type(value) not in _GUARDED_WHOLE
            if not is_taken and attribute not in _tensor_attributes():
                raise Opaque
            value = _attribute(value, attribute) if is_taken else value
            values.append(None if is_taken else attribute)  # A tensor's `T` is not that of an object that holds it.
        values.append(value)
    return values


def _collect(values: Iterable[Any], guards: list[Any], objects: dict[int, Any]) -> None:
    """Add the guards of these values, and note by id those that have an identity. Raise `Opaque` for any unknown."""
    for value in values:
        kind = type(value)
        if kind in _EQUAL_ONLY_TO_ITS_KIND or (kind in _CALLABLES and value in _known_functions()):
            guards.append(value)
        elif kind is float or kind is bool:
            guards.append((kind, float(value).hex()))  # -0.0 equals 0.0.
        elif id(value) in objects:
            guards.append((id, list(objects).index(id(value))))
        elif kind in _WITH_ATTRIBUTES and vars(value) and not _tensor_attributes().isdisjoint(vars(value)):
            raise Opaque
        else:
            objects[id(value)] = value
            if kind in _TENSORS:
                guards.append((value.shape, value.dtype, value.device))
            elif kind is FunctionType and (reads := _checked_reads(value.__code__)) is not None:
                guards.append(reads)
                _collect(_values_read_by(value, reads), guards, objects)
            elif kind in _CONTAINERS and len(value) <= _MOST_ITEMS:
                guards.append((kind, len(value)))
                _collect([*value, *value.values()] if kind is dict else value, guards, objects)
            elif kind is functools.partial:
                guards.append(kind)
                _collect((value.func, value.args, value.keywords), guards, objects)
            else:
                raise Opaque


def _guards_of(fn: Callable[..., Any], signature: Signature, device: torch.device) -> tuple[Any, list[Any]]:
    """Return the guards of a trace, or None if the function is opaque, and the objects that they were read from."""
    guards = [signature, device, torch.get_default_dtype()]
    objects: dict[int, Any] = {}
    try:
        _collect((fn,), guards, objects)
    except (Opaque, AttributeError, KeyError, RuntimeError, ValueError):  # A variable may be unset, or a tensor nested.
        return None, []
    return tuple(guards), list(objects.values())


class _Watcher(TorchFunctionMode):
    """Notices operations without symbols, whose results may differ under the same guards."""

    has_computed = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not has_symbol(args, kwargs) and _name_of(function) not in _GUARDED_FACTS | _READ_BY_TRACE:
            self.has_computed = True
        return function(*args, **(kwargs or {}))


def run_unless_known(
    fn: Callable[..., Any], signature: Signature, device: torch.device, shares: bool
) -> tuple[str, list[Any]]:
    """Return what `run` would. A trace that shares nothing is always run."""
    guards, objects = _guards_of(fn, signature, device) if shares else (None, [])
    known = _Untraced.MUST_RUN if guards is None else _traces.get(guards)
    if type(known) is _Traced:
        return known.text, [objects[place] for place in known.places]
    if known is None:  # A watched run is slow, and these guards may hold a count that never comes again.
        _traces.put(guards, _Untraced.SEEN_ONCE)
    if known is not _Untraced.SEEN_ONCE:
        return run(fn, signature, device, shares)
    with _Watcher() as watcher:
        watcher.has_computed = not is_function_mode_enabled()  # The caller may have turned all modes off.
        text, captured = run(fn, signature, device, shares)
    places = {id(each): place for place, each in enumerate(objects)}
    is_pure = not watcher.has_computed and not text.startswith(FAILED) and all(id(each) in places for each in captured)
    if is_pure and _guards_of(fn, signature, device)[0] == guards:  # It may have changed a list.
        _traces.put(guards, _Traced(text, tuple(places[id(each)] for each in captured)))
    else:
        _traces.put(guards, _Untraced.MUST_RUN)
    return text, captured
