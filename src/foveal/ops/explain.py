"""`foveal.explain`."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch import Tensor

from .. import backends
from ..backends.support import WIDEST
from ..patterns import Bias, Pattern
from ..planning.plan import Tile, make_plans
from ..planning.problem import describe
from .attention import checked_call, checked_scores, value_slice


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """How the forward pass of a call would run. Counts are per batch entry and head, without extra tokens."""

    backend: str
    declined: dict[str, str]
    """Why each faster backend was passed over."""
    query_box: tuple[int, ...]
    key_box: tuple[int, ...]
    boxes: int
    """Pairs of a query box and a key box that are visited."""
    masked_boxes: int
    pairs_computed: int
    pairs_wanted: int
    plan_bytes: int

    @property
    def computed_per_wanted(self) -> float:
        """1 means that no work is wasted."""
        if self.pairs_wanted == 0:
            return math.inf if self.pairs_computed else 1.0
        return self.pairs_computed / self.pairs_wanted

    def __str__(self) -> str:
        query_box, key_box = ("x".join(map(str, box)) for box in (self.query_box, self.key_box))
        return "\n".join(
            [
                f"backend: {self.backend}",
                *(f"  not {name}: {reason}" for name, reason in self.declined.items()),
                f"boxes: {self.boxes:,} of {query_box} queries by {key_box} keys, {self.masked_boxes:,} of them masked",
                f"pairs: {self.pairs_wanted:,} wanted, {self.computed_per_wanted:.2f} computed per pair wanted",
                f"plan: {self.plan_bytes:,} bytes",
            ]
        )


def explain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern | None = None,
    *,
    scale: float | None = None,
    bias: Bias | tuple[Bias, ...] | None = None,
    softcap: float | None = None,
    sink: Tensor | None = None,
    extra_key: Tensor | None = None,
    extra_value: Tensor | None = None,
    extra_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    backend: str | None = None,
) -> Explanation:
    """Say how `attention` would run with these arguments, without compiling or launching anything."""
    query, key, value, pattern, scale = checked_call(query, key, value, pattern, scale, return_lse, backend)
    scored = checked_scores(
        query, key, value, pattern, bias, softcap, sink, extra_key, extra_value, extra_mask, dropout_p
    )
    # Exactly as `attention` calls it, or the cache would hold a second Problem.
    scoring = () if scored is None else (value_slice(scored, 0).describe(),)
    problem = describe(query.shape, value[..., :WIDEST].shape, query.dtype, query.device, pattern, scale, *scoring)
    choice = backends.choose(problem, backend)
    tiling = None if problem.is_empty else choice.backend.tiling(problem)
    plans = make_plans(tiling) if tiling else ()
    rank = 1 if problem.geometry.is_sequence else query.ndim - 3
    query_box, key_box = (tiling.row_box[-rank:], tiling.column_box[-rank:]) if tiling else ((0,), (0,))
    boxes = sum(plan.total(Tile.BOXES) for plan in plans)
    return Explanation(
        backend=choice.name,
        declined=dict(choice.declined),
        query_box=query_box,
        key_box=key_box,
        boxes=boxes,
        masked_boxes=sum(plan.total(Tile.MASKED_RUNS) for plan in plans),
        pairs_computed=boxes * tiling.pairs_per_step if tiling else 0,
        pairs_wanted=problem.pairs,
        plan_bytes=sum(plan.nbytes for plan in plans),
    )
