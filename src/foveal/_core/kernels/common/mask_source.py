"""Writing a traced predicate as Triton source: once for pairs, and once in interval arithmetic for a whole box.

What depends on the query alone or on the key alone is computed exactly, and its extremes bound the rest. That settles
most boxes of a causal mask, a window or sorted document ids without a look at their pairs.
"""

from __future__ import annotations

import functools

import torch

from ...tracing.program import COMPARISONS, Program, Step
from .function_source import ARGUMENTS, BY_PAIR, Line, Setting, Source, Writer

Interval = tuple[Line, Line]
"""The least and the greatest value in a box, as int64. Bools are 0 and 1."""

_RISING = {"add": "{0} + {1}", "minimum": "tl.minimum({0}, {1})", "maximum": "tl.maximum({0}, {1})"}
_RISING_BOOLS = {"bitwise_and": "{0} & {1}", "bitwise_or": "{0} | {1}"}
_LARGEST = 2**61


class _Intervals:
    def __init__(self, program: Program, writer: Writer) -> None:
        self._steps, self._writer = program.steps, writer
        self.of = functools.cache(self._of)

    def _line(self, text: str, *operands: Line) -> Line:
        return self._writer.line(text, "int64", *operands)

    def _of(self, number: int) -> Interval:
        """Return the interval of a step that gives integers or bools."""
        step, writer, value = self._steps[number], self._writer, self._writer.values[number]
        if value.sides != BY_PAIR:
            value = writer.to("int32", value) if value.type == "int1" else value
            texts = ("tl.min({0})", "tl.max({0})") if value.sides else ("{0}", "{0}")
            low, high = (self._line(f"{text}.to(tl.int64)", value) for text in texts)
            return low, high
        is_exact = not any(self._steps[each].dtype.is_floating_point for each in step.operands)
        if is_exact and step.op not in COMPARISONS and step.dtype != torch.bool:  # Unless it may overflow.
            is_exact = step.dtype == torch.int64 and min(value.bounds) > -_LARGEST and max(value.bounds) < _LARGEST
        low, high = (writer.literal(end, "int64") for end in ((0, 1) if step.dtype == torch.bool else value.bounds))
        return (is_exact and self._follow(step)) or (low, high)

    def _follow(self, step: Step) -> Interval | None:
        """Return the interval that follows from those of the operands, if there is a rule for the operation."""
        op, line, is_bool = step.op, self._line, step.dtype == torch.bool
        if op in COMPARISONS:
            return self._compare(op, *map(self.of, step.operands))
        if text := (_RISING_BOOLS if is_bool else _RISING).get(op):
            (a, b), (c, d) = map(self.of, step.operands)
            return line(text, a, c), line(text, b, d)
        if op == "sub":
            (a, b), (c, d) = map(self.of, step.operands)
            return line("{0} - {1}", a, d), line("{0} - {1}", b, c)
        if op == "abs" or (op == "bitwise_not" and is_bool):
            low, high = self.of(step.operands[0])
            if op == "abs":
                return line("tl.maximum(tl.maximum({0}, -{1}), 0)", low, high), line("tl.maximum(-{0}, {1})", low, high)
            return line("1 - {0}", high), line("1 - {0}", low)
        return None

    def _compare(self, op: str, first: Interval, second: Interval) -> Interval:
        """Return whether the comparison holds for every pair, and whether it may for some."""
        ends = (*second, *first) if op in ("gt", "ge") else (*first, *second)
        texts = {
            "eq": ("({0} == {3}) & ({1} == {2})", "({0} <= {3}) & ({2} <= {1})"),
            "ne": ("({0} > {3}) | ({2} > {1})", "({0} != {3}) | ({1} != {2})"),
            **dict.fromkeys(("lt", "gt"), ("{1} < {2}", "{0} < {3}")),
            **dict.fromkeys(("le", "ge"), ("{1} <= {2}", "{0} <= {3}")),
        }
        every, some = (self._line(f"({text}).to(tl.int64)", *ends) for text in texts[op])
        return every, some


def mask_source(program: Program, setting: Setting) -> Source:
    """Write `holds` and `judge`.

    `holds` returns two tuples: whether the pairs are visible, and which fail if any may. `judge` takes a box's queries
    and keys as two vectors. Its one tuple says whether surely every pair is visible, and whether some may be.
    """
    writer = Writer(program, setting)
    outputs = (writer.values[program.result],), writer.failures()
    unknown = writer.literal(0, "int64"), writer.literal(1, "int64")
    verdict = unknown if outputs[1] else _Intervals(program, writer).of(program.result)  # Every failure must show.
    functions = writer.function(f"holds({ARGUMENTS})", outputs), writer.function(f"judge({ARGUMENTS})", [verdict])
    return Source("".join(functions), bool(outputs[1]))
