"""Writing a traced program's arithmetic on floats, with the hardware's approximations where they may serve."""

from __future__ import annotations

import functools
import math

import torch

from ...tracing.program import DIVISIONS, OF_FLOATS, ROUNDINGS, Program, Step
from .function_lines import BY_PAIR, SIGNS, WORTH_SHARING, Line, Lines

_APPROXIMATE = {"exp2": "ex2", "log2": "lg2", "sqrt": "sqrt", "rsqrt": "rsqrt", "tanh": "tanh"}
_PASS_ERRORS_ON = {"add", "sub", "neg", "abs", "where", "minimum", "maximum", "cast"}
_MOST_GAIN = 1e3  # Of an absolute error of 2**-22, which then stays below half precision's rounding of a logit.


def float_type(dtype: torch.dtype) -> str:
    return "float64" if dtype == torch.float64 else "float32"


def _error_gains(program: Program) -> tuple[list[float], set[int]]:
    """Return how much each step's absolute error can grow until the result, and the steps that feed a jump.

    A jump, such as a comparison or a cast to an integer, would turn the least error into another result.
    """
    steps, gains, jumping = program.steps, [0.0] * len(program.steps), set[int]()
    gains[program.result] = 1.0
    for number in reversed(program.needed_for([program.result])):
        step = steps[number]
        if number in jumping or step.op in ROUNDINGS | DIVISIONS or not step.dtype.is_floating_point:
            jumping.update(step.operands)
        factors = [abs(steps[each].literals[0]) for each in step.operands if steps[each].op == "constant"]
        factor = 1.0 if step.op in _PASS_ERRORS_ON else factors[0] if step.op == "mul" and factors else math.inf
        for operand in step.operands:
            gains[operand] += gains[number] * factor
    return gains, jumping


class Floats:
    """Writes the steps on floats. `rough` is as in `Setting`."""

    def __init__(self, lines: Lines, program: Program, rough: bool) -> None:
        self._lines, self._rough = lines, rough
        self._gains, self._jumping = _error_gains(program)
        self._factors: dict[Line, tuple[Line, Line]] = {}

    def write(self, number: int, step: Step, *operands: Line) -> Line:
        op, kind = step.op, float_type(step.dtype)
        is_by_pair = functools.reduce(int.__or__, (each.sides for each in operands)) == BY_PAIR
        is_rough = self._rough and kind == "float32" and is_by_pair and number not in self._jumping
        if is_rough and (rough := self._roughly(number, op, *operands)) is not None:
            return rough
        if op in SIGNS:
            return self._lines.line(f"{{0}} {SIGNS[op]} {{1}}", kind, *operands)
        texts = {
            "neg": "{0} * -1.0",
            "abs": "tl.abs({0})",
            "div": "tl.div_rn({0}, {1})" if kind == "float32" else "{0} / {1}",
            "sqrt": "tl.sqrt_rn({0})" if kind == "float32" else "libdevice.sqrt({0})",
            "round": "libdevice.nearbyint({0})",
            "minimum": "least({0}, {1})",
            "maximum": "greatest({0}, {1})",
            "floor_divide": "floor_divide_floats({0}, {1})",
            "remainder": "remainder_of_floats({0}, {1})",
        }
        if op not in texts and op not in OF_FLOATS | ROUNDINGS | {"pow", "atan2", "fmod"}:
            raise ValueError(f"a traced function applies {op} to floats")
        text = texts.get(op) or f"libdevice.{op}({', '.join(f'{{{at}}}' for at in range(len(operands)))})"
        return self._lines.line(
            text, kind, *operands, cost=1 if op in ("neg", "abs", "minimum", "maximum") else WORTH_SHARING
        )

    def _product(self, first: Line, second: Line) -> Line:
        """Multiply. Factors that do not depend on the pair are first multiplied with each other."""
        first, second = sorted((first, second), key=lambda each: -each.sides.bit_count())
        if first in self._factors and self._factors[first][1].sides | second.sides != BY_PAIR:
            first, inner = self._factors[first]
            second = self._lines.line("{0} * {1}", "float32", inner, second)
        product = self._lines.line("{0} * {1}", "float32", first, second)
        self._factors[product] = first, second
        return product

    def _roughly(self, number: int, op: str, first: Line, *others: Line) -> Line | None:
        """Return a faster form of an operation on each pair, whose error is far below half precision's."""

        def approximate(name: str, value: Line) -> Line:
            return self._lines.line(f'approximate({{0}}, "{name}")', "float32", value)

        def times(value: Line, factor: float) -> Line:
            return self._product(value, self._lines.line(f"tl.cast({factor!r}, tl.float32)", "float32", cost=0))

        if op in ("add", "sub"):
            for product, addend, signs in ((others[0], first, ("", "")), (first, others[0], ("", ""))):
                if product in self._factors:
                    if op == "sub":
                        signs = (" * -1.0", "") if addend is first else ("", " * -1.0")
                    text = f"tl.fma({{0}}, {{1}}{signs[0]}, {{2}}{signs[1]})"
                    return self._lines.line(text, "float32", *self._factors[product], addend)
        elif op == "mul":
            return self._product(first, *others)
        elif op == "div":
            return self._product(first, approximate("rcp", others[0]))
        elif op == "exp":
            return approximate("ex2", times(first, math.log2(math.e)))
        elif op == "log" or (op == "log1p" and self._gains[number] <= _MOST_GAIN):
            first = first if op == "log" else self._lines.line("{0} + 1.0", "float32", first)
            return times(approximate("lg2", first), math.log(2))
        elif op == "erf":
            return self._lines.line("approximate_erf({0})", "float32", first)
        elif op in _APPROXIMATE:
            return approximate(_APPROXIMATE[op], first)
        return None
