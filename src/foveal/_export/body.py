"""The C statements of one variant."""

from __future__ import annotations

import struct
from collections.abc import Callable

from .._runtime.dtypes import DTYPES
from .._runtime.expressions import LARGEST, Expression, Integer, Table, checked, is_constant
from .._runtime.parameters import POINTER, Parameter, TensorMap
from .model import Argument, Descriptor, Kernel, Launch, Scalar, ScalarValue, Tensor, Variant

_OF_DEVICE = ("multiprocessors", "table", "counter")
_MOST_PROGRAMS = 2**31 - 1

Register = Callable[[Kernel | Table], tuple[int, str]]
"""Gives the number and the C name of something that a launcher embeds."""


def _needs_device(value: Integer, seen: set[Expression]) -> bool:
    if not isinstance(value, Expression) or value in seen:
        return False
    seen.add(value)
    return value.operation in _OF_DEVICE or any(_needs_device(operand, seen) for operand in value.operands)


def _literal(value: int) -> str:
    if abs(value) == LARGEST:
        return f"{'-' * (value < 0)}INT64_MAX"
    return str(value) if abs(value) < 2**31 else f"{'-' * (value < 0)}INT64_C({abs(value)})"


class _Body:
    def __init__(self, variant: Variant, register: Register) -> None:
        self.lines: list[str] = []
        self._variant, self._register = variant, register
        self._names: dict[Expression, str] = {}
        self._defined: dict[str, str] = {}
        self._has_device = False

    def _require(self, condition: str, macro: str = "FOVEAL_REQUIRE") -> None:
        line = f"{macro}({condition});"
        if line not in self.lines:
            self.lines.append(line)

    def _define(self, *lines: str) -> str:
        """The name of a variable, for which `@` stands. Equal definitions share one."""
        key = "\n".join(lines)
        if key not in self._defined:
            name = self._defined[key] = f"v{len(self._defined)}"
            self.lines += [line.replace("@", name) for line in lines]
        return self._defined[key]

    def _field(self, operation: str, parameter: int, axis: int = 0) -> str:
        kind = dict(enumerate(self._variant.kinds)).get(parameter)
        if not isinstance(kind, Tensor):
            raise ValueError(f"parameter {parameter} is not a tensor, and has no {operation}")
        if operation != "pointer" and not 0 <= axis < kind.rank:
            raise ValueError(f"parameter {parameter} has rank {kind.rank}, and no axis {axis}")
        place = {"pointer": 0, "size": 1 + axis, "stride": 1 + kind.rank + axis}[operation]
        return f"tensor{parameter}[{place}]"

    def _computed(self, operation: str, *operands: Integer) -> str:
        return self._define(f"const int64_t @ = foveal_{operation}({', '.join(map(self._integer, operands))});")

    def _translated(self, value: Expression) -> str:
        operation, operands = value.operation, value.operands
        if operation in _OF_DEVICE and not self._has_device:
            raise ValueError(f"conditions and checks cannot depend on the device, but one uses its {operation}")
        match operation:
            case "pointer" | "size" | "stride":
                return self._field(operation, *operands)
            case "multiprocessors":
                return "call->context->multiprocessors"
            case "counter":
                return self._define("int64_t @ = 0;", "FOVEAL_TRY(foveal_need_counter(call, &@));")
            case "table":
                number, name = self._register(operands[0])
                return self._define("int64_t @ = 0;", f"FOVEAL_TRY(foveal_need_table(call, {number}, &{name}, &@));")
        return self._computed(operation, *operands)

    def _integer(self, value: Integer) -> str:
        value = checked(value)
        if isinstance(value, int):
            return _literal(value)
        if value not in self._names:
            self._names[value] = self._translated(value)
        return self._names[value]

    def _within(self, value: Integer, least: int, most: int, multiple: int = 1) -> str:
        text, least, most = self._integer(value), max(least, -LARGEST), min(most, LARGEST)
        if not (isinstance(value, int) and least <= value <= most and value % multiple == 0):
            self._require(f"foveal_fits({text}, {_literal(least)}, {_literal(most)}, {multiple})")
        return text

    def _scalar(self, parameter: int, slot: Parameter) -> str:
        kind = dict(enumerate(self._variant.kinds)).get(parameter)
        if not isinstance(kind, Scalar):
            raise ValueError(f"parameter {parameter} is not a scalar")
        source, target, value = DTYPES[kind.dtype], DTYPES.get(str(slot.type)), f"scalar{parameter}"
        if kind.dtype == "i1":
            value = f"({value} != 0)"
        if slot.type in ("fp32", "fp64") and kind.dtype in ("fp16", "bf16"):
            value = f"foveal_widen_{kind.dtype}({value})"
        ranges = source.limits, target.limits if target else None
        widens = ranges[0] and ranges[1] and ranges[1][0] <= ranges[0][0] and ranges[0][1] <= ranges[1][1]
        if target is None or not (widens or slot.type in (kind.dtype, "fp32", "fp64")):
            raise ValueError(f"a scalar of {kind.dtype} cannot be passed to a kernel as {slot.type}")
        if slot.multiple > 1:
            self._require(f"{value} % {slot.multiple} == 0")
        return self._define(f"{target.held_as} @ = ({target.held_as}){value};")

    def _descriptor(self, descriptor: Descriptor, form: TensorMap) -> list[str]:
        rank = len(form.box)
        if not len(descriptor.shape) == len(descriptor.strides) == rank:
            raise ValueError(f"a descriptor needs {rank} sizes and strides, as its box is {form.box}")
        fields = ", ".join(map(self._integer, (descriptor.address, *descriptor.shape, *descriptor.strides)))
        name = self._define(
            f"static const int @_form[] = {{{', '.join(map(str, (*form[:3], *form.box)))}}};",
            f"const int64_t @_fields[] = {{{fields}}};",
            "foveal_descriptor @;",
            f"FOVEAL_TRY(foveal_describe(&@, {rank}, @_form, @_fields));",
        )
        return [f"{name}.map", *(f"{name}.{field}[{axis}]" for field in ("shape", "strides") for axis in range(rank))]

    def _float(self, value: float, dtype: str) -> str:
        """By its bits, which also spells infinities."""
        bits = int.from_bytes(struct.pack("<f" if dtype == "fp32" else "<d", value), "little")
        width = 8 * DTYPES[dtype].size
        return self._define(f"uint{width}_t @ = UINT{width}_C({bits:#x}); /* {float(value)!r} */")

    def _argument(self, argument: Argument, slot: Parameter) -> list[str]:
        """The variables that hold its bytes."""
        if isinstance(slot.type, TensorMap):
            if isinstance(argument, Descriptor):
                return self._descriptor(argument, slot.type)
        elif isinstance(argument, ScalarValue):
            return [self._scalar(argument.parameter, slot)]
        elif slot.type in ("fp32", "fp64"):
            if isinstance(argument, (int, float)):
                return [self._float(argument, slot.type)]
        elif isinstance(argument, (Expression, int)):
            dtype = DTYPES["u64" if slot.type == POINTER else slot.type]
            if dtype.limits:
                value = self._within(argument, *dtype.limits, slot.multiple)
                return [self._define(f"{dtype.held_as} @ = ({dtype.held_as}){value};")]
        raise TypeError(f"a kernel's parameter of type {slot.type} cannot take a {type(argument).__name__}")

    def _prepare(self, launch: Launch) -> str:
        """Returns the statement that starts it."""
        programs, kernel = self._within(launch.programs, 0, _MOST_PROGRAMS), launch.kernel
        held = [name for pair in zip(launch.arguments, kernel.slots, strict=True) for name in self._argument(*pair)]
        held += [self._define("uint64_t @ = 0;") for _ in range(kernel.null_pointers)]
        parameters = self._define(f"void *@[] = {{{', '.join([*(f'&{name}' for name in held), 'NULL'])}}};")
        number, name = self._register(kernel)
        function = self._define("void *@ = NULL;", f"FOVEAL_TRY(foveal_need_kernel(call, {number}, &{name}, &@));")
        return f"FOVEAL_TRY(foveal_start(call, &{name}, {function}, {programs}, {parameters}));"

    def _read(self) -> None:
        for number, value in enumerate(self._variant.selection):
            self._require(f"selectors[{number}] == {_literal(int(value))}", "FOVEAL_MATCH")
        for number, kind in enumerate(self._variant.kinds):
            if isinstance(kind, Tensor):
                form = f"{kind.rank}, {DTYPES[kind.dtype].size}, {kind.optional:d}"
                self.lines.append(f"int64_t tensor{number}[{1 + 2 * kind.rank}];")
                self._require(f"foveal_read_tensor(arguments[{number}], {form}, tensor{number})")
            elif isinstance(kind, Scalar):
                self.lines.append(f"{DTYPES[kind.dtype].read_as} scalar{number} = 0;")
                self._require(f"foveal_read_scalar(arguments[{number}], &scalar{number}, sizeof scalar{number})")

    def write(self) -> None:
        variant = self._variant
        self._read()
        for tests, macro in ((variant.conditions, "FOVEAL_MATCH"), (variant.checks, "FOVEAL_REQUIRE")):
            for test in tests:
                if not is_constant(test, 1):
                    self._require(f"foveal_holds({self._integer(test)})", macro)
        if variant.launches:
            if not any(_needs_device(launch.programs, set()) for launch in variant.launches):
                counts = [self._within(launch.programs, 0, _MOST_PROGRAMS) for launch in variant.launches]
                self.lines.append(f"if (!({' | '.join(counts)})) return 0;")
            self.lines.append("FOVEAL_TRY(foveal_enter(call));")
            self._has_device = True
            starts = [self._prepare(launch) for launch in variant.launches]
            self.lines += starts
        self.lines.append("return 0;")


def statements_of(variant: Variant, register: Register) -> list[str]:
    """For a function of `call`, `arguments` and `selectors`."""
    body = _Body(variant, register)
    body.write()
    return body.lines
