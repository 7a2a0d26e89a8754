"""Fits a pattern to a call's grid, since one model takes videos of every length, down to a single frame."""

from __future__ import annotations

from ..._core.patterns import Neighborhood, Pattern
from ..._core.patterns.joins import Joined
from .families import Grid


def fitted(pattern: Pattern, grid: Grid) -> Pattern:
    """Shrink each window on the axes that are too short for it. It keeps its dilation and stride as far as they fit."""
    if isinstance(pattern, Joined):
        parts = [fitted(part, grid) for part in pattern.parts]
        is_same = all([new is old for new, old in zip(parts, pattern.parts, strict=True)])  # noqa: C419
        return pattern if is_same else pattern._of(*parts)
    if not isinstance(pattern, Neighborhood):
        return pattern
    fields = pattern.kernel_size, pattern.stride, pattern.dilation, pattern.causal, pattern.edge
    if any([isinstance(field, tuple) and len(field) != len(grid) for field in fields]):  # noqa: C419
        return pattern  # Its own check says what is wrong.
    sizes, strides, dilations, has_shrunk = [], [], [], False
    for length, window in zip(grid, pattern._windows(len(grid)), strict=True):
        size, stride, dilation = window.size, window.stride, window.dilation
        if size * dilation > length > 0 and window.edge != "cut":
            dilation = min(dilation, length)
            size, has_shrunk = length // dilation, True
        sizes.append(size)
        strides.append(min(stride, size))
        dilations.append(dilation)
    if not has_shrunk:
        return pattern
    return Neighborhood(sizes, stride=strides, dilation=dilations, causal=pattern.causal, edge=pattern.edge)
