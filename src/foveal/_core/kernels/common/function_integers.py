"""Writing a traced program's integer arithmetic. Each value has bounds, so most are int32 and need no check."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from ...tracing.program import DIVISIONS, SHIFTS, Program, Step
from .function_lines import SIGNS, WORTH_SHARING, Bounds, Line, Lines

INT32 = -(2**31), 2**31 - 1


def bounds_of(dtype: torch.dtype) -> Bounds:
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def within(inner: Bounds, outer: Bounds) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def hull(numbers: Iterable[int]) -> Bounds:
    numbers = list(numbers)
    return min(numbers), max(numbers)


def int_type(*bounds: Bounds) -> str:
    return "int32" if all(within(each, INT32) for each in bounds) else "int64"


class Integers:
    """Writes the steps on integers."""

    def __init__(self, lines: Lines, program: Program) -> None:
        self._lines, self._program = lines, program
        self.addends: dict[Line, tuple[Line, ...]] = {}
        """The two sides of each sum in which only one depends on the query or the key."""
        self.failing: dict[Step, Line] = {}
        """For each step that may have a bad divisor or index, where it has one."""

    def index(self, step: Step, index: Line, size: Line) -> Line:
        (low, high), length = index.bounds, size.bounds[0]
        kind, bounds = int_type(index.bounds, size.bounds), (0, max(length - 1, 0))
        index, size = self._lines.to(kind, index), self._lines.to(kind, size)
        if low < 0:
            index = self._lines.line("tl.where({0} < 0, {0} + {1}, {0})", kind, index, size, bounds=bounds, cost=2)
        if low < -length or high >= length:
            fails = self._lines.line(f"{{0}}.to(tl.u{kind}) >= {{1}}.to(tl.u{kind})", "int1", index, size)
            self.failing[step] = fails
            index = self._lines.line("tl.where({0}, 0, {1})", kind, fails, index, bounds=bounds)
        return self._lines.to(int_type(index.bounds), index)

    def wrapped(self, value: Line, dtype: torch.dtype) -> Line:
        """Let an integer overflow as the dtype does, and hold it in the narrowest type."""
        bounds = bounds_of(dtype)
        if within(value.bounds, bounds):
            return self._lines.to(int_type(value.bounds), value)
        text = f"{{0}}.to(tl.{str(dtype).removeprefix('torch.')}).to(tl.{int_type(bounds)})"
        return self._lines.line(text, int_type(bounds), value, bounds=bounds)

    def _integer(self, text: str, bounds: Bounds, *operands: Line, cost: int = 1, least: Bounds = (0, 0)) -> Line:
        """Compute in a type that holds the operands, the result and `least`."""
        kind = int_type(bounds, least, *(each.bounds for each in operands))
        return self._lines.line(
            text, kind, *(self._lines.to(kind, each) for each in operands), bounds=bounds, cost=cost
        )

    def arithmetic(self, op: str, first: Line, second: Line) -> Line:
        """Apply an operation whose extremes lie at the operands' own."""
        function = {"minimum": min, "maximum": max}.get(op) or getattr(int, f"__{op}__")
        bounds = hull(function(a, b) for a in first.bounds for b in second.bounds)
        text = f"{{0}} {SIGNS[op]} {{1}}" if op in SIGNS else f"tl.{op}({{0}}, {{1}})"
        result = self._integer(text, bounds, first, second)
        if op == "add" and result.sides and not (first.sides and second.sides):
            self.addends[result] = first, second
        return result

    def write(self, step: Step, first: Line, *others: Line) -> Line:
        op, (low, high) = step.op, first.bounds
        if op in ("neg", "bitwise_not"):
            result = self.arithmetic("sub", self._lines.literal(0 if op == "neg" else -1), first)
        elif op == "abs":
            result = self._integer("tl.abs({0})", (max(low, -high, 0), max(high, -low)), first)
        elif op in ("add", "sub", "mul", "minimum", "maximum"):
            result = self.arithmetic(op, first, *others)
        elif op in DIVISIONS | SHIFTS or op == "pow":
            (second,) = others
            if self._program.steps[step.operands[1]].op == "constant":
                second = self._lines.literal(second.bounds[0], second.type)
            write = self._quotient if op in DIVISIONS else self._shifted if op in SHIFTS else self._power
            result = write(step, first, second)
        else:
            ends = [*first.bounds, *others[0].bounds]
            top = 1 << max(max(each, ~each) for each in ends).bit_length()
            tops = [each.bounds[1] for each in (first, *others) if op == "bitwise_and" and each.bounds[0] >= 0]
            bounds = (0, min(tops)) if tops else (-top if min(ends) < 0 else 0, top - 1)
            result = self._integer(f"{{0}} {SIGNS[op]} {{1}}", bounds, first, *others)
        return self.wrapped(result, step.dtype)

    def _quotient(self, step: Step, first: Line, second: Line) -> Line:
        """Divide, or take a remainder. Triton's operators round towards zero."""
        op, (low, high), (least, most) = step.op, first.bounds, second.bounds
        if least <= 0 <= most:
            fails = self.failing[step] = self._lines.line("{0} == 0", "int1", second)
            second = self._lines.line("tl.where({0}, 1, {1})", second.type, fails, second, bounds=(least, max(most, 1)))
        rounds_down, is_plain = op in ("floor_divide", "remainder"), low >= 0 and least >= 0
        farthest, widest = max(-low, high), max(-least, most, 1)
        if op in ("floor_divide", "trunc_divide"):
            bounds = (-farthest, farthest)
            if least > 0 and (rounds_down or is_plain):
                bounds = hull(a // b for a in first.bounds for b in second.bounds)
            texts = f"{{0}} >> {most.bit_length() - 1}", "{0} // {1}", "floor_divide({0}, {1})"
        else:
            bounds = 0 if is_plain or (rounds_down and least >= 0) else 1 - widest, widest - 1
            texts = "{0} & ({1} - 1)", "{0} % {1}", "remainder({0}, {1})"
        is_shift = second.text.startswith("tl.cast(") and least == most > 0 and most.bit_count() == 1
        form = 0 if is_shift and (rounds_down or is_plain) else 1 if is_plain or not rounds_down else 2
        return self._integer(texts[form], bounds, first, second, cost=1 if form == 0 else WORTH_SHARING)

    def _shifted(self, step: Step, first: Line, second: Line) -> Line:
        """Shift. As in PyTorch, an amount out of range shifts everything out."""
        bits, is_left = 8 * step.dtype.itemsize, step.op == "bitwise_left_shift"
        amounts, inside = second.bounds, None
        if not within(amounts, (0, bits - 1)):
            inside, amounts = self._lines.line(f"({{0}} >= 0) & ({{0}} < {bits})", "int1", second), (0, bits - 1)
            second = self._lines.line(
                f"tl.where({{0}}, {{1}}, {bits - 1})", second.type, inside, second, bounds=amounts
            )
        bounds = hull([0, *(a << b if is_left else a >> b for a in first.bounds for b in amounts)])
        result = self._integer(
            "{0} << {1}" if is_left else "{0} >> {1}", bounds, first, second, least=(0, 1 << amounts[1])
        )
        if inside is not None and (is_left or step.dtype == torch.uint8):
            return self._lines.line("tl.where({0}, {1}, 0)", result.type, inside, result, bounds=bounds)
        return result

    def _power(self, step: Step, base: Line, exponent: Line) -> Line:
        most, bits = max(exponent.bounds[1], 0), max(exponent.bounds[1], 1).bit_length()
        top = max(-base.bounds[0], base.bounds[1], 1) ** min(most, 65)
        return self._integer(f"power({{0}}, {{1}}, {bits})", (-top, top), base, exponent, cost=WORTH_SHARING)
