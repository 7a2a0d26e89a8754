"""Choosing the blocks of an `Adaptive` from a call's query and key. All that follows sees only those blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.lifetimes import use
from ..dispatch import Site, portable_or_eager
from ..kernels.support import cannot_sum
from ..patterns import Adaptive, Blocks, Pattern, decode, encode
from ..patterns.adaptive import Chosen, is_adaptive, replace_adaptive
from ..patterns.blocks import count_blocks
from ..patterns.limits import check_pairs, check_room
from ..patterns.on_grid import OnGrid
from ..patterns.recomputing import as_in_forward
from ..patterns.varlen import Lengths, Varlen
from ..planning.choice import SHARE_BITS, BlockChoice, Blocking
from ..planning.problem import Hardware
from .autograd import is_plain
from .checks import EVERYTHING, call_of, check_tensor, check_together, checked_scale
from .operators import LIBRARY, define, vmap_by_loop

_MOST_KEY_BLOCKS = 2**14  # One program holds a row of products.
_MOST_PROGRAMS = 2**30


class _Task(NamedTuple):
    """What the choice of a kernel depends on."""

    sites: tuple[Site, Site]
    fits: bool

    @property
    def hardware(self) -> Hardware | None:
        return self.sites[0].hardware


def _cannot_choose(task: _Task) -> str | None:
    return cannot_sum(task.sites[0]) or cannot_sum(task.sites[1]) or (None if task.fits else "has too many blocks")


KERNELS = portable_or_eager("_core.kernels.common.choice_kernels", "_core.kernels.eager.choice", _cannot_choose)


def _layout_shape(query: Tensor, key: Tensor, block: Sequence[int]) -> tuple[int, ...]:
    shape: Any = tuple(block) if len(block) > 1 else block[0]
    counts = (count_blocks("block_shape", shape, tuple(each.shape[1:-2])) for each in (query, key))
    return query.shape[0], query.shape[-2], *counts


def _choose(
    query: Tensor, key: Tensor, within: Pattern, block: Sequence[int], share: float, by_mass: bool, scale: float | None
) -> Tensor:
    """Return the layout for checked tensors. `within` is a `Packed`, a `Lengths` or everything."""
    shape, call, dim = _layout_shape(query, key, block), call_of(query, key), query.shape[-1]
    what = f"Adaptive's layout of shape {shape}"
    check_pairs(what, math.prod(shape), query.device, "use larger blocks")
    check_room(what, math.prod(shape), query.device)
    if 0 in shape or share == 1:
        return query.new_ones(shape, dtype=torch.bool)
    sequences: Sequence[Tensor] = ()
    if isinstance(within, Varlen):
        selection = within._selection(call)
        use(selection.tensors)
        sequences = selection.owners(call.queries, call.keys)
    sides = Blocking.of(call.queries, tuple(block)), Blocking.of(call.keys, tuple(block))
    scale = max(dim, 1) ** -0.5 if scale is None else scale
    choice = BlockChoice(*sides, math.floor(share * 2**SHARE_BITS), by_mass, scale)
    programs = call.batch * call.heads * sum(shape[2:]) * max(shape[3], dim) // 64
    fits = dim > 0 and shape[3] <= _MOST_KEY_BLOCKS and programs <= _MOST_PROGRAMS
    task = _Task((Site(query.device, query.dtype), Site(key.device, key.dtype)), fits)
    return KERNELS.call(task, "choose", choice, query, key, sequences)


@define
def adaptive_layout(
    query: Tensor,
    key: Tensor,
    kind: str,
    numbers: Sequence[int],
    tensors: Sequence[Tensor],
    block_shape: Sequence[int],
    share: float,
    by_mass: bool,
    scale: float | None,
) -> list[Tensor]:
    """Return one tensor: the layout that an `Adaptive` chooses within the sequences of the encoded pattern."""
    check_tensor("query", query)
    within = decode(kind, numbers, tensors)
    check_together(query, key, key, within)
    Adaptive(tuple(block_shape), **{"mass" if by_mass else "keep": share})  # It checks both.
    return [_choose(query, key, within, block_shape, share, by_mass, checked_scale(scale))]


@torch.library.register_fake(adaptive_layout, lib=LIBRARY)
def _(query: Tensor, key: Tensor, *options: Any) -> list[Tensor]:
    return [query.new_empty(_layout_shape(query, key, options[3]), dtype=torch.bool)]


torch.library.register_vmap(adaptive_layout, vmap_by_loop(adaptive_layout), lib=LIBRARY)


def with_blocks_chosen(
    pattern: Pattern,
    query: Tensor,
    key: Tensor,
    scale: float | None,
    page_table: Tensor | None = None,
    kind: type[Blocks] = Chosen,
    around: Varlen | None = None,
) -> Pattern:
    """Return a checked call's pattern, with each `Adaptive` replaced by its blocks as a pattern of this `kind`.

    A checkpoint's recomputation gets the blocks of its forward pass. `around` stands in where it has no sequences.
    """
    if pattern._has_geometry or not is_adaptive(pattern):
        return pattern
    if page_table is not None:
        raise ValueError("Adaptive takes no page_table, since it needs the means of all keys: pass them without pages")
    query, key = query.detach(), key.detach().to(query.dtype)

    def choose(adaptive: Adaptive | OnGrid, sequences: Varlen | None) -> Pattern:
        sequences = around if sequences is None else sequences
        if isinstance(adaptive, OnGrid):
            if not is_adaptive(adaptive):
                return adaptive
            if isinstance(sequences, Lengths):
                sequences = adaptive._lengths_within(sequences, query.shape[1], key.shape[1])
            grids = [
                each.narrow(1, adaptive.start, adaptive._cells).unflatten(1, adaptive.shape) for each in (query, key)
            ]
            return adaptive._around(
                with_blocks_chosen(adaptive.pattern, grids[0], grids[1], scale, None, kind, sequences)
            )
        shape, by_mass = adaptive.block_shape, adaptive.mass is not None
        block, within = (
            list(shape) if isinstance(shape, tuple) else [shape],
            EVERYTHING if sequences is None else sequences,
        )
        options: Any = block, adaptive.mass if by_mass else adaptive.keep, by_mass, scale
        if is_plain(query, key, *within._tensors()):
            layout = _choose(query, key, within, *options)
        else:
            (layout,) = adaptive_layout(query, key, *encode(within), *options)
        return kind(layout, shape) if torch.compiler.is_compiling() else as_in_forward(kind(layout, shape))

    return replace_adaptive(pattern, choose)
