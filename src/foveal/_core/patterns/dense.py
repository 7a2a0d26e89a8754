"""Dense masks of geometries and rules, for `Pattern.to_dense`."""

from __future__ import annotations

import itertools
import math

import numpy as np
import torch
from torch import Tensor

from .geometry import Geometry
from .limits import check_pairs, check_room
from .selection import Selection, pairs_at_once


def geometry_to_dense(geometry: Geometry) -> np.ndarray:
    """Return a geometry's `[rows, columns]` mask.

    It uses NumPy, which Dynamo can trace, and needs several times the result's memory.
    """
    mask = np.zeros(geometry.row_shape + geometry.column_shape, bool)
    for part in geometry.parts:
        factors = []
        for a, (axis, step) in enumerate(zip(part.axes, geometry.dilation, strict=True)):
            factor = np.zeros((geometry.row_shape[a], geometry.column_shape[a]), bool)
            visible, columns = np.zeros((axis.rows, axis.columns), bool), np.arange(axis.columns)
            for lap in axis.laps():
                low, high = lap.bounds(np.arange(axis.rows)[:, None])
                visible = visible | (low <= columns) & (columns < high)
            for residue in part.residues[a]:
                factor[residue::step, residue::step] = visible
            factors.append(factor)
        mask |= np.einsum("ip,jq,kr->ijkpqr", *factors)
    return mask.reshape(math.prod(geometry.row_shape), math.prod(geometry.column_shape))


def rule_to_dense(selection: Selection, batch: int, heads: int) -> Tensor:
    """Return a rule's mask, filled in piece by piece so that it needs little more memory than the result."""
    rule, device, everywhere = selection.rule, selection.device, (slice(None), slice(None))
    planes = batch if rule.by_batch else 1, heads if rule.by_head else 1
    shape = *planes, selection.queries, selection.keys
    if device.type == "meta":
        return torch.empty(shape, dtype=torch.bool, device=device)
    check_pairs(f"a dense mask of shape {shape}", math.prod(shape), device, "foveal.plot draws larger ones")
    check_room(f"a dense mask of shape {shape}", math.prod(shape), device)
    mask, at_once = None, max(pairs_at_once(device) // math.prod(planes), 1)
    width = min(at_once, selection.keys)
    height = at_once // width
    for row, column in itertools.product(range(0, selection.queries, height), range(0, selection.keys, width)):
        rows = torch.arange(row, min(row + height, selection.queries), device=device)
        columns = torch.arange(column, min(column + width, selection.keys), device=device)
        piece = selection.visible(everywhere, rows, columns)
        mask = piece.new_empty(shape) if mask is None else mask  # Under `vmap`, it is then mapped as the pieces are.
        mask[:, :, row : row + height, column : column + width] = piece
    assert mask is not None
    return mask
