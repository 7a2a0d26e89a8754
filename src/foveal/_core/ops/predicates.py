"""Evaluating a traced `Predicate` on all pairs, into the `Cells` that a plan is then made from."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..dispatch import Site, portable_or_eager
from ..kernels.support import cannot_run_portable
from ..kernels.terms import addressable
from ..patterns import Call
from ..patterns.cells import Cells, check_cells, keeps_all_bits
from ..patterns.predicate import EVALUATORS, Bound
from ..patterns.rules import CELL
from ..tracing import Program
from ..tracing.program import BATCH, HEAD, parse
from .autograd import is_plain
from .operators import LIBRARY, define, vmap_by_loop

KERNELS = portable_or_eager(
    "_core.kernels.common.predicate_kernel", None, lambda site: cannot_run_portable(site.device, site.hardware)
)


def _cell_counts(program: Program, sizes: Sequence[int]) -> tuple[int, ...]:
    """Return the shape of `Cells.ids`, given the numbers of batch entries, heads, queries and keys."""
    planes = (
        size if argument in program.arguments else 1 for argument, size in zip((BATCH, HEAD), sizes, strict=False)
    )
    return *planes, *((size + CELL - 1) // CELL for size in sizes[2:])


def _evaluate(program: Program, tensors: Sequence[Tensor], call: Call, keeps_all: bool) -> Cells:
    sizes = call.batch, call.heads, math.prod(call.queries), math.prod(call.keys)
    counts, bound = _cell_counts(program, sizes), Bound.of(program, tensors, call)
    check_cells(counts[:2], *sizes[2:], call.device)
    arguments = program, [addressable(each) for each in tensors], sizes, counts, keeps_all
    found = KERNELS.call(Site(call.device, torch.bool), "cells", *arguments) if math.prod(sizes) else None
    return bound.note_planes(
        Cells(found[0], found[1], *sizes[2:]) if found else Cells._of(bound, call, keeps_all=keeps_all)
    )


@define
def predicate_cells(tensors: Sequence[Tensor], text: str, sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return the tensors of `Cells`, with spare ids and all bits. There must be a tensor, which gives the device."""
    program = parse(text)
    program.check_tensors(tensors)
    cells = _evaluate(program, tensors, Call(sizes[0], sizes[1], (sizes[2],), (sizes[3],), tensors[0].device), True)
    return pad(cells.ids, (0, 1, 0, 1)), cells.bits


@torch.library.register_fake(predicate_cells, lib=LIBRARY)
def _(tensors: Sequence[Tensor], text: str, sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
    counts, like = _cell_counts(parse(text), sizes), tensors[0]
    bits = like.new_empty((2 + math.prod(counts), CELL, CELL // 8), dtype=torch.uint8)
    return like.new_empty((*counts[:2], counts[2] + 1, counts[3] + 1), dtype=torch.int32), bits


def _cells_of(text: str, tensors: list[Tensor], call: Call, may_wait: bool) -> Cells:
    """Evaluate a traced predicate. If it `may_wait` for the device, only the mixed cells keep their bits."""
    tensors = [each.detach() for each in tensors] or [torch.empty(1, dtype=torch.int32, device=call.device)]
    sizes = [call.batch, call.heads, math.prod(call.queries), math.prod(call.keys)]
    if not may_wait and not is_plain(*tensors):
        ids, bits = predicate_cells(tensors, text, sizes)
        return Cells(ids, bits, sizes[2], sizes[3])
    program = parse(text)
    return _evaluate(
        program, tensors, call, keeps_all_bits(math.prod(_cell_counts(program, sizes)), tensors[0], may_wait)
    )


torch.library.register_vmap(predicate_cells, vmap_by_loop(predicate_cells), lib=LIBRARY)
EVALUATORS["cells"] = _cells_of
