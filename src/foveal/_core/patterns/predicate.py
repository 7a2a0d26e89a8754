"""`Predicate`: a pattern given as a function of one pair, like FlexAttention's `mask_mod`."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._runtime.torch_compat import disable_dynamo
from ..tracing import Program, Signature, frame_callback, try_to_lower, warn_untraced
from ..tracing.evaluation import Evaluation
from ..tracing.program import BATCH, HEAD
from .base import Call, Lowering, Pattern
from .blocks import Mask
from .cells import Cells, check_cells
from .checks import check_device
from .edits import check_unedited
from .geometry import RANK
from .pairwise import Function, map_over_pairs, probe
from .rules import Grid, Node, Sequences
from .selection import Planes

NAME = "Predicate's fn"
_SIGNATURE = Signature(NAME, None, must_lower=True)

EVALUATORS: dict[str, Any] = {}
"""The function that turns a traced predicate into "cells". It launches a kernel, so `ops/predicates.py` enters it."""


@dataclass(frozen=True)
class Bound:
    """A predicate's function, bound to the sizes of one call. It runs in PyTorch's operations."""

    over_pairs: Callable[..., Tensor]
    """Takes a vector for each of the four indices."""
    call: Call
    reads_batch: bool
    reads_heads: bool

    @staticmethod
    def of(program: Program, tensors: Sequence[Tensor], call: Call) -> Bound:
        def over_pairs(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            values = Evaluation(program, (None, b.view(-1, 1, 1, 1), h.view(-1, 1, 1), i[:, None], j), tensors)
            result = values[program.result]
            values.check(NAME)
            return result

        return Bound(over_pairs, call, BATCH in program.arguments, HEAD in program.arguments)

    def __call__(self, rows: Tensor, columns: Tensor, planes: Planes = (slice(None), slice(None))) -> Tensor:
        """Return `[batch or 1, heads or 1, rows, columns]` bools for these query and key numbers."""
        sides = zip(self.call[:2], (self.reads_batch, self.reads_heads), planes, strict=True)
        b, h = (torch.arange(n, device=rows.device)[part] if reads else rows.new_zeros(1) for n, reads, part in sides)
        if 0 in (len(b), len(h), len(rows), len(columns)):
            return rows.new_zeros((len(b), len(h), len(rows), len(columns)), dtype=torch.bool)
        return self.over_pairs(b, h, rows, columns).expand(len(b), len(h), len(rows), len(columns))

    def note_planes(self, cells: Cells) -> Cells:
        """Have the cells refuse another batch size or number of heads, if the function reads that index."""
        batch, heads = self.call[:2]
        return dataclasses.replace(cells, batch=batch * self.reads_batch, heads=heads * self.reads_heads)


@dataclass(frozen=True, eq=False)
class Predicate(Pattern):
    """Query `i` sees key `j` in batch entry `b` and head `h` where `fn(b, h, i, j)` is true.

    `fn` is written for one pair, as FlexAttention's `mask_mod` is: it takes four int64 tensors without axes and returns
    one bool. It is traced into a kernel, which tests all pairs on every call unless the pattern is prepared.
    """

    fn: Function

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"fn must be a function of (b, h, i, j), got {type(self.fn).__name__}")

    def _evaluated(self, call: Call) -> Pattern:
        sizes = call.batch, call.heads, math.prod(call.queries), math.prod(call.keys)
        if any([size == 0 for size in sizes]):  # noqa: C419
            return Mask(torch.zeros((), dtype=torch.bool, device=call.device))
        if not torch.compiler.is_dynamo_compiling():
            # Where Dynamo has given up on `fn`, it would still compile the steps.
            cells = Predicate._compress if frame_callback() is None else disable_dynamo(Predicate._compress)
            return cells(self, call, may_wait=False)
        text, tensors = self._trace(call.device)
        if tensors is not None:
            return EVALUATORS["cells"](text, tensors, call, False)
        return Mask(map_over_pairs(self.fn, *[torch.arange(size, device=call.device) for size in sizes]))

    def _snapshot(self, call: Call) -> Pattern:
        return self._compress(call, may_wait=True)

    def _trace(self, device: torch.device) -> tuple[str, list[Tensor] | None]:
        """Return the function's text and captured tensors, or else what keeps it from a kernel, and None."""
        if torch.jit.is_tracing():
            raise ValueError("traced code needs a Predicate prepared: call foveal.prepare outside it")
        text, tensors = try_to_lower(self.fn, _SIGNATURE, device)
        for tensor in tensors or ():
            check_device(f"a tensor that {NAME} captures", tensor, device)
        return text, tensors

    def _compress(self, call: Call, *, may_wait: bool) -> Cells:
        """Evaluate the function on all pairs, into a compressed mask."""
        if 0 in (call.batch, call.heads, *call.queries, *call.keys):
            return Cells._of(self._mapped(call), call, may_wait)
        if not torch.compiler.is_compiling():  # The first trace takes a second, for PyTorch's imports.
            check_cells((1, 1), math.prod(call.queries), math.prod(call.keys), call.device)
        text, tensors = self._trace(call.device)
        if tensors is not None:
            if not torch.compiler.is_compiling():
                check_unedited(tensors)
            return EVALUATORS["cells"](text, tensors, call, may_wait)
        bound = self._mapped(call, text)
        warn_untraced(self.fn, NAME, text)
        return bound.note_planes(Cells._of(bound, call, may_wait))

    def _mapped(self, call: Call, obstacle: str = "no pairs") -> Bound:
        """Bind the function through `torch.vmap`, after probing whether it reads the batch entry and the head."""
        if torch.compiler.is_compiling():
            raise ValueError(
                f"exported code needs this Predicate prepared ({obstacle}): call foveal.prepare outside it"
            )
        over_pairs = functools.partial(map_over_pairs, self.fn)
        if 0 in (call.batch, call.heads, *call.queries, *call.keys):
            return Bound(over_pairs, call, False, False)
        reads_batch, reads_heads, captured = probe(self.fn, call.device)
        check_unedited(captured)
        return Bound(over_pairs, call, reads_batch, reads_heads)

    def _node(self, lowering: Lowering, sequences: Sequences | None) -> Node:
        """Return a grid that calls the function, for `to_dense` and `plot`. Backends get `_evaluated` instead."""
        bound, token = self._mapped(lowering.call), (*(0,) * RANK, 1)
        call = lowering.call
        planes = call.batch if bound.reads_batch else 1, call.heads if bound.reads_heads else 1
        return Grid(lowering.add(bound), planes, token, token, is_computed=True)
