"""Carries the grid from a call of the model down to its layers, which see only flattened tokens."""

from __future__ import annotations

import inspect
import math
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..._runtime.torch_compat import disable_dynamo
from .families import OTHER, Family, Grid

_WATCH = "_foveal_watch"
_CHECKPOINT = "_gradient_checkpointing_func"

_thread = threading.local()


def current_grid() -> Grid | None:
    """That of the call which this thread is in."""
    return getattr(_thread, "grid", None)


def is_dense_step() -> bool:
    """Whether that call is one of the first denoising steps, which `apply` keeps dense."""
    return getattr(_thread, "is_dense", False)


class Watch:
    """The hooks around a model's calls. It is an object so that a copy of the model gets hooks on its own layers."""

    dense_steps, _step, _noise = 0, 0, -math.inf

    def __init__(self, model: Module, family: Family, layers: dict[str, Any], given: Grid | None, kind: type) -> None:
        """Each of `layers` must keep a processor of this `kind`."""
        self.family, self.layers, self.given, self.kind = family, layers, given, kind
        self.places = sorted({(name.split(".")[0], name.split(".")[-1]) for name in layers if family is not OTHER})
        """The model's lists of blocks, and the names of those blocks' layers."""
        self.parameters = list(inspect.signature(type(model).forward).parameters)[1:]
        self.handles = [
            model.register_forward_pre_hook(self.enter, with_kwargs=True),
            model.register_forward_hook(self.leave, always_call=True),
        ]
        setattr(model, _WATCH, self)

    def enter(self, model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._check_layers(model)
        arguments = {**dict(zip(self.parameters, args, strict=False)), **kwargs}
        if self.dense_steps:
            _thread.is_dense = not torch.is_grad_enabled() and self._count_steps(arguments) < self.dense_steps
        if all([layer.processor._needs_no_grid for layer in self.layers.values()]):  # noqa: C419
            return
        for name in self.family.needs:
            if not isinstance(arguments.get(name), Tensor):
                raise TypeError(f"the grid is read from the tensor {name}, which this call of the model does not have")
        grid = self.family.grid(model, arguments, self.given)
        if self.given is not None:
            if grid != self.given:
                raise ValueError(f"this call's tokens form the grid {grid}, but apply was given grid={self.given}")
            return
        checkpoint = getattr(model, _CHECKPOINT, None)  # It may have been enabled since the last call.
        if checkpoint is not None and not isinstance(checkpoint, _Checkpoint):
            setattr(model, _CHECKPOINT, _Checkpoint(checkpoint))
        _thread.grid = grid

    @disable_dynamo
    def _count_steps(self, arguments: dict[str, Any]) -> int:
        """Return the number of this call's step. Guidance repeats a timestep, and a noisier one starts a generation."""
        name, sign = self.family.timestep
        if arguments.get(name) is None:
            raise TypeError(f"dense_steps counts the values of {name}, which this call of the model does not have")
        noise = (sign * torch.as_tensor(arguments[name])).max().item()
        self._step, self._noise = 0 if noise > self._noise else self._step + (noise < self._noise), noise
        return self._step

    def _check_layers(self, model: Module) -> None:
        for name, layer in self.layers.items():
            if not isinstance(layer.processor, self.kind):
                raise ValueError(
                    f"{name} has lost its pattern, because its processor was replaced by a "
                    f"{type(layer.processor).__name__}; call apply again, or remove"
                )
        for blocks, name in self.places:
            for number, block in enumerate(getattr(model, blocks)):
                processor = getattr(getattr(block, name, None), "processor", None)
                if processor is not None and not isinstance(processor, self.kind):
                    raise ValueError(
                        f"{blocks}.{number}.{name} has no pattern, because it joined the model after apply; "
                        "call apply again, or remove"
                    )

    def leave(self, model: Module, args: Any, output: Any) -> None:
        if self.dense_steps:
            _thread.is_dense = False
        if self.given is None:
            _thread.grid = None


def watch_of(module: Module) -> Watch | None:
    return vars(module).get(_WATCH)


def unwatch(module: Module) -> None:
    if (watch := vars(module).pop(_WATCH, None)) is not None:
        for handle in watch.handles:
            handle.remove()
    if isinstance(checkpoint := vars(module).get(_CHECKPOINT), _Checkpoint):
        setattr(module, _CHECKPOINT, checkpoint.function)


class _Checkpoint:
    """Backward runs a checkpointed block again, maybe on another thread and after calls with other grids."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, block: Module, *args: Any, **kwargs: Any) -> Any:
        return self.function(_BlockOnGrid(block, current_grid()), *args, **kwargs)


class _BlockOnGrid:
    def __init__(self, block: Module, grid: Grid | None) -> None:
        self.block, self.grid = block, grid

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outer = current_grid()
        if outer == self.grid:  # Dynamo allows no assignment within a checkpoint.
            return self.block(*args, **kwargs)
        _thread.grid = self.grid
        try:
            return self.block(*args, **kwargs)
        finally:
            _thread.grid = outer
