"""`Predicate`: a pattern given as a function of one pair, like FlexAttention's `mask_mod`."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..._runtime.torch_compat import disable_dynamo, is_dynamo_imported
from .base import Call, Lowering, Pattern
from .blocks import Mask
from .cells import Cells
from .edits import check_unedited
from .geometry import RANK
from .pairwise import Function, map_over_pairs, probe
from .rules import Grid, Node, Sequences
from .selection import Planes


@dataclass(frozen=True)
class _Bound:
    """A predicate's function, bound to the sizes of one call."""

    fn: Function
    call: Call
    reads_batch: bool
    reads_heads: bool

    def __call__(self, rows: Tensor, columns: Tensor, planes: Planes = (slice(None), slice(None))) -> Tensor:
        """Return `[batch or 1, heads or 1, rows, columns]` bools for these query and key numbers."""
        sides = zip(self.call[:2], (self.reads_batch, self.reads_heads), planes, strict=True)
        b, h = (torch.arange(n, device=rows.device)[part] if reads else rows.new_zeros(1) for n, reads, part in sides)
        if 0 in (len(b), len(h), len(rows), len(columns)):
            return rows.new_zeros((len(b), len(h), len(rows), len(columns)), dtype=torch.bool)
        return map_over_pairs(self.fn, b, h, rows, columns).expand(len(b), len(h), len(rows), len(columns))


@dataclass(frozen=True, eq=False)
class Predicate(Pattern):
    """Query `i` sees key `j` in batch entry `b` and head `h` where `fn(b, h, i, j)` is true.

    `fn` is written for one pair, as FlexAttention's `mask_mod` is: it takes four int64 tensors without axes and returns
    one bool. `torch.vmap` maps it over all pairs, on every call unless the pattern is prepared.
    """

    fn: Function

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"fn must be a function of (b, h, i, j), got {type(self.fn).__name__}")

    def _evaluated(self, call: Call) -> Pattern:
        if not torch.compiler.is_dynamo_compiling():
            # Where Dynamo has given up on `fn`, it would still compile the steps. Importing it takes seconds.
            cells = disable_dynamo(Predicate._compress) if is_dynamo_imported() else Predicate._compress
            return cells(self, call, may_wait=False)
        sizes = call.batch, call.heads, math.prod(call.queries), math.prod(call.keys)
        if any([size == 0 for size in sizes]):  # noqa: C419
            return Mask(torch.zeros((), dtype=torch.bool, device=call.device))
        return Mask(map_over_pairs(self.fn, *[torch.arange(size, device=call.device) for size in sizes]))

    def _snapshot(self, call: Call) -> Pattern:
        return self._compress(call, may_wait=True)

    def _compress(self, call: Call, *, may_wait: bool) -> Cells:
        """Evaluate the function on all pairs, into a compressed mask."""
        bound = self._bind(call)
        cells = Cells._of(bound, call, may_wait)
        return dataclasses.replace(cells, batch=call.batch * bound.reads_batch, heads=call.heads * bound.reads_heads)

    def _bind(self, call: Call) -> _Bound:
        """Bind the function to a call, after probing whether it reads the batch entry and the head."""
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            raise ValueError("exported or traced code needs a Predicate prepared: call foveal.prepare outside it")
        if 0 in (call.batch, call.heads, *call.queries, *call.keys):
            return _Bound(self.fn, call, False, False)
        reads_batch, reads_heads, captured = probe(self.fn, call.device)
        check_unedited(captured)
        return _Bound(self.fn, call, reads_batch, reads_heads)

    def _node(self, lowering: Lowering, sequences: Sequences | None) -> Node:
        """Return a grid that calls the function, for `to_dense` and `plot`. Backends get `_evaluated` instead."""
        bound, token = self._bind(lowering.call), (*(0,) * RANK, 1)
        planes = lowering.call.batch if bound.reads_batch else 1, lowering.call.heads if bound.reads_heads else 1
        return Grid(lowering.add(bound), planes, token, token, is_computed=True)
