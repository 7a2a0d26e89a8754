"""The meta-operations, each as a change to the axes of one level."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, SupportsIndex

from ._algebra.expressions import ONE, ZERO, Expr, Kind, Var, at_least_zero, of, product, serials
from ._algebra.layout import Axis, Need, Step
from ._symbol import Symbol, expression, integer

Axes = tuple[Axis, ...]
_WHOLE = of(-1)


class Change(NamedTuple):
    axes: Sequence[Axis]
    steps: Sequence[Step] = ()
    needs: Sequence[Need] = ()
    beneath: Sequence[Axis] | None = None
    """A new level."""


def axis(size: Expr) -> Axis:
    return Axis(Var("index", Kind.INDEX, next(serials)), size)


def per_axis(what: str, values: Any, count: int) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{what} must be a sequence with an entry per dimension, got {values!r}")
    values = list(values)
    if len(values) != count:
        raise ValueError(f"{what} must have an entry for each of {count} dimensions, got {tuple(values)}")
    return values


def sizes(what: str, values: Any, count: int) -> list[Expr]:
    return [expression(f"an entry of {what}", value) for value in per_axis(what, values, count)]


def dimension(dim: Any, count: int) -> int:
    if not -count <= integer("dim", dim) < count:
        raise IndexError(f"dim must lie in [{-count}, {count}), got {dim}")
    return int(dim) % count


def tile(axes: Axes, tile_shape: Any, strides: Any, dilation: Any, floor_mode: bool) -> Change:
    count = len(axes)
    widths = sizes("tile_shape", tile_shape, count)
    strides = [_WHOLE] * count if strides is None else sizes("strides", strides, count)
    dilation = [ONE] * count if dilation is None else sizes("dilation", dilation, count)
    outers, inners, steps, needs = [], [], [], []
    for old, width, stride, spacing in zip(axes, widths, strides, dilation, strict=True):
        given = (width, "a tile's size"), (stride, "a tile's stride")
        needs += [Need(value, 1, subject) for value, subject in given if value not in (_WHOLE, old.size)]
        needs.append(Need(spacing, 1, "a tile's dilation"))
        width = old.size if width == _WHOLE else width
        stride = width if stride == _WHOLE else stride
        outer, inner = axis(_windows(old.size, width, stride, spacing, floor_mode)), axis(width)
        outers.append(outer)
        inners.append(inner)
        steps.append(Step(old, of(outer.index) * stride + of(inner.index) * spacing))
    return Change(outers, steps, needs, inners)


def _windows(size: Expr, width: Expr, stride: Expr, spacing: Expr, floor_mode: bool) -> Expr:
    excess = size - spacing * (width - 1) - 1
    if excess == ZERO:
        return ONE
    reach = excess + stride + (ZERO if floor_mode else stride - 1)
    return (reach if stride == width and spacing == ONE else at_least_zero(reach)) // stride


def expand(axes: Axes, shape: Any) -> Change:
    wanted = list(zip(axes, sizes("shape", shape, len(axes)), strict=True))
    return Change(
        [old if size == _WHOLE else axis(size) for old, size in wanted],
        [Step(old, ZERO) for old, size in wanted if size != _WHOLE],
        [Need(size, 0, "an expanded size") for _, size in wanted if size != _WHOLE],
    )


def squeeze(axes: Axes, dim: Any) -> Change:
    gone = [dimension(each, len(axes)) for each in (dim if isinstance(dim, Iterable) else (dim,))]
    if len(set(gone)) != len(gone):
        raise ValueError(f"dim must name each dimension once, got {dim}")
    return Change([old for at, old in enumerate(axes) if at not in gone], [Step(axes[at], ZERO) for at in gone])


def unsqueeze(axes: Axes, dim: Any) -> Change:
    at = dimension(dim, len(axes) + 1)
    return Change([*axes[:at], axis(ONE), *axes[at:]])


def permute(axes: Axes, dims: Any) -> Change:
    order = [dimension(dim, len(axes)) for dim in per_axis("dims", dims, len(axes))]
    if len(set(order)) != len(axes):
        raise ValueError(f"dims must name each dimension once, got {tuple(order)}")
    return Change([axes[at] for at in order])


def flatten(axes: Axes, start_dim: Any, end_dim: Any) -> Change:
    ends = {"start_dim": start_dim, "end_dim": end_dim}
    start, end, _ = slice(*(dim if dim is None else integer(what, dim) for what, dim in ends.items())).indices(
        len(axes)
    )
    if start > end:
        raise ValueError(f"start_dim must not lie past end_dim, got {start_dim} and {end_dim}")
    merged = axis(product(old.size for old in axes[start:end]))
    indices = unravel(of(merged.index), [old.size for old in axes[start:end]])
    steps = [Step(old, index, is_exact=True) for old, index in zip(axes[start:end], indices, strict=True)]
    return Change([*axes[:start], merged, *axes[end:]], steps)


def unravel(index: Expr, shape: Sequence[Expr]) -> list[Expr]:
    """Row-major, for an index below the shape's product."""
    indices = []
    for at in reversed(range(len(shape))):
        is_first = all(size == ONE for size in shape[:at])
        indices.append(index if is_first and shape[at] != ONE else index % shape[at])
        index //= shape[at]
    return indices[::-1]


def pad(axes: Axes, pairs: Any) -> Change:
    news, steps = [], []
    for old, pair in zip(axes, per_axis("pad", pairs, len(axes)), strict=True):
        if not isinstance(pair, Sequence) or len(pair) != 2:
            raise ValueError(f"pad must have a (before, after) pair per dimension, got {pair!r}")
        before, after = sizes("pad", pair, 2)
        news.append(axis(old.size + before + after))
        steps.append(Step(old, of(news[-1].index) - before))
    return Change(news, steps, [Need(new.size, 0, "a padded size") for new in news])


def index(axes: Axes, key: Any) -> Change:
    entries = _without_ellipsis(list(key) if isinstance(key, tuple) else [key], len(axes))
    olds, news, steps, needs = iter(axes), [], [], []
    for entry in entries:
        if entry is None:
            news.append(axis(ONE))
        elif isinstance(entry, slice):
            old = next(olds)
            start, step, size = _span(entry, old.size)
            news.append(axis(size))
            steps.append(Step(old, start + of(news[-1].index) * step))
            needs += [Need(step, 1, "a symbolic slice step")] if step.constant is None else []
        else:
            old = next(olds)
            steps.append(Step(old, _from_the_start(entry, old.size)))
    return Change(news, steps, needs)


def _without_ellipsis(entries: list[Any], count: int) -> list[Any]:
    for entry in entries:
        is_number = isinstance(entry, (Symbol, SupportsIndex)) and not isinstance(entry, bool)
        if not (is_number or entry is None or entry is ... or isinstance(entry, slice)) or getattr(entry, "ndim", None):
            raise TypeError(f"an index must be an integer, a Symbol, a slice, None or ..., got {entry!r}")
    ellipses = [at for at, entry in enumerate(entries) if entry is ...]
    if len(ellipses) > 1:
        raise ValueError("an index can have only one ellipsis")
    used = sum(entry is not None and entry is not ... for entry in entries)
    if used > count:
        raise IndexError(f"too many indices: {used} for {count} dimensions")
    at = ellipses[0] if ellipses else len(entries)
    return [*entries[:at], *[slice(None)] * (count - used), *entries[at + 1 :]]


def _from_the_start(value: Any, size: Expr) -> Expr:
    """What is written as negative, such as `-1` or `-n`, counts from the end."""
    place = expression("an index", value)
    return size + place if place != ZERO and (-place).is_nonnegative else place


def _span(entry: slice, size: Expr) -> tuple[Expr, Expr, Expr]:
    step = ONE if entry.step is None else expression("a slice's step", entry.step)
    if step == ZERO:
        raise ValueError("a slice's step must not be 0")
    is_backward = (step.constant or 0) < 0
    first, past = (size - 1, _WHOLE) if is_backward else (ZERO, size)
    start = first if entry.start is None else _from_the_start(entry.start, size)
    stop = past if entry.stop is None else _from_the_start(entry.stop, size)
    distance, pace = (start - stop, -step) if is_backward else (stop - start, step)
    return start, step, (at_least_zero(distance) + pace - 1) // pace
