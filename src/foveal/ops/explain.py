"""`foveal.explain`."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch import Tensor

from .. import backends
from ..backends.contract import Inputs
from ..backends.support import WIDEST
from ..patterns import Bias, Pattern
from ..planning.listing import layout_for
from ..planning.plan import Tile, make_plans
from ..planning.selected import census
from .attention import checked_call, checked_scores, value_slice
from .operators import posed


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """How the forward pass of a call would run. Counts are per batch entry and head, without extra tokens.

    Where a pattern differs between those, they are rounded averages.
    """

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
    """Say how `attention` would run with these arguments, without compiling or launching a kernel of its own.

    It reads the pattern's tensors, and so waits for their device.
    """
    query, key, value, pattern, scale = checked_call(query, key, value, pattern, scale, return_lse, backend)
    if query.is_meta and not pattern._has_geometry:
        raise ValueError(f"explain needs data to count the pairs of {pattern!r}, but query is on the meta device")
    scored = checked_scores(
        query, key, value, pattern, bias, softcap, sink, extra_key, extra_value, extra_mask, dropout_p
    )
    # Exactly as `attention` calls it, or the cache would hold a second Problem.
    scoring = () if scored is None else (value_slice(scored, 0).describe(),)
    problem, inputs = posed(Inputs(query, key, value[..., :WIDEST]), pattern, scale, *scoring)
    choice, geometry = backends.choose(problem, backend), problem.geometry
    tiling = None if problem.is_empty else choice.backend.tiling(problem)
    query_box: tuple[int, ...] = (0,)
    key_box, boxes, masked, pairs, nbytes = query_box, 0.0, 0.0, 0.0, 0
    if tiling is not None:
        query_box = tiling.row_box[-1 if geometry.row_shape[:-1] == (1, 1) else 3 - query.ndim :]
        key_box = tiling.column_box[-1 if geometry.column_shape[:-1] == (1, 1) else 3 - key.ndim :]
        if inputs.selection is None:
            plans = make_plans(tiling)
            boxes, masked = (sum(plan.total(column) for plan in plans) for column in (Tile.BOXES, Tile.MASKED_RUNS))
            pairs, nbytes = problem.pairs, sum(plan.nbytes for plan in plans)
        else:
            boxes, masked, pairs = census(inputs.selection, problem.batch, problem.heads, *tiling.boxes)
            nbytes = 0 if choice.name == "eager" else layout_for(problem, tiling, False).nbytes
    return Explanation(
        backend=choice.name,
        declined=dict(choice.declined),
        query_box=query_box,
        key_box=key_box,
        boxes=round(boxes),
        masked_boxes=round(masked),
        pairs_computed=round(boxes * tiling.pairs_per_step) if tiling else 0,
        pairs_wanted=round(pairs),
        plan_bytes=nbytes,
    )
