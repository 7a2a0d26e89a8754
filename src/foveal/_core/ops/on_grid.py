"""Attention under `OnGrid`, as calls over the grid's queries and over the others.

The grid's queries take the other keys as extra tokens. Those have no bias and one mask for all queries, so under a bias
for pairs, a `score_mod` or a finer mask the other keys get a call of their own, which is merged with the grid's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..patterns import Alibi, Everything, Lengths, Mask, Pattern, RelativeBias
from ..patterns.joins import Intersection, sequences_in
from ..patterns.on_grid import OnGrid, Region, Restriction, ends_of, grid_in
from ..patterns.prepared import Prepared
from .adaptive import with_blocks_chosen
from .checks import autocast
from .merge import merge

Options = dict[str, Any]
"""Keyword arguments of `attention`."""
_EXTRAS = "extra_key", "extra_value", "extra_mask"
_ONCE = "sink", *_EXTRAS
"""The options that only one of a query's merged calls may have."""


class Part(NamedTuple):
    """The arguments of one of the smaller calls."""

    query: Tensor
    key: Tensor
    value: Tensor
    pattern: Pattern
    options: Options

    def call(self, function: Callable[..., Any], **changes: Any) -> Any:
        return function(self.query, self.key, self.value, self.pattern, **(self.options | changes))


class Parts(NamedTuple):
    """The calls for an `OnGrid`'s regions. The last two are None if they have no tokens."""

    grid: OnGrid
    within: Part
    beside: Part | None
    others: Part | None
    is_merged: bool
    """Whether `beside` is run. If not, `within` has its keys as extra tokens."""


def attend_on_grid(function: Callable[..., Any], call: Part) -> Sequence[Tensor]:
    """Return the output, and any lse and largest logits. `function` is `attention`, which also hides padded queries."""
    grid, within, beside, others, is_merged = split(call)
    if beside is not None and is_merged:
        near, far = within.call(function, return_lse=True), beside.call(function, return_lse=True)
        out, lse = merge([near[0], far[0]], [near[1], far[1]])
        results = [out, lse] if call.options["return_lse"] else [out]
        if call.options["return_max"]:
            results.append(torch.maximum(near[2], far[2]))
    else:
        results = _as_list(within.call(function))
    results = [each.flatten(1, len(grid.shape)) for each in results]
    if others is None:
        return results
    return [_join(*pair, grid.start) for pair in zip(results, _as_list(others.call(function)), strict=True)]


def _as_list(results: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else list(results)


def _join(on_grid: Tensor, others: Tensor, start: int) -> Tensor:
    """Put the grid's tokens between the others."""
    before, after = others.split([start, others.shape[1] - start], 1)
    return torch.cat([before, on_grid, after], 1)


def _separate(tokens: Tensor, grid: OnGrid, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return a view of the grid, and the other tokens. The gradient of one `split` is a single copy."""
    before, on_grid, after = tokens.split([grid.start, grid._cells, tokens.shape[1] - grid.start - grid._cells], 1)
    if grid.start == 0 or after.shape[1] == 0:
        return on_grid.unflatten(1, grid.shape), after if grid.start == 0 else before
    others = torch.cat([before.to(dtype), after.to(dtype)], 1)  # Under autocast, `cat` refuses float8.
    return on_grid.unflatten(1, grid.shape), others


def without_padding(pattern: Pattern, query: Tensor, *keys: Tensor) -> Sequence[Tensor]:
    """Return the tensors with zeros where `Lengths` has padding. A mask hides that, but a weight of 0 hides no NaN."""
    sequences = sequences_in(pattern)
    if not isinstance(sequences, Lengths):
        return query, *keys
    is_query, is_key = _mark_sequences(sequences, query.shape[1], keys[0].shape[1])
    query = query if is_query is None else torch.where(is_query[:, :, None, None], query, 0)
    return query, *[torch.where(is_key[:, :, None, None], tensor, 0) for tensor in keys]


def split(call: Part) -> Parts:
    """Return the calls that make up a validated one, whose pattern is or joins an `OnGrid`."""
    query, key, value, pattern, _ = call
    grid = grid_in(pattern)
    assert grid is not None
    query, key, value = without_padding(pattern, query, key, value)
    pattern = with_blocks_chosen(pattern, query, key, call.options["scale"])
    patterns = patterns_of(grid, pattern, query.shape[1], key.shape[1])
    regions = grid._regions(query.shape[1], key.shape[1])
    own = [_options_in(region, call, index == 0) for index, region in enumerate(regions)]
    (queries, other_queries), (keys, other_keys), (values, other_values) = (
        _separate(tensor, grid, query.dtype) for tensor in (query, key, value)
    )
    within = Part(queries, keys, values, patterns[0], own[0])
    others = Part(other_queries, key, value, patterns[2], own[2]) if other_queries.shape[1] > 0 else None
    if other_keys.shape[1] == 0:
        return Parts(grid, within, None, others, False)
    beside = Part(queries, other_keys, other_values, patterns[1], own[1])
    is_plain = own[1]["bias"] is None and own[1]["score_mod"] is None and hides_only_keys(patterns[1])
    is_merged = not is_plain or sequences_in(patterns[0]) is not None  # Padded queries would see no extra tokens.
    changes = {name: None for name in _ONCE} if is_merged else _as_extras(beside)  # noqa: C420
    return Parts(grid, within._replace(options=own[0] | changes), beside, others, is_merged)


def list_biases(options: Options) -> Sequence[Any]:
    bias = options["bias"]
    return () if bias is None else bias if isinstance(bias, (tuple, list)) else (bias,)


def patterns_of(grid: OnGrid, pattern: Pattern, queries: int, keys: int) -> Sequence[Pattern]:
    """Return the pattern of each of the grid's regions. Queries that `Lengths` leaves out still see their keys."""
    if isinstance(pattern, Prepared):
        if not torch.compiler.is_compiling() and pattern._regions:
            return pattern._regions
        pattern = pattern.pattern
    sequences = sequences_in(pattern)
    if isinstance(sequences, Lengths):
        mask = Mask(_mark_sequences(sequences, queries, keys)[1][:, None, None])
        pattern = Intersection(tuple([mask if part is sequences else part for part in pattern._conjuncts()]))
    regions = enumerate(grid._regions(queries, keys))
    return [Restriction(grid, region, index == 0, queries, keys).of(pattern, sequences) for index, region in regions]


def _mark_sequences(lengths: Lengths, queries: int, keys: int) -> tuple[Tensor | None, Tensor]:
    """Return `[batch, tokens]` bools for the queries that are not padding, or None if all are not, and for the keys."""
    (first, end), numbers = ends_of(lengths, queries, keys)[1], torch.arange(keys, device=lengths.key_lengths.device)
    return lengths._unpadded((queries,), (keys,)), (first[:, None] <= numbers) & (numbers < end[:, None])


def _options_in(region: Region, call: Part, is_within_grid: bool) -> Options:
    """Return a region's options. Its `score_mod` gets the whole tensor's token numbers, and adds any Alibi."""
    given, score_mod = list_biases(call.options), call.options["score_mod"]
    biases: list[Any] = [region.take(each) for each in given if isinstance(each, Tensor)]
    biases += [each for each in given if isinstance(each, RelativeBias) and is_within_grid]
    slopes = [_slopes_and_shifts(each, call) for each in given if isinstance(each, Alibi)]

    def renumbered(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        i, j = region.rows.numbers(i), region.columns.numbers(j)
        for slope, shift in slopes:
            score = score - slope[b, h].to(score.dtype) * (i + shift[b] - j).abs()
        return score if score_mod is None else score_mod(score, b, h, i, j)

    is_modified = score_mod is not None or len(slopes) > 0
    return call.options | {"bias": tuple(biases) if biases else None, "score_mod": renumbered if is_modified else None}


def _slopes_and_shifts(alibi: Alibi, call: Part) -> tuple[Tensor, Tensor]:
    """Return `[batch, heads]` slopes, and each batch entry's distance from a query to the key that it lines up with."""
    (batch, queries, heads, _), keys, side = call.query.shape, call.key.shape[1], int(alibi.align == "end")
    if isinstance(lengths := sequences_in(call.pattern), Lengths):
        of_queries, of_keys = ends_of(lengths, queries, keys)
        return alibi.slopes.expand(batch, heads), of_keys[side] - of_queries[side]
    return alibi.slopes.expand(batch, heads), call.query.new_full((batch,), side * (keys - queries), dtype=torch.int64)


def hides_only_keys(pattern: Pattern) -> bool:
    """Whether a pattern is the same for all queries and heads, as the mask of extra tokens is."""
    for part in pattern._conjuncts():
        is_by_key = isinstance(part, Mask) and (1, 1, 1, *part.visible.shape)[-3:-1] == (1, 1)
        if not (is_by_key or isinstance(part, Everything)):
            return False
    return True


def _as_extras(beside: Part) -> Options:
    """Return the options that pass its keys as extra tokens, followed by the caller's own."""
    key, value, mask = beside.key.to(beside.query.dtype), beside.value.to(beside.query.dtype), None  # From float8.
    for part in beside.pattern._conjuncts():
        if isinstance(part, Mask):
            visible = part.visible.expand(key.shape[0], 1, 1, key.shape[1])[:, 0, 0]
            mask = visible if mask is None else mask & visible
    more_keys, more_values, more_mask = (beside.options[name] for name in _EXTRAS)
    if more_keys is not None:
        if mask is not None or more_mask is not None:
            sides = (mask, key), (more_mask, more_keys)
            masks = [like.new_ones(like.shape[:2], dtype=torch.bool) if own is None else own for own, like in sides]
            mask = torch.cat(masks, 1)
        more_keys, more_values = autocast(more_keys, more_values)
        key, value = torch.cat([key, more_keys], 1), torch.cat([value, more_values], 1)
    return {"extra_key": key, "extra_value": value, "extra_mask": mask}
