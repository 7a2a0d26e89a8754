"""Copying the pages in use, for a kernel that reads no pages."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from ...._runtime import Kernel
from ...._runtime.buffers import VECTOR_BYTES
from ...._runtime.expressions import ceil_div, maximum, minimum
from ...planning.problem import Problem, width_of
from ..contract import Inputs
from .float8 import as_bytes, from_bytes, has_conversion
from .operands import Operand, operand
from .pages import Pages, locate_tokens, pages_of, pools_of
from .sequence_bounds import Bounds, add_check, as_checked, check_of, padding_before, paged_bounds, sequence_span

_ELEMENTS = 4096  # That a program copies at a time.
_MOST_TOKENS = 512  # Per program, so that one long sequence among short ones still fills the GPU.
_PROGRAMS = 8  # Per multiprocessor, if there are enough tokens.


@dataclass(frozen=True)
class _Config:
    dtype: torch.dtype
    dim: int
    width: int
    value_dim: int
    value_width: int
    rows: int
    unit: int
    is_float8: bool
    converts_float8: bool

    @property
    def aligned(self) -> bool:
        return self.unit > 1

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": 4}


def gathered(problem: Problem, inputs: Inputs) -> Inputs:
    """Add the launches that check the table and copy the tokens in use, and return the inputs of `problem.unpaged`.

    Their padding is left unwritten. float8 takes the query's dtype.
    """
    add_check(check_of(problem, inputs))
    pools = [operand(as_bytes(pool) if problem.is_float8 else pool, (1, 1, pool.shape[1])) for pool in pools_of(inputs)]
    key, value = (inputs.query.new_empty(shape) for shape in problem.shapes[1:])
    vector, dims = VECTOR_BYTES // problem.dtype.itemsize, (problem.dim, problem.value_dim)
    unit = vector if all(pool.is_aligned for pool in pools) and not any(dim % vector for dim in dims) else 1
    widths = [width_of(dim) for dim in dims]
    rows, float8 = _ELEMENTS // max(*widths, 64), (problem.is_float8, has_conversion(problem.hardware))
    config = _Config(problem.dtype, dims[0], widths[0], dims[1], widths[1], rows, unit, *float8)
    pages, bounds = pages_of(problem, inputs), paged_bounds(problem, inputs)
    batch_heads, capacity = bounds.total * problem.kv_heads, pages.entries * pages.size
    room = _PROGRAMS * (problem.hardware.multiprocessors if problem.hardware else 1) // batch_heads
    splits = minimum(maximum(room, ceil_div(capacity, _MOST_TOKENS)), ceil_div(capacity, config.rows))
    sources, sizes = tuple(pool.in_units(unit) for pool in pools), (problem.keys, problem.kv_heads, splits)
    key.planner.launch(_kernel, batch_heads * splits, config, sources, (key, value), pages, bounds, *sizes)
    return as_checked(inputs)._replace(key=key, value=value, page_table=None)


@triton.jit
def _copy(
    pool: Operand, target: tl.tensor, tokens: tl.tuple, DIM: tl.constexpr, WIDTH: tl.constexpr, cfg: tl.constexpr
) -> None:
    page, place, head, row, is_wanted = tokens
    dims, strides = tl.arange(0, WIDTH)[None, :], pool.strides
    starts = (
        pool.data
        + ((page.to(tl.int64) * strides.batch + place.to(tl.int64) * strides.z + head * strides.head) * cfg.unit)[
            :, None
        ]
    )
    is_copied = is_wanted[:, None] & (dims < DIM)
    values = tl.load(starts + (dims if cfg.unit > 1 else dims * strides.dim), is_copied)
    if cfg.is_float8:
        values = from_bytes(values, cfg.converts_float8).to(tl.float32)
    tl.store(target + row[:, None] * DIM + dims, values, is_copied)


@triton.jit
def gather_pages_kernel(
    pools: tl.tuple,
    targets: tl.tuple,
    pages: Pages,
    bounds: Bounds,
    keys: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    """Copy one split of a sequence's head. Neighbouring programs take neighbouring heads."""
    head, rest = tl.program_id(0) % heads, tl.program_id(0) // heads
    split, sequence = rest % splits, rest // splits
    start, end, _stop = sequence_span(bounds, bounds.columns, sequence, keys)
    batch, origin = tl.where(bounds.is_packed != 0, 0, sequence), start - padding_before(bounds, start)
    for first in range(start + split * cfg.rows, end, splits * cfg.rows):
        token = first + tl.arange(0, cfg.rows)
        page, place = locate_tokens(pages, sequence, token - origin)
        tokens = (page, place, head, (batch.to(tl.int64) * keys + token) * heads + head, token < end)
        _copy(pools[0], targets[0], tokens, cfg.dim, cfg.width, cfg)
        _copy(pools[1], targets[1], tokens, cfg.value_dim, cfg.value_width, cfg)


_kernel = Kernel(gather_pages_kernel)
