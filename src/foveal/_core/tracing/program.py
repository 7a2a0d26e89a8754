"""`Program`: a user's function of one pair, as a list of operations on scalars.

Operators and exported programs store a program as its text, so the format may gain operations but not change. The
text holds only numbers and the words listed here, and nothing of the function's own source or names.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

SCORE, BATCH, HEAD, QUERY, KEY = range(5)
"""The function's arguments."""

DTYPES: dict[str, torch.dtype] = {
    "b": torch.bool,
    "u8": torch.uint8,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
}
_WORDS = {dtype: word for word, dtype in DTYPES.items()}

OF_FLOATS = frozenset(
    {"exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "erf", "erfc", "lgamma"}
    | {"sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"}
)
ROUNDINGS = frozenset({"floor", "ceil", "trunc", "round"})
COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
DIVISIONS = frozenset({"floor_divide", "trunc_divide", "remainder", "fmod"})
SHIFTS = frozenset({"bitwise_left_shift", "bitwise_right_shift"})
UNARY = OF_FLOATS | ROUNDINGS | {"neg", "abs", "bitwise_not"}
BINARY = (
    {"add", "sub", "mul", "div", "pow", "atan2", "minimum", "maximum", "bitwise_and", "bitwise_or", "bitwise_xor"}
    | DIVISIONS
    | SHIFTS
)
"""These mean what PyTorch's functions of the same names do, on operands that all have one dtype."""

_ARITY = {
    **dict.fromkeys(("argument", "constant", "size"), 0),
    **dict.fromkeys((*UNARY, "cast"), 1),
    **dict.fromkeys((*BINARY, *COMPARISONS, "index"), 2),
    "where": 3,
}
MOST_STEPS = 2048


@dataclass(frozen=True, eq=False)
class Scalar:
    """One number in a function that is being traced. Its fields are those of a `Step`."""

    op: str
    dtype: torch.dtype
    operands: tuple[Scalar, ...] = ()
    literals: tuple[Any, ...] = ()


class Step(NamedTuple):
    """One operation of a program. Besides PyTorch's, there are these:

    * `argument` and `constant`, which one literal describes;
    * `size`, of the captured tensor and the axis in its literals;
    * `index(x, size)`, which counts a negative `x` from the end, and fails if it is out of range;
    * `load`, of the captured tensor in its literal, with an `index` for each axis;
    * `cast`, to the step's dtype. Only casts and loads have half precision.
    """

    op: str
    dtype: torch.dtype
    operands: tuple[int, ...]
    """Earlier steps."""
    literals: tuple[Any, ...]

    def spell(self) -> str:
        literals = (repr(each + 0 if isinstance(each, bool) else each) for each in self.literals)
        return f"{self.op}/{_WORDS[self.dtype]}/{','.join(map(str, self.operands))}/{','.join(literals)}"


@dataclass(frozen=True)
class Program:
    """Programs are equal if their texts are."""

    text: str
    steps: tuple[Step, ...] = field(compare=False)
    result: int = field(compare=False)
    slope: int | None = field(compare=False)
    """The step that gives the result's derivative by the score, or None if no derivatives were traced."""
    partials: tuple[tuple[int, int], ...] = field(compare=False)
    """Each load that reaches the result, with the step that gives the result's derivative by it."""

    def __hash__(self) -> int:
        return hash(self.text)

    def needed_for(self, outputs: Iterable[int]) -> list[int]:
        """Return the steps that these depend on, themselves included, in order."""
        needed = set(outputs)
        for number in reversed(range(len(self.steps))):
            if number in needed:
                needed.update(self.steps[number].operands)
        return sorted(needed)

    @functools.cached_property
    def arguments(self) -> frozenset[int]:
        """Those that it reads."""
        return frozenset(step.literals[0] for step in self.steps if step.op == "argument")

    @functools.cached_property
    def has_slope(self) -> bool:
        """Whether the derivative by the score is anything but 1, as it is for a function that only adds to it."""
        return self.slope is not None and self.steps[self.slope][::3] != ("constant", (1,))

    def partials_by(self, tensor: int) -> list[tuple[int, int]]:
        """Return the `partials` of one captured tensor."""
        return [pair for pair in self.partials if self.steps[pair[0]].literals[0] == tensor]

    def check_tensors(self, tensors: Sequence[Any]) -> None:
        """Raise unless the captured tensors have the ranks and dtypes that the function was traced with."""
        for step in self.steps:
            if step.op in ("load", "size"):
                tensor = tensors[step.literals[0]] if step.literals[0] < len(tensors) else None
                if tensor is None or (step.op == "load" and (tensor.ndim, tensor.dtype) != (len(step[2]), step.dtype)):
                    raise ValueError(f"a traced function's tensor {step.literals[0]} is not as it was when traced")


class TooLong(NotImplementedError):
    def __init__(self) -> None:
        super().__init__(f"more than {MOST_STEPS} operations on single numbers")


def program_of(result: Scalar, slope: Scalar | None, partials: Sequence[tuple[Scalar, Scalar]]) -> Program:
    """List the operations that these need, each once. Those of the result come first."""
    numbers: dict[Scalar, int] = {}
    words: dict[str, int] = {}

    def number(root: Scalar) -> int:
        stack = [root]
        while stack:
            scalar = stack[-1]
            if missing := [each for each in scalar.operands if each not in numbers]:
                stack += reversed(missing)
                continue
            step = Step(scalar.op, scalar.dtype, tuple(numbers[each] for each in scalar.operands), scalar.literals)
            numbers[stack.pop()] = words.setdefault(step.spell(), len(words))
            if len(words) > MOST_STEPS:
                raise TooLong
        return numbers[root]

    outputs = [number(each) for each in (result, *([] if slope is None else [slope]), *sum(partials, ()))]
    return parse(";".join([*words, ",".join(map(str, outputs))]))


def _parse_step(word: str, number: int) -> Step:
    op, dtype, operands, literals = word.split("/")
    kind: Any = int if op != "constant" else float if DTYPES[dtype].is_floating_point else int
    lists = (tuple(map(read, each.split(","))) if each else () for read, each in ((int, operands), (kind, literals)))
    step = Step(op, DTYPES[dtype], *lists)
    count = {"argument": 1, "constant": 1, "load": 1, "size": 2}.get(op, 0)
    is_shaped = (op == "load" or len(step.operands) == _ARITY[op]) and len(step.literals) == count
    if not is_shaped or not all(0 <= each < number for each in step.operands):
        raise ValueError(word)
    return step


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Program:
    """Return the program that has this text."""
    try:
        *words, last = text.split(";")
        steps = tuple(_parse_step(word, number) for number, word in enumerate(words))
        result, *rest = (range(len(steps))[int(each)] for each in last.split(","))
        return Program(text, steps, result, rest[0] if rest else None, tuple(zip(rest[1::2], rest[2::2], strict=True)))
    except (ValueError, LookupError) as error:
        raise ValueError(f"a traced function cannot be read ({error}); it may come from a newer foveal") from None
