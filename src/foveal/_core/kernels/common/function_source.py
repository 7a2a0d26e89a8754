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
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...tracing.program import COMPARISONS, DIVISIONS, KEY, OF_FLOATS, QUERY, ROUNDINGS, SCORE, SHIFTS, Program, Step

Bounds = tuple[int, int]
_BY_QUERY, _BY_KEY, BY_PAIR = 1, 2, 3
_SIDES = {SCORE: BY_PAIR, QUERY: _BY_QUERY, KEY: _BY_KEY}
_NAMES = "score", "b", "h", "i", "j"
ARGUMENTS = "inputs, b, h, i, j"
_INT32 = -(2**31), 2**31 - 1
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_SIGNS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_APPROXIMATE = {"exp2": "ex2", "log2": "lg2", "sqrt": "sqrt", "rsqrt": "rsqrt", "tanh": "tanh"}
_PASS_ERRORS_ON = {"add", "sub", "neg", "abs", "where", "minimum", "maximum", "cast"}
_MOST_GAIN = 1e3  # Of an absolute error of 2**-22, which then stays below half precision's rounding of a logit.
_MOST_SHARED = 4  # Values for each column that a kernel may hold across its wait for the scores.
_WORTH_SHARING = 6  # Operations.


class Setting(NamedTuple):
    """What a program's source depends on."""

    sizes: tuple[int, int, int, int]
    """How many batch entries, heads, queries and keys there are."""
    shapes: tuple[tuple[int, ...], ...]
    """Of the captured tensors."""
    ptx: bool
    rough: bool
    """Whether the hardware's approximations may serve for each pair."""


@dataclass(frozen=True, eq=False)
class Line:
    """One assignment. Its text has `{0}`, `{1}` and so on for its operands."""

    text: str
    operands: tuple[Line, ...]
    type: str
    """`int1`, `int32`, `int64`, `float32` or `float64`."""
    sides: int
    bounds: Bounds = (0, 1)
    cost: int = 1


def _bounds_of(dtype: torch.dtype) -> Bounds:
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _within(inner: Bounds, outer: Bounds) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def _hull(numbers: Iterable[int]) -> Bounds:
    numbers = list(numbers)
    return min(numbers), max(numbers)


def _int_type(*bounds: Bounds) -> str:
    return "int32" if all(_within(each, _INT32) for each in bounds) else "int64"


def _float_type(dtype: torch.dtype) -> str:
    return "float64" if dtype == torch.float64 else "float32"


def _is_wide(step: Step) -> bool:
    """Whether a constant takes 64 bits."""
    is_float = step.dtype.is_floating_point
    return step.dtype == torch.float64 if is_float else not _within((step.literals[0],) * 2, _INT32)


@functools.lru_cache(maxsize=1024)
def constants_of(program: Program) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the bits of the program's constants, as those of 32 bits and those of 64."""
    found: tuple[list[int], list[int]] = [], []
    for step in (each for each in program.steps if each.op == "constant"):
        number, formats = step.literals[0], ("q", "d") if _is_wide(step) else ("i", "f")
        bits = struct.unpack(formats[0], struct.pack(formats[1], number))[0] if type(number) is float else number
        found[_is_wide(step)].append(bits)
    return tuple(found[0]), tuple(found[1])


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


class Writer:
    """Turns a program's steps into lines, and lines into functions."""

    def __init__(self, program: Program, setting: Setting, rows: int = QUERY) -> None:
        self._program, self._setting, self._rows = program, setting, rows
        self._lines: dict[tuple[object, ...], Line] = {}
        self._gains, self._jumping = _error_gains(program)
        self._constants = itertools.count(), itertools.count()
        self._factors: dict[Line, tuple[Line, Line]] = {}
        self._addends: dict[Line, tuple[Line, ...]] = {}
        self._failing: dict[int, Line] = {}
        self.values: list[Line] = []
        for number, step in enumerate(program.steps):
            self._number = number
            self.values.append(self._write(step, *(self.values[each] for each in step.operands)))

    def line(
        self, text: str, type: str, *operands: Line, bounds: Bounds = (0, 1), cost: int = 1, sides: int = 0
    ) -> Line:
        sides = functools.reduce(int.__or__, (each.sides for each in operands), sides)
        return self._lines.setdefault((text, *operands), Line(text, operands, type, sides, bounds, cost))

    def literal(self, number: int, type: str = "int32") -> Line:
        return self.line(f"tl.cast({int(number)}, tl.{type})", type, bounds=(number, number), cost=0)

    def to(self, type: str, value: Line) -> Line:
        if value.type == type:
            return value
        return self.line(f"{{0}}.to(tl.{type})", type, value, bounds=value.bounds, cost=0)

    def _fails_where(self, condition: Line) -> None:
        self._failing[self._number] = condition

    def failures(self) -> tuple[Line, ...]:
        """Return, if the result may have any, which pairs have a bad index or divisor."""
        needed = self._program.needed_for([self._program.result])
        found = sorted((self._failing[each] for each in needed if each in self._failing), key=lambda each: each.sides)
        return (functools.reduce(functools.partial(self.line, "{0} | {1}", "int1"), found),) if found else ()

    def _write(self, step: Step, *operands: Line) -> Line:
        if not operands and step.op != "load":
            return self._leaf(step)
        if step.op in ("index", "load", "cast", "where"):
            return getattr(self, f"_{step.op}")(step, *operands)
        if step.op in COMPARISONS:
            kind = max((each.type for each in operands), key=lambda name: name.endswith("64"))
            operands = tuple(self.to("int32" if kind == "int1" else kind, each) for each in operands)
            return self.line(f"{{0}} {_SIGNS[step.op]} {{1}}", "int1", *operands)
        if step.dtype == torch.bool:
            text = {"bitwise_not": "~{0}", "abs": "{0}"}.get(step.op) or f"{{0}} {_SIGNS[step.op]} {{1}}"
            return self.line(text, "int1", *operands)
        return (self._of_floats if step.dtype.is_floating_point else self._of_integers)(step, *operands)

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
            return self.line(f"{text}.to(tl.{_float_type(step.dtype)}, bitcast=True)", _float_type(step.dtype), cost=0)
        if step.dtype == torch.bool:
            return self.line(f"{text} != 0", "int1", cost=0)
        return self.line(text, _int_type((which, which)), bounds=(which, which), cost=0)

    def _argument(self, which: int) -> Line:
        """Return an index. A kernel spends several operations on a token's number, which the cost counts."""
        bounds, sides = (0, max(self._setting.sizes[which - 1] - 1, 0)), _SIDES.get(which, 0)
        text = f"tl.cast({_NAMES[which]}, tl.int32)"
        return self.line(text, "int32", bounds=bounds, cost=_WORTH_SHARING if sides else 0, sides=sides)

    def size(self, tensor: int, axis: int) -> Line:
        bounds = (self._setting.shapes[tensor][axis],) * 2
        text = f"inputs.tensors[{int(tensor)}].shape[{int(axis)}].value.to(tl.{_int_type(bounds)})"
        return self.line(text, _int_type(bounds), bounds=bounds, cost=0)

    def _index(self, step: Step, index: Line, size: Line) -> Line:
        (low, high), length = index.bounds, size.bounds[0]
        kind, bounds = _int_type(index.bounds, size.bounds), (0, max(length - 1, 0))
        index, size = self.to(kind, index), self.to(kind, size)
        if low < 0:
            index = self.line("tl.where({0} < 0, {0} + {1}, {0})", kind, index, size, bounds=bounds, cost=2)
        if low < -length or high >= length:
            fails = self.line(f"{{0}}.to(tl.u{kind}) >= {{1}}.to(tl.u{kind})", "int1", index, size)
            self._fails_where(fails)
            index = self.line("tl.where({0}, 0, {1})", kind, fails, index, bounds=bounds)
        return self.to(_int_type(index.bounds), index)

    def _load(self, step: Step, *indices: Line) -> Line:
        """Add up the address from the fewest sides to the most. The last sum joins the load's own instruction."""
        dtype, shape, tensor = step.dtype, self._setting.shapes[step.literals[0]], f"inputs.tensors[{step.literals[0]}]"
        kind = "int64" if dtype.itemsize == 8 else "int32"
        address = self.line(f"{tensor}.data.to(tl.int64)", "int64", cost=0)
        is_small, last = math.prod(shape) * dtype.itemsize < 2**31, ()
        terms = [(axis, part) for axis, index in enumerate(indices) for part in self._addends.get(index, (index,))]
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
        bounds = (0, 0) if dtype.is_floating_point else _bounds_of(dtype)
        bits = self.line(text, kind, address, *last, bounds=bounds, cost=_WORTH_SHARING)
        bits = self.literal(0, kind) if 0 in shape else bits
        if not dtype.is_floating_point:
            return self.line("{0} != 0", "int1", bits) if dtype == torch.bool else bits
        narrow = {
            torch.bfloat16: "({0} << 16).to(tl.float32, bitcast=True)",
            torch.float16: "{0}.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)",
        }
        return self.line(
            narrow.get(dtype, f"{{0}}.to(tl.{_float_type(dtype)}, bitcast=True)"), _float_type(dtype), bits
        )

    def _cast(self, step: Step, value: Line) -> Line:
        dtype = step.dtype
        if dtype == torch.bool:
            return self.line("{0} != 0", "int1", value)
        if dtype in (torch.float16, torch.bfloat16):
            rounded = f"{{0}}.to(tl.{str(dtype).removeprefix('torch.')}).to(tl.float32)"
            return self.line(rounded, "float32", self.to("float32", value))
        if dtype.is_floating_point:
            return self.to(_float_type(dtype), value)
        if value.type.startswith("float"):
            value = self.line("{0}.to(tl.int64)", "int64", value, bounds=_bounds_of(torch.int64))
        return self._wrapped(value, dtype)

    def _wrapped(self, value: Line, dtype: torch.dtype) -> Line:
        """Let an integer overflow as the dtype does, and hold it in the narrowest type."""
        bounds = _bounds_of(dtype)
        if _within(value.bounds, bounds):
            return self.to(_int_type(value.bounds), value)
        text = f"{{0}}.to(tl.{str(dtype).removeprefix('torch.')}).to(tl.{_int_type(bounds)})"
        return self.line(text, _int_type(bounds), value, bounds=bounds)

    def _where(self, step: Step, condition: Line, *values: Line) -> Line:
        bounds = _hull(end for each in values for end in each.bounds)
        kind = _int_type(bounds) if values[0].type in ("int32", "int64") else values[0].type
        return self.line("tl.where({0}, {1}, {2})", kind, condition, *(self.to(kind, v) for v in values), bounds=bounds)

    def integer(self, text: str, bounds: Bounds, *operands: Line, cost: int = 1, least: Bounds = (0, 0)) -> Line:
        """Compute in a type that holds the operands, the result and `least`."""
        kind = _int_type(bounds, least, *(each.bounds for each in operands))
        return self.line(text, kind, *(self.to(kind, each) for each in operands), bounds=bounds, cost=cost)

    def arithmetic(self, op: str, first: Line, second: Line) -> Line:
        """Apply an operation whose extremes lie at the operands' own."""
        function = {"minimum": min, "maximum": max}.get(op) or getattr(int, f"__{op}__")
        bounds = _hull(function(a, b) for a in first.bounds for b in second.bounds)
        text = f"{{0}} {_SIGNS[op]} {{1}}" if op in _SIGNS else f"tl.{op}({{0}}, {{1}})"
        result = self.integer(text, bounds, first, second)
        if op == "add" and result.sides and not (first.sides and second.sides):
            self._addends[result] = first, second
        return result

    def _of_integers(self, step: Step, first: Line, *others: Line) -> Line:
        op, (low, high) = step.op, first.bounds
        if op in ("neg", "bitwise_not"):
            result = self.arithmetic("sub", self.literal(0 if op == "neg" else -1), first)
        elif op == "abs":
            result = self.integer("tl.abs({0})", (max(low, -high, 0), max(high, -low)), first)
        elif op in ("add", "sub", "mul", "minimum", "maximum"):
            result = self.arithmetic(op, first, *others)
        elif op in DIVISIONS | SHIFTS or op == "pow":
            (second,) = others
            if self._program.steps[step.operands[1]].op == "constant":
                second = self.literal(second.bounds[0], second.type)
            write = self._quotient if op in DIVISIONS else self._shifted if op in SHIFTS else self._power
            result = write(step, first, second)
        else:
            ends = [*first.bounds, *others[0].bounds]
            top = 1 << max(max(each, ~each) for each in ends).bit_length()
            tops = [each.bounds[1] for each in (first, *others) if op == "bitwise_and" and each.bounds[0] >= 0]
            bounds = (0, min(tops)) if tops else (-top if min(ends) < 0 else 0, top - 1)
            result = self.integer(f"{{0}} {_SIGNS[op]} {{1}}", bounds, first, *others)
        return self._wrapped(result, step.dtype)

    def _quotient(self, step: Step, first: Line, second: Line) -> Line:
        """Divide, or take a remainder. Triton's operators round towards zero."""
        op, (low, high), (least, most) = step.op, first.bounds, second.bounds
        if least <= 0 <= most:
            self._fails_where(fails := self.line("{0} == 0", "int1", second))
            second = self.line("tl.where({0}, 1, {1})", second.type, fails, second, bounds=(least, max(most, 1)))
        rounds_down, is_plain = op in ("floor_divide", "remainder"), low >= 0 and least >= 0
        farthest, widest = max(-low, high), max(-least, most, 1)
        if op in ("floor_divide", "trunc_divide"):
            bounds = (-farthest, farthest)
            if least > 0 and (rounds_down or is_plain):
                bounds = _hull(a // b for a in first.bounds for b in second.bounds)
            texts = f"{{0}} >> {most.bit_length() - 1}", "{0} // {1}", "floor_divide({0}, {1})"
        else:
            bounds = 0 if is_plain or (rounds_down and least >= 0) else 1 - widest, widest - 1
            texts = "{0} & ({1} - 1)", "{0} % {1}", "remainder({0}, {1})"
        is_shift = second.text.startswith("tl.cast(") and least == most > 0 and most.bit_count() == 1
        form = 0 if is_shift and (rounds_down or is_plain) else 1 if is_plain or not rounds_down else 2
        return self.integer(texts[form], bounds, first, second, cost=1 if form == 0 else _WORTH_SHARING)

    def _shifted(self, step: Step, first: Line, second: Line) -> Line:
        """Shift. As in PyTorch, an amount out of range shifts everything out."""
        bits, is_left = 8 * step.dtype.itemsize, step.op == "bitwise_left_shift"
        amounts, inside = second.bounds, None
        if not _within(amounts, (0, bits - 1)):
            inside, amounts = self.line(f"({{0}} >= 0) & ({{0}} < {bits})", "int1", second), (0, bits - 1)
            second = self.line(f"tl.where({{0}}, {{1}}, {bits - 1})", second.type, inside, second, bounds=amounts)
        bounds = _hull([0, *(a << b if is_left else a >> b for a in first.bounds for b in amounts)])
        result = self.integer(
            "{0} << {1}" if is_left else "{0} >> {1}", bounds, first, second, least=(0, 1 << amounts[1])
        )
        if inside is not None and (is_left or step.dtype == torch.uint8):
            return self.line("tl.where({0}, {1}, 0)", result.type, inside, result, bounds=bounds)
        return result

    def _power(self, step: Step, base: Line, exponent: Line) -> Line:
        most, bits = max(exponent.bounds[1], 0), max(exponent.bounds[1], 1).bit_length()
        top = max(-base.bounds[0], base.bounds[1], 1) ** min(most, 65)
        return self.integer(f"power({{0}}, {{1}}, {bits})", (-top, top), base, exponent, cost=_WORTH_SHARING)

    def _of_floats(self, step: Step, *operands: Line) -> Line:
        op, kind, number = step.op, _float_type(step.dtype), self._number
        is_by_pair = functools.reduce(int.__or__, (each.sides for each in operands)) == BY_PAIR
        is_rough = self._setting.rough and kind == "float32" and is_by_pair and number not in self._jumping
        if is_rough and (rough := self._roughly(op, *operands)) is not None:
            return rough
        if op in _SIGNS:
            return self.line(f"{{0}} {_SIGNS[op]} {{1}}", kind, *operands)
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
        return self.line(
            text, kind, *operands, cost=1 if op in ("neg", "abs", "minimum", "maximum") else _WORTH_SHARING
        )

    def _product(self, first: Line, second: Line) -> Line:
        """Multiply. Factors that do not depend on the pair are first multiplied with each other."""
        first, second = sorted((first, second), key=lambda each: -each.sides.bit_count())
        if first in self._factors and self._factors[first][1].sides | second.sides != BY_PAIR:
            first, inner = self._factors[first]
            second = self.line("{0} * {1}", "float32", inner, second)
        product = self.line("{0} * {1}", "float32", first, second)
        self._factors[product] = first, second
        return product

    def _roughly(self, op: str, first: Line, *others: Line) -> Line | None:
        """Return a faster form of an operation on each pair, whose error is far below half precision's."""

        def approximate(name: str, value: Line) -> Line:
            return self.line(f'approximate({{0}}, "{name}")', "float32", value)

        def times(value: Line, factor: float) -> Line:
            return self._product(value, self.line(f"tl.cast({factor!r}, tl.float32)", "float32", cost=0))

        if op in ("add", "sub"):
            for product, addend, signs in ((others[0], first, ("", "")), (first, others[0], ("", ""))):
                if product in self._factors:
                    if op == "sub":
                        signs = (" * -1.0", "") if addend is first else ("", " * -1.0")
                    text = f"tl.fma({{0}}, {{1}}{signs[0]}, {{2}}{signs[1]})"
                    return self.line(text, "float32", *self._factors[product], addend)
        elif op == "mul":
            return self._product(first, *others)
        elif op == "div":
            return self._product(first, approximate("rcp", others[0]))
        elif op == "exp":
            return approximate("ex2", times(first, math.log2(math.e)))
        elif op == "log" or (op == "log1p" and self._gains[self._number] <= _MOST_GAIN):
            first = first if op == "log" else self.line("{0} + 1.0", "float32", first)
            return times(approximate("lg2", first), math.log(2))
        elif op in _APPROXIMATE:
            return approximate(_APPROXIMATE[op], first)
        return None

    def offset(self, load: Step) -> Line:
        """Return where a load's element lies in a contiguous tensor."""
        terms = [self.literal(0)]
        for axis, index in enumerate(load.operands):
            sizes = (self.size(load.literals[0], later) for later in range(axis + 1, len(load.operands)))
            terms.append(functools.reduce(functools.partial(self.arithmetic, "mul"), sizes, self.values[index]))
        return functools.reduce(functools.partial(self.arithmetic, "add"), sorted(terms, key=lambda t: t.sides))

    def needed_for(self, outputs: Iterable[Line], given: Sequence[Line] = ()) -> list[Line]:
        needed = set(outputs)
        for line in reversed(self._lines.values()):
            if line in needed and line not in given:
                needed.update(line.operands)
        return [line for line in self._lines.values() if line in needed and line not in given]

    def function(self, head: str, outputs: Sequence[Sequence[Line]], given: Sequence[Line] = ()) -> str:
        """Write a function that returns these tuples. It finds the `given` values in its argument `columns`."""
        names, body = {line: f"columns[{place}]" for place, line in enumerate(given)}, list[str]()
        for line in self.needed_for(itertools.chain(*outputs), given):
            names[line] = f"v{len(body)}"
            body.append(f"    {names[line]} = {line.text.format(*(names[each] for each in line.operands))}\n")
        tuples = "".join(f"({''.join(f'{names[line]}, ' for line in each)}), " for each in outputs)
        return f"def {head}:\n{''.join(body)}    return ({tuples})\n"

    def worth_sharing(self, outputs: Sequence[Line], side: int) -> list[Line]:
        """Return the values of one side that pairs need, and that cost more than a trip through shared memory."""
        users = [line for line in self.needed_for(outputs) if line.sides == BY_PAIR]
        used = dict.fromkeys(each for each in (*outputs, *(o for u in users for o in u.operands)) if each.sides == side)
        costs = {each: sum(line.cost for line in self.needed_for([each]) if line.sides) for each in used}
        found = [each for each, cost in costs.items() if cost >= _WORTH_SHARING]
        return found if len(found) <= _MOST_SHARED else []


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
    shared = writer.worth_sharing(sum(outputs, ()), _BY_KEY if columns_are_keys else _BY_QUERY)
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
