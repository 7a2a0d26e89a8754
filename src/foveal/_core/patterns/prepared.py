"""`Prepared`: the pattern that `foveal.prepare` returns."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..._runtime.lifetimes import own
from .base import Call, Pattern, Shape
from .geometry import Geometry
from .registry import register_pytree
from .selection import Selection


@register_pytree("pattern")
@dataclass(frozen=True, eq=False, repr=False)
class Prepared(Pattern):
    """A snapshot of a pattern for fixed token shapes. It keeps its selection, and so the plans that backends make."""

    pattern: Pattern
    queries: Shape
    keys: Shape

    def __repr__(self) -> str:
        return f"prepare({self.pattern!r})"

    def __getstate__(self) -> dict[str, Any]:
        """Leave the kept selection out of pickles and copies."""
        return {"pattern": self.pattern, "queries": self.queries, "keys": self.keys}

    @property
    def _has_geometry(self) -> bool:  # type: ignore[override]
        return self.pattern._has_geometry

    def _check(self, queries: Shape, keys: Shape) -> None:
        if (
            len(queries) != len(self.queries)
            or len(keys) != len(self.keys)
            or (queries, keys) != (self.queries, self.keys)
        ):
            raise ValueError(
                f"pattern was prepared for the token shapes {self.queries} and {self.keys}, got {queries} and {keys}"
            )

    def _check_tensors(self, call: Call) -> None:
        self.pattern._check_tensors(call)

    def _geometry(self, queries: Shape, keys: Shape) -> Geometry:
        return self.pattern._geometry(queries, keys)

    def _keep(self, selection: Selection, outline: Hashable) -> None:
        """Keep this selection for all later calls on its device."""
        selection.keep()
        self.__dict__.update(_kept=selection, _outlined=outline)

    @property
    def _regions(self) -> tuple[Pattern, ...]:
        """The prepared pattern of each region of an `OnGrid`, which it keeps in place of a selection, or none."""
        return self.__dict__.get("_kept_regions", ())

    def _keep_regions(self, regions: tuple[Pattern, ...]) -> None:
        self.__dict__["_kept_regions"] = regions

    def _outline(self, held: list[Tensor]) -> None:
        """It has none as a part of a join, whose rule would read its tensors. Alone it has `_kept_outline`."""

    @property
    def _kept_outline(self) -> Hashable:
        """All that the checks and the rule of calls with its kept selection depend on, or None. It holds no tensors."""
        return self.__dict__.get("_outlined")

    def _selection(self, call: Call) -> Selection:
        kept = self.__dict__.get("_kept")
        if kept is not None and kept.device == call.device:
            return kept
        own(self._tensors())  # A copy keeps no selection.
        return self.pattern._selection(call)

    def _snapshot(self, call: Call) -> Pattern:
        return self.pattern

    def _conjuncts(self) -> tuple[Pattern, ...]:
        return self.pattern._conjuncts()

    def _tensors(self) -> list[Tensor]:
        return self.pattern._tensors()
