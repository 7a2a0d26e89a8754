"""Lines of Triton source, each written once, and the functions that are put together from them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

Bounds = tuple[int, int]
BY_QUERY, BY_KEY, BY_PAIR = 1, 2, 3
SIGNS = {"add": "+", "sub": "-", "mul": "*", "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
SIGNS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
WORTH_SHARING = 6  # Operations.
_MOST_SHARED = 4  # Values for each column that a kernel may hold across its wait for the scores.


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


class Lines:
    """The lines written so far, in order."""

    def __init__(self) -> None:
        self._lines: dict[tuple[object, ...], Line] = {}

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
        found = [each for each, cost in costs.items() if cost >= WORTH_SHARING]
        return found if len(found) <= _MOST_SHARED else []
