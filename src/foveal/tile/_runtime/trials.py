"""Timing rival launches without changing what they write to."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_ROUNDS = (1, 4, 12)
_SLACKS = (1.5, 1.1)  # After each but the last, those this much slower than the best drop out.
_MOST_MS = 1000  # Rounds beyond the first end after about this long.
_FLUSHED_BYTES = 64 << 20


def race(runs: Sequence[Callable[[], object]], written: Sequence[Tensor], device: torch.device) -> list[float]:
    """Each run's median milliseconds. `written` is restored before every run, and at the end."""
    with torch.inference_mode():
        targets = [distinct(tensor) for tensor in written]
        saved = [tensor.clone() for tensor in targets]
    # Writing this empties the caches, and keeps a GPU busy while the host launches.
    flushed = torch.empty(_FLUSHED_BYTES if device.type == "cuda" else 0, dtype=torch.uint8, device=device)

    def restore() -> None:
        with torch.inference_mode():
            for target, copy in zip(targets, saved, strict=True):
                target.copy_(copy)

    def prepare() -> None:
        restore()
        for _ in range(4):
            flushed.zero_()

    times: list[list[float]] = [[] for _ in runs]
    alive, clock = list(range(len(runs))), _gpu if device.type == "cuda" else _cpu
    try:
        clock(runs, prepare, device)  # First calls load code.
        for rounds, slack in itertools.zip_longest(_ROUNDS, _SLACKS, fillvalue=1):
            known = sum(times[at][-1] for at in alive if times[at])
            order = alive * max(1, min(int(rounds), int(_MOST_MS / max(known, 1e-3))))
            for at, ms in zip(order, clock([runs[at] for at in order], prepare, device), strict=True):
                times[at].append(ms)
            best = min((statistics.median(times[at]) for at in alive), default=0)
            alive = [at for at in alive if statistics.median(times[at]) <= best * slack]
            if len(alive) < 2:
                break
    finally:
        restore()
    return [statistics.median(each) for each in times]


def distinct(tensor: Tensor) -> Tensor:
    """A view that holds each element once, and shares no version counter with the tensor."""
    tensor = (tensor.values() if tensor.is_nested else tensor).data
    shape = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided(shape, tensor.stride())


def _gpu(runs: Sequence[Callable[[], object]], prepare: Callable[[], None], device: torch.device) -> list[float]:
    stream, pairs = torch.cuda.current_stream(device), []
    for run in runs:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        prepare()
        start.record(stream)
        run()
        end.record(stream)
        pairs.append((start, end))
    stream.synchronize()
    return [start.elapsed_time(end) for start, end in pairs]


def _cpu(runs: Sequence[Callable[[], object]], prepare: Callable[[], None], device: torch.device) -> list[float]:
    times = []
    for run in runs:
        prepare()
        start = time.perf_counter()
        run()
        times.append(1e3 * (time.perf_counter() - start))
    return times
