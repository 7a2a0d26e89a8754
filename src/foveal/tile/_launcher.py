"""Showing launches to PyTorch, which cannot see what a kernel does with a tensor's address."""

from __future__ import annotations

import json
import re
import uuid
import weakref
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from .._runtime import torch_compat

Named = Sequence[tuple[str, Any]]

_NAMESPACE = re.sub(r"\W", "_", __name__.rsplit(".", 2)[0])
_LIBRARY = torch.library.Library(_NAMESPACE, "FRAGMENT")
_launchers: weakref.WeakValueDictionary[str, Launcher] = weakref.WeakValueDictionary()


def is_traced() -> bool:
    """Whether a tracer or a dispatch mode may be recording the operations on tensors."""
    modes = torch_compat.dispatch_mode_count() or torch_compat.pre_dispatch_mode_count()
    return bool(modes) or torch_compat.is_jit_tracing()


def _is_observed() -> bool:
    """Whether `is_traced`, or a function mode is active. Tracing before dispatch always has one."""
    return bool(
        torch_compat.dispatch_mode_count() or torch_compat.is_function_mode_enabled() or torch_compat.is_jit_tracing()
    )


class Launcher:
    """A callable kernel. While PyTorch is observed, a call goes through the operator `tile_kernel`, which mutates."""

    def __init__(self, name: str) -> None:
        self.__name__ = name
        self._token = f"{name} {uuid.uuid4().hex}"
        """Names it in traces. No other kernel, in any process, has the same."""
        _launchers[self._token] = self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Like a function, so that a module which holds one can be copied."""
        return self

    def __call__(self, /, *arguments: Any, **keywords: Any) -> None:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._call)(arguments, keywords)
        return self._call(arguments, keywords)

    def _call(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        given = self._ordered(arguments, keywords)
        if _is_observed():
            return _dispatch(self._token, *self._operands(given))
        return self._launch(given)

    def _ordered(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Sequence[Any]:
        """All the arguments, by position."""
        raise NotImplementedError

    def _operands(self, given: Sequence[Any]) -> tuple[Named, Sequence[int]]:
        """The named arguments, as tensors and plain Python values, and the positions of those that it writes."""
        raise NotImplementedError

    def _launch(self, given: Sequence[Any]) -> None:
        """Runs the kernel, and increments the versions of the tensors that it writes."""
        raise NotImplementedError


def _dispatch(token: str, operands: Named, changed: Sequence[int]) -> None:
    if torch_compat.is_jit_tracing():  # TorchScript drops an operator that only mutates a list of tensors.
        raise RuntimeError(
            f"torch.jit.trace cannot keep the tile kernel {token.partition(' ')[0]}: wrap it in a"
            " torch.library.custom_op that returns its results, or use torch.export"
        )
    tensors: dict[str, list[Tensor]] = {"read": [], "written": []}
    slots: list[tuple[str, Any]] = []
    for at, (name, operand) in enumerate(operands):
        role = "written" if at in changed else "read"
        if not isinstance(operand, Tensor):
            if not isinstance(operand, bool | int | float | str | None):
                found = type(operand).__name__
                raise TypeError(f"{name} must be a tensor or a plain Python value in a traced launch, got {found}")
            slots.append(("value", operand))
        elif operand.is_meta:  # The operator would do nothing.
            raise ValueError(f"{name} must be on a CPU or a GPU that Triton drives, got meta")
        elif operand.layout == torch.jagged:  # Nested tensors support only the operators that they know.
            nested: Any = operand
            # A trace serves other lengths too.
            longest = None if is_traced() else torch_compat.known_seqlens(nested)[1]
            slots.append((role, {"jagged_dim": torch_compat.jagged_dim(nested), "max_seqlen": longest}))
            tensors[role].append(nested.values())
            tensors["read"].append(nested.offsets())
        else:
            slots.append((role, None))
            tensors[role].append(operand)
    _OPERATOR(token, json.dumps(slots), tensors["read"], tensors["written"])


def _tile_kernel(kernel: str, arguments: str, read: list[Tensor], written: list[Tensor]) -> None:
    """`arguments` holds a pair for each: "value" and the value, or its tensor's list and how it is nested."""
    launcher = _launchers.get(kernel)
    if launcher is None:
        raise RuntimeError(
            f"the tile kernel {kernel.partition(' ')[0]} that was traced no longer exists: keep a reference to it, or"
            " wrap it in a torch.library.custom_op for a trace that another process loads"
        )
    tensors, given = {"read": iter(read), "written": iter(written)}, []
    for role, detail in json.loads(arguments):
        argument = detail if role == "value" else next(tensors[role])
        if role != "value" and detail is not None:
            if role == "written":  # Below autograd, a view has a version of its own.
                torch.autograd.graph.increment_version(argument)
            argument = torch.nested.nested_tensor_from_jagged(argument, next(tensors["read"]), **detail)
        given.append(argument)
    launcher._launch(given)


_LIBRARY.define("tile_kernel(str kernel, str arguments, Tensor[] read, Tensor(a!)[] written) -> ()")
_LIBRARY.impl("tile_kernel", _tile_kernel, "CompositeExplicitAutograd")
_LIBRARY.impl("tile_kernel", torch.library.fallthrough_kernel, "Autograd")  # A kernel has no gradient.
torch.library.register_fake(f"{_NAMESPACE}::tile_kernel", lambda *_: None, lib=_LIBRARY)
_OPERATOR = getattr(torch.ops, _NAMESPACE).tile_kernel.default
