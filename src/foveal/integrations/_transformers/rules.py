"""Finding out what a transformers mask function computes.

It is called with symbols for its indices, which write the formula down. Unlike looking into its closures, this also
works under Dynamo, and a formula that transformers changes is no longer recognised, so it cannot be misread.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode


class Rule(NamedTuple):
    """All of these hold for a visible pair, in positions that count from the start of the cache."""

    left: int | None
    right: int | None
    """How far before and after its query a key may lie."""
    chunks: tuple[int, Tensor] | None
    """Both lie in one chunk: the size of chunks, and where each batch entry's first begins."""
    documents: Tensor | None
    """Both have the same number in this `[batch, tokens]` tensor, which never falls along a row."""
    positions: Tensor | None
    """`[batch, tokens]`, if they are not the tokens' numbers. They go up by 1 within a document."""


class _Formula:
    """Text with a `#` for each constant. A conjunction also keeps its `factors`."""

    device = None

    def __init__(self, text: str, constants: list[Any], factors: list[_Formula] | None = None) -> None:
        self.text, self.constants, self.factors = text, constants, factors

    def new_ones(self, *args: Any, **kwargs: Any) -> _Formula:
        return _Formula("true", [], [])

    def new_zeros(self, *args: Any, **kwargs: Any) -> _Formula:
        return _Formula("false", [])

    def to(self, device: None) -> _Formula:
        return self

    def conjuncts(self) -> list[_Formula]:
        return [self] if self.factors is None else self.factors

    def __and__(self, other: _Formula) -> _Formula:
        return _Formula("and", [], self.conjuncts() + other.conjuncts())

    def __or__(self, other: Any) -> _Formula:
        return _written("({} | {})", self, other)

    def __sub__(self, other: Any) -> _Formula:
        return _written("({} - {})", self, other)

    def __floordiv__(self, other: Any) -> _Formula:
        return _written("({} // {})", self, other)

    def __abs__(self) -> _Formula:
        return _written("abs{}", self)

    def __eq__(self, other: Any) -> _Formula:  # type: ignore[override]
        return _written("({} == {})", self, other)

    def __le__(self, other: Any) -> _Formula:
        return _written("({} <= {})", self, other)

    def __ge__(self, other: Any) -> _Formula:
        return _written("({} >= {})", self, other)

    def __gt__(self, other: Any) -> _Formula:
        return _written("({} > {})", self, other)


class _Lookups(TorchFunctionMode):
    """Lets formulas index tensors. Dynamo would not find a `__torch_function__` inside a tuple of indices."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ not in ("__getitem__", "getitem"):
            return function(*args, **kwargs or {})
        indices = args[1] if isinstance(args[1], tuple) else (args[1],)
        return _written("{}[" + ", ".join(["{}"] * len(indices)) + "]", args[0], *indices)


def _written(form: str, *operands: Any) -> _Formula:
    parts = [operand if isinstance(operand, _Formula) else _Formula("#", [operand]) for operand in operands]
    return _Formula(form.format(*[part.text for part in parts]), [c for part in parts for c in part.constants])


def read(mask_function: Callable[..., Any]) -> Rule | None:
    """None if the function is anything but a conjunction of the known formulas."""
    try:
        with _Lookups():
            factors = mask_function(*[_Formula(name, []) for name in "bhij"]).conjuncts()
    except (TypeError, AttributeError):  # An operation that formulas lack.
        return None
    lefts, rights, chunks, documents, positions = [], [], None, None, None
    for factor in factors:
        text, constants = factor.text, factor.constants
        if text == "(#[b, i] == #[b, j])" and documents is None and constants[0] is constants[1]:
            documents = constants[0]
            continue
        if text.count("i") == text.count("#[b, i]") > 0 and text.count("j") == text.count("#[b, j]"):
            tables = [c for c in constants if isinstance(c, Tensor) and c.ndim == 2]
            positions = tables[0] if positions is None and tables else positions
            if not all([table is positions for table in tables]):  # noqa: C419
                return None
            text = text.replace("#[b, i]", "i").replace("#[b, j]", "j")
            constants = [c for c in constants if not (isinstance(c, Tensor) and c.ndim == 2)]
        if text == "(j <= i)":
            rights.append(0)
        elif text == "(j > (i - #))" and constants[0] > 0:
            lefts.append(constants[0] - 1)
        elif text == "(abs(i - j) <= #)" and constants[0] >= 0:
            lefts.append(constants[0])
            rights.append(constants[0])
        elif text == "(((j - #[b]) // #) == ((i - #[b]) // #))" and chunks is None and _is_symmetric(constants):
            chunks = constants[1], constants[0]
        elif not (text == "(i >= #)" and constants[0] == 0):
            return None
    if positions is not None and documents is None:
        return None
    return Rule(min(lefts) if lefts else None, min(rights) if rights else None, chunks, documents, positions)


def _is_symmetric(constants: list[Any]) -> bool:
    return constants[0] is constants[2] and constants[1] == constants[3]
