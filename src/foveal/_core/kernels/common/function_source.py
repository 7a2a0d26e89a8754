"""Writing a traced program as Triton source, which inlines into Triton and Gluon kernels alike.

A kernel passes the queries' numbers as one column and the keys' as one row, or the reverse. So by broadcasting, what
depends on one side alone is computed once for each of its tokens. The sizes of a call bound each integer, which lets
most be int32 and most indices go unchecked. Constants are run-time arguments, so that new values compile nothing. Only
divisors, shifts and exponents of integers are compiled in.
"""

from __future__ import annotations

import functools
import itertools
import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...tracing.program import COMPARISONS, KEY, QUERY, SCORE, Program, Step
from .function_floats import Floats, float_type
from .function_integers import INT32, Integers, bounds_of, hull, int_type, within
from .function_lines import BY_KEY, BY_PAIR, BY_QUERY, SIGNS, WORTH_SHARING, Line, Lines

_SIDES = {SCORE: BY_PAIR, QUERY: BY_QUERY, KEY: BY_KEY}
_NAMES = "score", "b", "h", "i", "j"
ARGUMENTS = "inputs, b, h, i, j"


class Setting(NamedTuple):
    """What a program's source depends on."""

    sizes: tuple[int, int, int, int]
    """How many batch entries, heads, queries and keys there are."""
    shapes: tuple[tuple[int, ...], ...]
    """Of the captured tensors."""
    ptx: bool
    rough: bool
    """Whether the hardware's approximations may serve for each pair."""


def _is_wide(step: Step) -> bool:
    """Whether a constant takes 64 bits."""
    is_float = step.dtype.is_floating_point
    return step.dtype == torch.float64 if is_float else not within((step.literals[0],) * 2, INT32)


@functools.lru_cache(maxsize=1024)
def constants_of(program: Program) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the bits of the program's constants, as those of 32 bits and those of 64."""
    found: tuple[list[int], list[int]] = [], []
    for step in (each for each in program.steps if each.op == "constant"):
        number, formats = step.literals[0], ("q", "d") if _is_wide(step) else ("i", "f")
        bits = struct.unpack(formats[0], struct.pack(formats[1], number))[0] if type(number) is float else number
        found[_is_wide(step)].append(bits)
    return tuple(found[0]), tuple(found[1])


class Writer(Lines):
    """Turns a program's steps into lines."""

    def __init__(self, program: Program, setting: Setting, rows: int = QUERY) -> None:
        super().__init__()
        self._program, self._setting, self._rows = program, setting, rows
        self._integers, self._floats = Integers(self, program), Floats(self, program, setting.rough)
        self._constants = itertools.count(), itertools.count()
        self.values: list[Line] = []
        for number, step in enumerate(program.steps):
            self.values.append(self._write(number, step, *(self.values[each] for each in step.operands)))

    def failures(self) -> tuple[Line, ...]:
        """Return, if the result may have any, which pairs have a bad index or divisor."""
        program, failing = self._program, self._integers.failing
        needed = (program.steps[number] for number in program.needed_for([program.result]))
        found = sorted((failing[step] for step in needed if step in failing), key=lambda each: each.sides)
        return (functools.reduce(functools.partial(self.line, "{0} | {1}", "int1"), found),) if found else ()

    def _write(self, number: int, step: Step, *operands: Line) -> Line:
        if not operands and step.op != "load":
            return self._leaf(step)
        if step.op == "index":
            return self._integers.index(step, *operands)
        if step.op in ("load", "cast", "where"):
            return getattr(self, f"_{step.op}")(step, *operands)
        if step.op in COMPARISONS:
            kind = max((each.type for each in operands), key=lambda name: name.endswith("64"))
            operands = tuple(self.to("int32" if kind == "int1" else kind, each) for each in operands)
            return self.line(f"{{0}} {SIGNS[step.op]} {{1}}", "int1", *operands)
        if step.dtype == torch.bool:
            text = {"bitwise_not": "~{0}", "abs": "{0}"}.get(step.op) or f"{{0}} {SIGNS[step.op]} {{1}}"
            return self.line(text, "int1", *operands)
        if step.dtype.is_floating_point:
            return self._floats.write(number, step, *operands)
        return self._integers.write(step, *operands)

    def _leaf(self, step: Step) -> Line:
        which = step.literals[0]
        if step.op == "size":
            return self.size(*step.literals)
        if step.op == "argument" and which == SCORE:
            return self.line("score", "float32", cost=0, sides=BY_PAIR)
        if step.op == "argument":
            return self._argument(which)
        place = next(self._constants[_is_wide(step)])
        text = f"inputs.wide[{place}].value.to(tl.int64)" if _is_wide(step) else f"inputs.numbers[{place}]"
        if step.dtype.is_floating_point:
            return self.line(f"{text}.to(tl.{float_type(step.dtype)}, bitcast=True)", float_type(step.dtype), cost=0)
        if step.dtype == torch.bool:
            return self.line(f"{text} != 0", "int1", cost=0)
        return self.line(text, int_type((which, which)), bounds=(which, which), cost=0)

    def _argument(self, which: int) -> Line:
        """Return an index. A kernel spends several operations on a token's number, which the cost counts."""
        bounds, sides = (0, max(self._setting.sizes[which - 1] - 1, 0)), _SIDES.get(which, 0)
        text = f"tl.cast({_NAMES[which]}, tl.int32)"
        return self.line(text, "int32", bounds=bounds, cost=WORTH_SHARING if sides else 0, sides=sides)

    def size(self, tensor: int, axis: int) -> Line:
        bounds = (self._setting.shapes[tensor][axis],) * 2
        text = f"inputs.tensors[{int(tensor)}].shape[{int(axis)}].value.to(tl.{int_type(bounds)})"
        return self.line(text, int_type(bounds), bounds=bounds, cost=0)

    def _load(self, step: Step, *indices: Line) -> Line:
        """Add up the address from the fewest sides to the most. The last sum joins the load's own instruction."""
        dtype, shape, tensor = step.dtype, self._setting.shapes[step.literals[0]], f"inputs.tensors[{step.literals[0]}]"
        kind = "int64" if dtype.itemsize == 8 else "int32"
        address = self.line(f"{tensor}.data.to(tl.int64)", "int64", cost=0)
        is_small, last = math.prod(shape) * dtype.itemsize < 2**31, ()
        terms = [
            (axis, part) for axis, index in enumerate(indices) for part in self._integers.addends.get(index, (index,))
        ]
        for place, (axis, index) in enumerate(sorted(terms, key=lambda term: term[1].sides.bit_count()), 1):
            is_narrow = index.type == "int32" and (is_small or axis == len(shape) - 1)
            stride = self.line(f"{tensor}.strides[{axis}].value.to(tl.int{32 if is_narrow else 64})", "", cost=0)
            if is_narrow and place == len(terms):
                last = index, stride  # type: ignore[assignment]
            else:
                address = self.line("{0} + {1}.to(tl.int64) * {2}.to(tl.int64)", "int64", address, index, stride)
        if self._setting.ptx and not address.sides and any(index.sides == BY_PAIR for index in indices):
            # This adds 0. An instruction takes only one operand that all threads share, and the stride is one.
            address = self.line("{0} + ({1} >> 31)", "int64", address, self._argument(self._rows))
        is_signed = not dtype.is_floating_point and dtype not in (torch.bool, torch.uint8)
        last_step = "({1}, {2})" if last else "()"
        text = f"load_bits({{0}}, {last_step}, {8 * dtype.itemsize}, {is_signed}, {self._setting.ptx})"
        bounds = (0, 0) if dtype.is_floating_point else bounds_of(dtype)
        bits = self.line(text, kind, address, *last, bounds=bounds, cost=WORTH_SHARING)
        bits = self.literal(0, kind) if 0 in shape else bits
        if not dtype.is_floating_point:
            return self.line("{0} != 0", "int1", bits) if dtype == torch.bool else bits
        narrow = {
            torch.bfloat16: "({0} << 16).to(tl.float32, bitcast=True)",
            torch.float16: "{0}.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)",
        }
        return self.line(narrow.get(dtype, f"{{0}}.to(tl.{float_type(dtype)}, bitcast=True)"), float_type(dtype), bits)

    def _cast(self, step: Step, value: Line) -> Line:
        dtype = step.dtype
        if dtype == torch.bool:
            return self.line("{0} != 0", "int1", value)
        if dtype in (torch.float16, torch.bfloat16):
            rounded = f"{{0}}.to(tl.{str(dtype).removeprefix('torch.')}).to(tl.float32)"
            return self.line(rounded, "float32", self.to("float32", value))
        if dtype.is_floating_point:
            return self.to(float_type(dtype), value)
        if value.type.startswith("float"):
            value = self.line("{0}.to(tl.int64)", "int64", value, bounds=bounds_of(torch.int64))
        return self._integers.wrapped(value, dtype)

    def _where(self, step: Step, condition: Line, *values: Line) -> Line:
        bounds = hull(end for each in values for end in each.bounds)
        kind = int_type(bounds) if values[0].type in ("int32", "int64") else values[0].type
        return self.line("tl.where({0}, {1}, {2})", kind, condition, *(self.to(kind, v) for v in values), bounds=bounds)

    def offset(self, load: Step) -> Line:
        """Return where a load's element lies in a contiguous tensor."""
        terms = [self.literal(0)]
        for axis, index in enumerate(load.operands):
            sizes = (self.size(load.literals[0], later) for later in range(axis + 1, len(load.operands)))
            terms.append(
                functools.reduce(functools.partial(self._integers.arithmetic, "mul"), sizes, self.values[index])
            )
        return functools.reduce(
            functools.partial(self._integers.arithmetic, "add"), sorted(terms, key=lambda t: t.sides)
        )


class Source(NamedTuple):
    text: str
    may_fail: bool
    """Whether an index or divisor is not known to be good."""


def score_source(program: Program, setting: Setting, columns_are_keys: bool) -> Source:
    """Write `modify`, and `of_columns`, whose only result is its last argument.

    `modify` returns three tuples: the score, its slope unless that is 1, and which pairs fail if any may.
    """
    writer = Writer(program, setting, QUERY if columns_are_keys else KEY)
    slope = (writer.values[program.slope],) if program.slope is not None and program.has_slope else ()
    outputs = (writer.values[program.result],), slope, writer.failures()
    shared = writer.worth_sharing(sum(outputs, ()), BY_KEY if columns_are_keys else BY_QUERY)
    functions = (
        writer.function(f"of_columns({ARGUMENTS})", [shared]),
        writer.function(f"modify(score, {ARGUMENTS}, columns)", outputs, shared),
    )
    return Source("".join(functions), bool(outputs[2]))


def partials_source(program: Program, setting: Setting, tensors: Sequence[int]) -> Source:
    """Write `partials`. For each of these tensors' `partials_by` it returns the element's offset and the derivative."""
    writer = Writer(program, setting)
    found = [pair for tensor in tensors for pair in program.partials_by(tensor)]
    outputs = [(writer.offset(program.steps[at]), writer.to("float32", writer.values[by])) for at, by in found]
    return Source(writer.function(f"partials(score, {ARGUMENTS})", outputs), False)
