"""Calling a user's function on `Symbol`s, which stand for one pair's numbers.

Whatever does not depend on the pair is simply computed. A function that `guards` cannot vouch for runs at every call.
That is quick because symbols are remembered: an operation that was seen before costs one look-up. A new one runs under
the `Recorder` in a thread of its own, where none of the caller's modes, hooks or transforms applies.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding
from torch.overrides import TorchFunctionMode

from ..._runtime import memoize
from ..._runtime.cache import PlanCache
from ..._runtime.torch_compat import (
    disable_subclass_functions,
    is_function_mode_enabled,
    make_subclass,
    pytree,
    tensor_version,
)
from .indexing import isin, subscript
from .lowering import LOWERINGS
from .program import COMPARISONS, SCORE
from .recording import Recorder, Untraceable, new_argument, new_captured
from .torch_compat import size_hint

_T = TypeVar("_T")
_META = torch.device("meta")
_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
_CAPTURED = Tensor, *_SYMBOLIC
_READS: tuple[Any, ...] = subscript, torch.ops.aten.index.Tensor, torch.ops.aten.index, embedding
_READS += torch.gather, Tensor.gather, torch.index_select, Tensor.index_select, torch.select, Tensor.select
_results: PlanCache[tuple[Any]] = PlanCache(most_entries=4096)


class _Local(threading.local):
    trace: Trace | None = None


_local = _Local()


class Symbol(Tensor):
    """A meta tensor in a traced function. Traces share symbols, so none is ever changed."""

    token: object
    """Stands for it in a cache's key."""
    memory: object
    """The same for it and all of its views."""
    is_read: bool
    """Whether it is a captured tensor, or elements of one. These are the leaves that derivatives are taken by."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        trace = _local.trace
        if trace is None:
            with disable_subclass_functions():
                return function(*args, **(kwargs or {}))
        return trace.call(function, args, kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a traced tensor>"


def _method(function: Any) -> Callable[..., Any]:
    """Return a method that skips PyTorch's search for `__torch_function__`, which takes longer than the look-up."""

    def method(*args: Any, **kwargs: Any) -> Any:
        trace = _local.trace
        return function(*args, **kwargs) if trace is None else trace.call(function, args, kwargs)

    return method


def _operator(function: Any) -> Callable[..., Any]:
    """Do the same for a binary operator. With a symbol or an int, as most have, it makes `Trace.call`'s key itself."""

    def operator(left: Symbol, right: Any) -> Any:
        trace, kind = _local.trace, type(right)
        if trace is None:
            return function(left, right)
        if (kind is Symbol or kind is int) and not trace.written:
            is_tracked, other = trace.differentiates and torch.is_grad_enabled(), right if kind is int else right.token
            if known := _results.get((function, is_tracked, trace.default_dtype, left.token, other)):
                return known[0]
        return trace.call(function, (left, right), None)

    return operator


_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"
_BINARY = *(side + each for side in ("", "r", "i") for each in _ARITHMETIC), *COMPARISONS, "getitem"
for _name in *LOWERINGS, "__neg__", "__invert__", "__abs__", "to", "bool", "int", "long", "float":
    if hasattr(Tensor, _name):
        setattr(Symbol, _name, _method(getattr(Tensor, _name)))
for _name in _BINARY:
    setattr(Symbol, f"__{_name}__", _operator(getattr(Tensor, f"__{_name}__")))


def in_isolation(function: Callable[..., _T], *arguments: Any) -> _T:
    """Call a function in a new thread, which starts with PyTorch's default state."""

    def run() -> _T:
        with disable_subclass_functions():
            return function(*arguments)

    with ThreadPoolExecutor(1, "foveal-tracing") as pool:
        return pool.submit(run).result()


def _symbol(tensor: Tensor, *, is_read: bool = False, is_leaf: bool = False) -> Symbol:
    """Wrap a meta tensor. A leaf is cut off from autograd's graph, and gets a gradient of its own."""
    symbol: Any
    if is_leaf or not tensor.requires_grad:
        symbol = make_subclass(Symbol, tensor, is_leaf and tensor.is_floating_point())
    else:
        symbol = tensor.as_subclass(Symbol)
    symbol.token, symbol.is_read = object(), is_read
    symbol.memory = vars(tensor.untyped_storage()).setdefault("token", object())
    return symbol


def _arguments(dtype: torch.dtype, differentiates: bool) -> tuple[Symbol, ...]:
    score = _symbol(new_argument(SCORE, dtype), is_leaf=differentiates)
    return score, *(_symbol(new_argument(number, torch.int64)) for number in range(SCORE + 1, SCORE + 5))


def _captured(number: int, shape: tuple[int, ...], dtype: torch.dtype, differentiates: bool) -> Symbol:
    return _symbol(new_captured(number, shape, dtype), is_read=True, is_leaf=differentiates)


@memoize
def _shared(make: Callable[..., _T], *description: Any) -> _T:
    return in_isolation(make, *description)


def _record(function: Any, args: Any, kwargs: Any, is_tracked: bool) -> Any:
    """Run an operation on symbols."""
    args, kwargs = pytree.tree_map(lambda each: _META if _is_device(each) else each, (args, kwargs))
    source = args[function is embedding] if function in _READS and args else None
    is_read = getattr(source, "is_read", False) and (function is not embedding or kwargs["padding_idx"] is None)
    with Recorder(), torch.set_grad_enabled(is_tracked and not is_read):
        results = function(*args, **kwargs)
    is_leaf = is_read and is_tracked and source.requires_grad  # type: ignore[union-attr]
    return pytree.tree_map_only(Tensor, lambda each: _symbol(each, is_read=is_read, is_leaf=is_leaf), results)


def _is_device(argument: Any) -> bool:
    return isinstance(argument, torch.device) or (type(argument) is str and argument.split(":")[0] in ("cpu", "cuda"))


def _without_writing(function: Any) -> Any:
    """Return the function that gives as a new tensor what this one writes to its first argument, or else None."""
    name = getattr(function, "__name__", "")
    if name.startswith("__i") and name[3:-2] in _ARITHMETIC:
        return getattr(Tensor, f"__{name[3:]}")
    if name.endswith("_") and not name.endswith("__"):
        found = _FUNCTIONAL.get(name) or getattr(Tensor, name[:-1], None) or getattr(torch.ops.aten, name[:-1], None)
        return found if callable(found) else None
    return None


_FUNCTIONAL: dict[str, Any] = {
    "fill_": torch.fill,
    "zero_": torch.zeros_like,
    "copy_": lambda target, source, *_, **__: source.expand_as(target).clone(),
}


def _is_member(elements: Any, test_elements: Any, **options: Any) -> Tensor:
    if not isinstance(test_elements, Symbol):
        return isin(elements, test_elements, **options)
    found = (test_elements.flatten() == (elements[..., None] if isinstance(elements, Tensor) else elements)).any(-1)
    return ~found if options.get("invert") else found


def _new_tensor(like: Symbol, data: Any, **options: Any) -> Tensor:
    options.setdefault("dtype", like.dtype)
    options.setdefault("device", like.device)
    return torch.tensor(data, **options)


def _unravel(indices: Symbol, shape: Any) -> tuple[Tensor, ...]:
    sizes = [shape] if isinstance(shape, int) else shape
    return tuple(indices // math.prod(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes))


def _refuse_numpy(*_: Any, **__: Any) -> NoReturn:
    raise Untraceable("a NumPy array (capture a tensor instead)")


_REWRITTEN: dict[Any, Any] = {
    torch.isin: _is_member,
    torch.unravel_index: _unravel,
    Tensor.new_tensor: _new_tensor,
    Tensor.__array__: _refuse_numpy,
}


def has_symbol(args: Any, kwargs: Any) -> bool:
    return any(type(each) is Symbol for each in pytree.tree_leaves((args, kwargs)))


class _SymbolsFirst(TorchFunctionMode):
    """Keeps operations on symbols from the modes below, such as those of `torch.export`.

    It also gets those that ask no subclass, such as `torch.as_tensor`.
    """

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if has_symbol(args, kwargs):
            return self._trace.call(function, args, kwargs)
        return function(*args, **(kwargs or {}))


class Aliased(Exception):
    """The function has done what only a trace that shares nothing can follow, such as writing to a shared symbol."""


class Overwritten(Exception):
    """The function has written to a tensor that it had captured, which only a trace that copies those can follow."""


class Trace:
    """One run of a function on symbols. It collects the tensors that the function captures."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, differentiates: bool, shares: bool, copies: bool
    ) -> None:
        self.device, self.differentiates, self._shares, self._copies = device, differentiates, shares, copies
        self._versions: list[tuple[Tensor, int]] = []
        self.arguments = self._make(_arguments, dtype, differentiates)
        self.tensors: list[Any] = []
        """They may be symbolic numbers too."""
        self._leaves: dict[int, Symbol] = {}
        self.written: dict[object, tuple[object, Symbol]] = {}
        """By memory that was written to: the token of the symbol that wrote, and what that now holds."""
        self.default_dtype = torch.get_default_dtype()

    def _make(self, make: Callable[..., _T], *description: Any) -> _T:
        return _shared(make, *description) if self._shares else in_isolation(make, *description)

    def run(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        """Return the function's result, as a symbol if it is a tensor."""
        outer, _local.trace = _local.trace, self
        try:
            if not self._shares or is_function_mode_enabled():
                with _SymbolsFirst(self):
                    return self._result_of(function(*arguments))
            return self._result_of(function(*arguments))
        finally:
            _local.trace = outer

    def _result_of(self, result: Any) -> Any:
        for tensor, version in self._versions:
            if tensor_version(tensor) != version:
                raise Overwritten
        if type(result) in (bool, int, float):
            result = self.arguments[SCORE].new_full((), result, dtype=torch.bool if type(result) is bool else None)
        return self._resolve((result,), [])[0] if isinstance(result, Tensor) else result

    def fix_sizes(self, lengths: Any) -> None:
        """Have a compiler guard those of the captured tensors' symbolic sizes that have these lengths."""
        for tensor in self.tensors:
            for size in getattr(tensor, "shape", ()):
                if isinstance(size, torch.SymInt) and size_hint(size) in lengths:
                    int(size)

    def _capture(self, tensor: Any) -> Symbol:
        shape: tuple[int, ...]
        if isinstance(tensor, _SYMBOLIC):
            kinds = torch.int64, self.default_dtype, torch.bool
            shape, dtype = (), kinds[_SYMBOLIC.index(type(tensor))]
        else:
            if self._shares and tensor.is_meta and self.device.type != "meta":
                raise Aliased  # It was made from a symbol, by a function that only a mode sees.
            tensor = tensor.clone() if self._copies else tensor
            if not tensor.is_inference():
                self._versions.append((tensor, tensor_version(tensor)))
            shape, dtype = tensor.shape, tensor.dtype
            if type(tensor) is not Tensor or torch.compiler.is_compiling():
                shape = tuple(map(size_hint, shape))
        self.tensors.append(tensor)
        leaf = self._leaves[id(tensor)] = self._make(_captured, len(self._leaves), shape, dtype, self.differentiates)
        return leaf

    def _resolve(self, items: Iterable[Any], key: list[Any]) -> list[Any]:
        """Return arguments with symbols for their tensors, and add to `key` what tells them from others."""
        resolved = []
        for item in items:
            kind = type(item)
            if kind is Symbol:
                item = self._latest(item) if self.written else item
                key.append(item.token)
            elif kind is int or item is None:
                key.append(item)
            elif kind is tuple or kind is list:
                key.append((kind, len(item)))
                item = kind(self._resolve(item, key))
            elif kind is slice:
                key.append(kind)
                item = slice(*self._resolve((item.start, item.stop, item.step), key))
            elif issubclass(kind, _CAPTURED):
                leaf = self._leaves.get(id(item))
                item = self._capture(item) if leaf is None else leaf
                item = self._latest(item) if self.written else item
                key.append(item.token)
            elif kind is np.ndarray:
                _refuse_numpy()
            else:
                key.append((kind, item.hex() if isinstance(item, float) else item))  # -0.0 equals 0.0.
            resolved.append(item)
        return resolved

    def _latest(self, symbol: Symbol) -> Symbol:
        """Return what a symbol holds after the function's writes."""
        while symbol.memory in self.written:
            token, successor = self.written[symbol.memory]
            if self._shares:
                raise Aliased
            if token is not symbol.token:
                raise Untraceable("a write to a tensor that has views")
            symbol = successor
        return symbol

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any] | None) -> Any:
        """Apply one of PyTorch's functions to arguments that include a symbol."""
        if function in _REWRITTEN:
            return _REWRITTEN[function](*args, **(kwargs or {}))
        is_tracked = self.differentiates and torch.is_grad_enabled()
        key = [function, is_tracked, self.default_dtype]
        args = self._resolve(args, key)
        if kwargs:
            key += kwargs
            kwargs = dict(zip(kwargs, self._resolve(kwargs.values(), key), strict=True))
        known = _results.get(tuple(key))
        if known is not None:
            return known[0]
        if function in _PROPERTIES:
            return _PROPERTIES[function](self, args[0])
        if kwargs and kwargs.get("inplace"):
            return self._write(args[0], self.call(function, args, kwargs | {"inplace": False}))
        if (functional := _without_writing(function)) is not None:
            return self._write(args[0], self.call(functional, args, kwargs))
        if function is Tensor.__setitem__ or (kwargs and kwargs.get("out") is not None):
            raise Untraceable("an assignment to a tensor's elements")
        if not self._shares and function in (Tensor.size, Tensor.numel, Tensor.__len__, Tensor.shape.__get__):  # type: ignore[attr-defined]
            self.fix_sizes(in_isolation(Tensor.size, args[0]))
        lowered = subscript if function is Tensor.__getitem__ else function
        result = in_isolation(_record, lowered, args, kwargs or {}, is_tracked)
        # What is made without autograd may be an `autograd.Function`'s output, which that then gives its derivative.
        if self._shares and is_tracked == self.differentiates:
            _results.put(tuple(key), (result,))
        return result

    def _write(self, target: Symbol, result: Any) -> Symbol:
        """Note that `target` now holds `result`."""
        if any(target is leaf for leaf in self._leaves.values()):
            raise Untraceable("a write of a pair's number to a tensor that all pairs share")
        result = result if result.dtype == target.dtype else result.to(target.dtype)
        self.written[target.memory] = target.token, result
        return result


_PROPERTIES: dict[Any, Callable[[Trace, Symbol], Any]] = {
    Tensor.device.__get__: lambda trace, _: trace.device,  # type: ignore[attr-defined]
    Tensor.is_cuda.__get__: lambda trace, _: trace.device.type == "cuda",  # type: ignore[attr-defined]
    Tensor.is_cpu.__get__: lambda trace, _: trace.device.type == "cpu",  # type: ignore[attr-defined]
    **dict.fromkeys((Tensor.cpu, Tensor.cuda), lambda _, symbol: symbol),
}
"""What depends on the call's device, which symbols pretend to be on."""
