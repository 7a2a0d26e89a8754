"""The table of a `RelativeBias`: which patterns take one, and the form in which backends read it.

Backends index a table by the key's coordinate minus the query's. Around an axis that wraps, that difference may be as
large as the axis. So there they get a table for a window over the whole axis, which repeats the user's entries.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..patterns import Packed, Partition, Pattern
from ..patterns.joins import sequences_in
from ..patterns.windowed import Windowed


def only_windowed(pattern: Pattern, subject: str) -> Windowed:
    """Return the one `Neighborhood` or `Partition` that the pattern is or joins by `&`, which `subject` needs."""
    found = [part for part in pattern._conjuncts() if isinstance(part, Windowed)]
    if len(found) != 1:
        name = {"Everything": "None", "Union": "a union"}.get(type(pattern).__name__, type(pattern).__name__)
        got = name if len(pattern._conjuncts()) == 1 else f"{len(found)} of them"
        raise ValueError(
            f"{subject} needs a Neighborhood or Partition as the pattern, or exactly one joined to it by &, got {got}"
        )
    return found[0]


def check_table(
    shape: tuple[int, ...], query: Tensor, key: Tensor, pattern: Pattern, *, is_widened: bool = True
) -> None:
    """Raise unless the call can take a table of this shape, which `widened` has made or is about to get."""
    windowed = only_windowed(pattern, "bias is a RelativeBias, which")
    tokens, keys = tuple(query.shape[1:-2]), tuple(key.shape[1:-2])
    if tokens != keys:
        raise ValueError(f"bias: a RelativeBias needs query and key of one token shape, got {tokens} and {keys}")
    if isinstance(windowed, Partition) and (sequences := sequences_in(pattern)) is not None:
        is_moved = isinstance(sequences, Packed) or (len(tokens) == 1 and windowed.align == "end")
        if is_moved or any([getattr(sequences, side) is not None for side in ("key_starts", "query_starts")]):  # noqa: C419
            raise ValueError(
                "bias: a Partition takes no RelativeBias if it is joined to Packed, to Lengths with starts, or to "
                "Lengths with align='end'; a score_mod can read the table"
            )
    if windowed._wraps and getattr(sequences_in(pattern), "_has_extents", False):
        raise ValueError("bias: a window that wraps takes no RelativeBias if it is joined to Lengths with extents")
    expected = [query.shape[-2]]
    for axis, window in enumerate(windowed._windows(len(tokens))):
        members = tokens[axis] // window.dilation
        if window.edge == "wrap" and window.size + window.stride - 1 > members:
            raise ValueError(
                f"bias: on an axis that wraps, a RelativeBias needs kernel_size + stride - 1 to fit, got {window.size} "
                f"+ {window.stride} - 1 on axis {axis} of {tokens} with dilation {window.dilation}"
            )
        expected.append(2 * (members if is_widened and window.edge == "wrap" else window.size) - 1)
    if len(shape) != len(expected) or shape != tuple(expected):
        raise ValueError(
            f"bias: RelativeBias's table must be [heads, 2 * {windowed._fields[0]} - 1 per axis], "
            f"here {tuple(expected)}, got shape {shape}"
        )


def widened(table: Tensor, query: Tensor, key: Tensor, pattern: Pattern) -> Tensor:
    """Return a user's table as backends read it. That is the table itself unless an axis wraps."""
    for part in pattern._conjuncts():
        if part._wraps:
            check_table(tuple(table.shape), query, key, pattern, is_widened=False)
            return _widen(table, only_windowed(pattern, "bias"), query.shape[1:-2])
    return table


def _widen(table: Tensor, pattern: Windowed, tokens: Sequence[int]) -> Tensor:
    """Give each difference of coordinates the entry of the one offset in the window that equals it modulo the axis."""
    table = table.to(torch.promote_types(table.dtype, torch.float32))  # Its gradient adds up the repeats.
    for axis, window in enumerate(pattern._windows(len(tokens))):
        if window.edge == "wrap":
            members = tokens[axis] // window.dilation
            behind = window.size // 2 + (window.stride - 1) // 2  # How far back a query may see.
            offsets = torch.arange(1 - members + behind, members + behind, device=table.device)
            offsets = offsets - offsets // members * members  # ONNX export takes no `%` by a symbolic size.
            table = table.index_select(1 + axis, (offsets + (window.size - 1 - behind)).clamp(max=2 * window.size - 2))
    return table
