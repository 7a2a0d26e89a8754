"""Checking a launch's arguments, and reading sizes and strides from them."""

from __future__ import annotations

import enum
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._runtime.torch_compat import jagged_dim, known_seqlens
from .._algebra.expressions import Var
from .._lowering.interface import Jagged, Parameter
from .._program import Program, Values
from .._symbol import integer
from .._triton import TYPES


class Arguments(NamedTuple):
    slots: list[Any]
    """For each parameter, a strided tensor or a Python scalar."""
    offsets: list[Tensor]
    values: Values
    device: torch.device
    idle: frozenset[Parameter]
    """Their slots hold empty tensors."""
    is_double: bool
    """Whether floats keep all their digits, as they do beside a float64 tensor."""
    changed: tuple[int, ...]
    """The positions of the tensors that the launch writes."""

    def types(self, program: Program) -> tuple[str, ...]:
        """Triton's names for them all."""
        own = (_type(each, slot, self.is_double) for each, slot in zip(program.parameters, self.slots, strict=True))
        return (*own, *(f"*{TYPES[offsets.dtype]}" for offsets in self.offsets))


def _type(parameter: Parameter, slot: Any, is_double: bool) -> str:
    if isinstance(slot, Tensor):
        return f"*{TYPES[slot.dtype]}"
    if parameter.root.constexpr:
        return "constexpr"
    return ("fp64" if is_double else "fp32") if isinstance(slot, float) else integer_type(slot)


def integer_type(value: int) -> str:
    if isinstance(value, bool):
        return "u1"
    return "i32" if -(2**31) <= value < 2**31 else "i64" if -(2**63) <= value < 2**63 else "u64" * (0 < value < 2**64)


def ordered(program: Program, name: str, positional: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
    """An argument for each parameter, and then the constexpr symbols alphabetically."""
    names = [*(each.name for each in program.parameters), *sorted(program.interface.constexprs)]
    rest, takes = names[len(positional) :], f"{name}({', '.join(names)})"
    if len(positional) > len(names):
        raise TypeError(f"{takes} takes {len(names)} arguments, got {len(positional)}")
    for keyword in keywords:
        if keyword not in rest:
            raise TypeError(f"{takes} got {'two values for' if keyword in names else 'the unknown argument'} {keyword}")
    if missing := [each for each in rest if each not in keywords]:
        raise TypeError(f"{takes} needs a value for {', '.join(missing)}")
    return [*positional, *(keywords[each] for each in rest)]


def _symbols(program: Program, given: Sequence[Any]) -> dict[str, int]:
    """The values of the constexpr symbols, by keyword."""
    found, symbols = {}, sorted(program.interface.constexprs.items())
    for (keyword, variable), value in zip(symbols, given[len(program.parameters) :], strict=True):
        if isinstance(value, torch.SymInt):  # Its present value would stand for all.
            raise TypeError(f"{keyword} is compiled in, so a trace cannot keep it symbolic, got {value}")
        found[keyword] = integer(keyword, int(value) if isinstance(value, bool) else value)
        if variable.least is not None and found[keyword] < variable.least:
            raise ValueError(f"{keyword} must be at least {variable.least}, got {value}")
    return found


def _constants(program: Program, given: Sequence[Any]) -> dict[str, Any]:
    """The values of the constexpr scalars, by their names in the generated source."""
    pairs = zip(program.parameters, given, strict=False)
    return {each.variable: scalar(each, argument) for each, argument in pairs if each.root.constexpr}


def operands(program: Program, given: Sequence[Any]) -> tuple[list[tuple[str, Any]], tuple[int, ...]]:
    """For `Launcher._operands`. It reads no size and no address, which a tracer's tensors may lack."""
    constants, found = _constants(program, given), []
    idle = program.idle(constants)
    for parameter, argument in zip(program.parameters, given, strict=False):
        if not parameter.is_scalar:
            _check_tensor(parameter, argument)
        elif parameter.root.constexpr or not isinstance(argument, Tensor):
            argument = scalar(parameter, argument)
        if parameter in idle:  # A placeholder may be on any device, and an operator's tensors share one.
            device = given[program.parameters.index(next(iter(program.grids)))].device
            argument = torch.empty((), dtype=argument.dtype, device=device).expand(argument.shape)
        found.append((parameter.name, argument))
    return [*found, *_symbols(program, given).items()], program.changed(constants)


def checked(program: Program, given: Sequence[Any]) -> Arguments:
    interface, pairs = program.interface, list(zip(program.parameters, given, strict=False))
    values: Values = {interface.constexprs[keyword].name: value for keyword, value in _symbols(program, given).items()}
    constants = _constants(program, given)
    idle = program.idle(constants)
    slots, offsets, shapes = [], [], {}
    for at, (parameter, argument) in enumerate(pairs):
        if parameter.is_scalar:
            slots.append(scalar(parameter, argument))
            continue
        _check_tensor(parameter, argument)
        if parameter not in idle:
            _check_memory(parameter.name, argument)
        shapes[at], strides = list(argument.shape), list(argument.stride())
        if jagged := parameter.jagged:
            offsets.append(argument.offsets().contiguous())
            shapes[at][jagged.dim], strides[0] = _longest(argument), 0
            argument = argument.values()
            values[jagged.total.name] = argument.shape[jagged.dim - 1]
        slots.append(argument)
        values |= {variable.name: stride for variable, stride in zip(parameter.strides, strides, strict=True)}
    for at, dim, read in interface.read:
        assert isinstance(read.atom, Var)
        values[read.atom.name] = shapes[at][dim]
    for (at, dim, _), size in zip(interface.checked, program.checked_sizes(values), strict=True):
        if shapes[at][dim] != size and program.parameters[at] not in idle:
            parameter = program.parameters[at]
            message = (
                f"{parameter.name} must have the size {size} in dimension {dim}, got the shape {tuple(shapes[at])}"
            )
            raise parameter.origin.error(message)
    device = _device(program, slots, offsets, idle)
    for at in map(program.parameters.index, idle):
        slots[at] = torch.empty(0, dtype=slots[at].dtype, device=device)
    is_double = any(isinstance(slot, Tensor) and slot.dtype == torch.float64 for slot in slots)
    return Arguments(slots, offsets, values, device, idle, is_double, program.changed(constants))


def scalar(parameter: Parameter, argument: Any) -> Any:
    if isinstance(argument, Tensor):
        if argument.ndim or argument.device.type != "cpu":
            found = f"a tensor of shape {tuple(argument.shape)} on {argument.device}"
            raise TypeError(f"{parameter.name} is a scalar, so it must be a Python number, got {found}")
        argument = argument.item()
    elif isinstance(argument, np.generic):
        argument = argument.item()
    elif isinstance(argument, enum.Enum):
        argument = argument.value
    if isinstance(argument, bool) or (parameter.root.constexpr and (argument is None or isinstance(argument, str))):
        return argument
    if not isinstance(argument, numbers.Real):
        raise TypeError(f"{parameter.name} must be a bool, an int or a float, got {type(argument).__name__}")
    if isinstance(argument, numbers.Integral) and not integer_type(int(argument)):
        raise ValueError(f"{parameter.name} must fit 64 bits, got {argument}")
    return int(argument) if isinstance(argument, numbers.Integral) else float(argument)


def _check_tensor(parameter: Parameter, argument: Any) -> None:
    name, layout = parameter.name, torch.jagged if parameter.jagged else torch.strided
    if not isinstance(argument, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(argument).__name__}")
    if argument.layout != layout or argument.is_nested != bool(parameter.jagged):
        found = f"{argument.layout}{', nested' * argument.is_nested}"
        raise TypeError(
            f"{name} must have the layout {layout}, as jagged_dim={parameter.root.jagged_dim} says, got {found}"
        )
    if argument.ndim != len(parameter.shape):
        message = f"{name} must have {len(parameter.shape)} dimensions, got the shape {tuple(argument.shape)}"
        raise parameter.origin.error(message)
    if argument.dtype not in TYPES:
        raise TypeError(f"{name} has the dtype {argument.dtype}, which Triton lacks")
    if parameter.jagged:
        _check_ragged(name, parameter.jagged, argument)


def _check_ragged(name: str, jagged: Jagged, nested: Any) -> None:
    if jagged_dim(nested) != jagged.dim or nested.lengths() is not None:
        rule = f"ragged in dimension {jagged.dim}, with offsets and no lengths"
        raise ValueError(f"{name} must be {rule}, got the shape {tuple(nested.shape)}")


def _check_memory(name: str, argument: Tensor) -> None:
    if argument.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{name} must be on a CPU or a GPU that Triton drives, got {argument.device}")
    plain = argument.values() if argument.is_nested else argument
    try:
        is_held = not plain.is_neg() and (plain.data_ptr() or not plain.numel())
    except RuntimeError:  # Under `torch.func`, or a tracer.
        is_held = False
    if not is_held:
        raise TypeError(f"{name} must hold its own values in memory, which this {type(argument).__name__} does not")


def _longest(nested: Any) -> int:
    """Waits for the device, unless PyTorch knows it already."""
    longest = known_seqlens(nested)[1]
    if longest is None:
        longest = nested.offsets().diff().max().item() if nested.shape[0] else 0
    return max(int(longest), 0)


def _device(program: Program, slots: list[Any], offsets: list[Tensor], idle: frozenset[Parameter]) -> torch.device:
    pairs = zip(program.parameters, slots, strict=True)
    found = [(each.name, slot.device) for each, slot in pairs if not each.is_scalar and each not in idle]
    jaggeds = (each for each in program.parameters if each.jagged)
    found += [(f"{each.name}.offsets()", tensor.device) for each, tensor in zip(jaggeds, offsets, strict=True)]
    for name, device in found:
        if device != found[0][1]:
            raise ValueError(f"{name} must be on {found[0][0]}'s device {found[0][1]}, got {device}")
    return found[0][1] if found else torch.device("cpu")
