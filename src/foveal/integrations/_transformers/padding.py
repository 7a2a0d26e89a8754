"""Turn a mask of padding into the tensors of `Lengths`, for which kernels need no plan."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._core.patterns import Lengths
from ..._core.patterns.checks import Align
from .reading import to_device


class Unpadded(NamedTuple):
    """The one run of keys that each batch entry has, and how a band must be aligned to keep its meaning."""

    lengths: Tensor
    key_starts: Tensor | None
    query_starts: Tensor | None = None
    align: Align = "end"

    def on(self, device: torch.device) -> Lengths:
        key_starts, query_starts = (None if each is None else each.to(device) for each in self[1:3])
        return Lengths(self.lengths.to(device), key_starts=key_starts, query_starts=query_starts)


def as_run(is_real: Tensor) -> Unpadded:
    """Return the runs of `[batch, keys]` bools, whose true ones follow each other."""
    return Unpadded(is_real.sum(1), is_real.int().argmax(1))


def find_unpadded(
    is_real: NDArray[np.bool_], queries: int, filled: int, band: tuple[int | None, int | None], device: torch.device
) -> Unpadded | None:
    """Return what `Lengths` needs to stand for `[batch, keys]` padding beside a band, if it can.

    The queries are the last of the `filled` keys. Padded ones keep the keys that they see.
    """
    batch = len(is_real)
    framed = np.zeros((batch, filled + 2), np.bool_)
    framed[:, 1:-1] = is_real[:, :filled]
    rows, edges = np.divmod(np.flatnonzero(framed[:, 1:] != framed[:, :-1]), filled + 1)
    if (rows[2:] == rows[:-2]).any():  # A row with a gap has more than two edges.
        return None
    pads_left, pads_right = edges[::2].any(), (edges[1::2] != filled).any()
    is_at_end = band == (None, None) or not pads_right
    is_causal = band[1] == 0  # Then the queries before the start see nothing.
    if not is_at_end and not (filled == queries and (is_causal or not pads_left)):
        return None

    def spread(values: NDArray[np.int64]) -> Tensor:
        whole = np.zeros(batch, np.int32)
        whole[rows[::2]] = values
        return to_device(whole, device)

    lengths, starts = spread(edges[1::2] - edges[::2]), spread(edges[::2]) if pads_left else None
    return Unpadded(lengths, starts) if is_at_end else Unpadded(lengths, starts, starts, "start")
