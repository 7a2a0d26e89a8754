"""The path that every GPU call takes: look its layouts up, plan and bind it if they are new, and run."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .binding import BoundPlan, lower
from .buffers import VECTOR_BYTES, Buffer, Layout
from .cache import PlanCache
from .launch_plan import Planner
from .lifetimes import release_finished
from .torch_compat import fp32_precision, is_deterministic

_bound: PlanCache[BoundPlan] = PlanCache(most_entries=1024)

Binder = Callable[..., BoundPlan]
"""Takes a `Planner`, a buffer for each input, and further arguments."""


def run(key: Hashable, tensors: list[Any], bind: Binder, *arguments: Any, extra: object = None) -> Any:
    """Run the plan of a call, which `bind` makes when it is first needed.

    `key` must settle the tensors' shapes, strides, dtypes and device, and whatever else the plan depends on.
    Alignment and PyTorch's switches are added here. `extra` is a last input, which only `Compute` steps can take.
    """
    addresses = [tensor.data_ptr() for tensor in tensors]
    aligned: Any = math.gcd(VECTOR_BYTES, *addresses) == VECTOR_BYTES and 0 not in addresses
    key = key, aligned or _alignments(tensors), fp32_precision("cuda", "matmul"), is_deterministic()
    plan = _bound.get(key) or _bind(key, tensors, bind, arguments, extra is not None)
    if extra is not None:
        tensors.append(extra)
        addresses.append(0)
    return plan.run(tensors, addresses)


def _alignments(tensors: Sequence[Tensor]) -> tuple[bool, ...]:
    for tensor in tensors:
        if not tensor.data_ptr() and tensor.numel():
            raise ValueError(f"a tensor of shape {tuple(tensor.shape)} has no memory: its storage was freed")
    return tuple(tensor.data_ptr() % VECTOR_BYTES == 0 for tensor in tensors)


def _bind(key: Any, tensors: Sequence[Tensor], bind: Binder, arguments: Sequence[Any], has_extra: bool) -> BoundPlan:
    release_finished()
    _, aligned, precision, is_repeatable = key
    device = tensors[0].device
    if any(tensor.device != device for tensor in tensors):
        raise ValueError(f"a kernel's tensors must be on one device, got {sorted({str(t.device) for t in tensors})}")
    planner = Planner(device, allows_tf32=precision == "tf32", is_deterministic=is_repeatable)
    buffers = [planner.input(Layout.of(each), aligned is True or aligned[at]) for at, each in enumerate(tensors)]
    if has_extra:
        buffers.append(planner.input(None))
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        plan = bind(planner, buffers, *arguments)
    plan.on_release = functools.partial(_bound.discard, key)
    return _bound.put(key, plan, plan.nbytes)


def bind_call(planner: Planner, results: Buffer | Sequence[Buffer | None] | None) -> BoundPlan:
    """Finish a plan with these results, and bind it."""
    return BoundPlan(lower(planner.finish(results), planner.device))


def run_function(function: Callable[..., Any], *arguments: Any, extra: object = None) -> Any:
    """Run a planning function whose arguments are tensors, lists or plain tuples of tensors, and hashable options."""
    key: list[Any] = [function]
    tensors: list[Tensor] = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            key.append((argument.shape, argument.stride(), argument.dtype, argument.get_device()))
            tensors.append(argument)
        elif type(argument) in (list, tuple):
            key.append(tuple([(each.shape, each.stride(), each.dtype, each.get_device()) for each in argument]))
            tensors += argument
        else:
            key.append(repr(argument) if isinstance(argument, float) else argument)  # -0.0 equals 0.0.
    return run(tuple(key), tensors, _bind_function, function, arguments, extra=extra)


def _bind_function(
    planner: Planner, buffers: list[Buffer], function: Callable[..., Any], arguments: Sequence[Any]
) -> BoundPlan:
    unused = iter(buffers)

    def stand_in(argument: Any) -> Any:
        if type(argument) in (list, tuple):
            return tuple(next(unused) for _ in argument)
        return next(unused) if isinstance(argument, Tensor) else argument

    return bind_call(planner, function(*[stand_in(argument) for argument in arguments], *unused))


def planned(function: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a planning function into one that takes and returns tensors."""
    return functools.wraps(function)(functools.partial(run_function, function))
