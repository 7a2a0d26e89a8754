"""Turn a mask of padding into the tensors of `Lengths`, for which kernels need no plan."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from ..._core.patterns import Lengths
from ..._core.patterns.checks import Align, can_read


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


def _survey(is_real: Tensor) -> tuple[Unpadded, Tensor]:
    """Return the runs, and whether they hold all of the true bools."""
    runs = as_run(is_real)
    assert runs.key_starts is not None
    places = torch.arange(is_real.shape[1], device=is_real.device) - runs.key_starts[:, None]
    return runs, (~is_real | (places < runs.lengths[:, None])).all()


def _is_readable(is_real: Tensor) -> bool:
    return not is_tracing(is_real) and can_read(is_real) and is_real.shape[1] > 0


def find_run(is_real: Tensor) -> Unpadded | None:
    """Return `as_run`, if the host can confirm that no row has a gap. It waits for the device."""
    if not _is_readable(is_real):
        return None
    runs, is_whole = _survey(is_real)
    return runs if is_whole else None


def find_unpadded(
    is_real: Tensor, queries: int, filled: Tensor | None, band: tuple[int | None, int | None]
) -> Unpadded | None:
    """Return what `Lengths` needs to stand for this padding beside a band, if it can. It waits for the device once.

    The queries are the last of the `filled` keys, or else of all. Padded ones keep the keys that they see.
    """
    if not _is_readable(is_real):
        return None
    if filled is None:
        filled = torch.full((1,), is_real.shape[1], device=is_real.device)
    else:
        is_real = is_real & (torch.arange(is_real.shape[1], device=is_real.device) < filled[:, None])
    (lengths, starts, _, _), is_whole = _survey(is_real)
    assert starts is not None
    tests = is_whole, starts.any(), ((starts + lengths != filled) & (lengths > 0)).any(), (filled == queries).all()
    is_run, pads_left, pads_right, is_prefill = torch.stack(tests).tolist()
    if not is_run:
        return None
    starts = starts if pads_left else None
    if band == (None, None) or not pads_right:
        return Unpadded(lengths, starts)
    is_causal = band[1] == 0  # Then the queries before the start see nothing.
    return Unpadded(lengths, starts, starts, "start") if is_prefill and (is_causal or not pads_left) else None
