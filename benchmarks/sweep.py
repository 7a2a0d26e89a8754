"""Time shapes beyond the benchmark's rows against PyTorch and FlexAttention: `python benchmarks/sweep.py FOLDER`."""

import functools
import math
import sys
from pathlib import Path
from typing import Any

import torch
from torch._functorch import config as compiler_config
from turns import Turn, in_turns

from foveal import Causal, Neighborhood, Pattern, Window
from foveal._bench import results
from foveal._bench.measure import Trial
from foveal._bench.row import Row
from foveal._bench.timing import race

LEAST_RATIO = 0.9
MOST_MASKED = 8192
"""Tokens, up to which PyTorch's attention is tried with a dense mask."""
TURN_MS = 20


def shape(batch: int, tokens: Any, heads: int, dim: int, pattern: Pattern | None = None, **options: Any) -> Row:
    tokens = tokens if isinstance(tokens, tuple) else (tokens,)
    has_pytorch = pattern is None or isinstance(pattern, Causal) or math.prod(tokens) <= MOST_MASKED
    peers = ("flex", "pytorch")[: 1 + has_pytorch]
    return Row("sweep", batch, tokens, heads, dim, pattern, peers, (LEAST_RATIO, LEAST_RATIO), **options)


CAUSAL, HALF = Causal(), torch.float16
SHAPES = [
    shape(256, 197, 12, 64),
    shape(128, 257, 16, 80, gpu_dtype=HALF),
    shape(64, 577, 16, 64),
    shape(32, 729, 16, 72),
    shape(16, 1370, 16, 64, gpu_dtype=HALF),
    shape(16, 1500, 20, 64, is_heads_first=True),
    shape(8, 4100, 8, 40, gpu_dtype=HALF),
    shape(4, 4429, 24, 64),
    shape(8, 1025, 16, 96),
    shape(2, 4685, 24, 128, is_heads_first=True),
    shape(1, 17_550, 12, 128),
    shape(1, 32_760, 4, 72),
    shape(1, 100_000, 1, 128),
    shape(4, 3000, 8, 256),
    shape(128, 300, 8, 32),
    shape(48, 450, 12, 64),
    shape(4, 2600, 16, 64, kv_heads=2),
    shape(128, 200, 12, 64, CAUSAL),
    shape(16, 1700, 16, 64, CAUSAL),
    shape(1, 1900, 40, 128, CAUSAL, kv_heads=8),
    shape(3, 1500, 24, 128, CAUSAL, kv_heads=4),
    shape(2, 7001, 64, 96, CAUSAL, kv_heads=8, gpu_dtype=HALF),
    shape(32, 1000, 12, 64, CAUSAL, gpu_dtype=HALF),
    shape(16, 700, 32, 128, CAUSAL, kv_heads=8),
    shape(8, 2047, 32, 80, CAUSAL),
    shape(4, 3001, 32, 96, CAUSAL, is_heads_first=True),
    shape(1, 2500, 32, 128, CAUSAL, kv_heads=8),
    shape(2, 5000, 28, 128, CAUSAL, kv_heads=4, gpu_dtype=HALF),
    shape(4, 4000, 14, 64, CAUSAL, kv_heads=2),
    shape(2, 6000, 8, 256, CAUSAL, kv_heads=1),
    shape(1, 20_001, 16, 128, CAUSAL, kv_heads=1, is_heads_first=True),
    shape(1, 100_000, 2, 64, CAUSAL),
    shape(8, 3500, 8, 40, CAUSAL),
    shape(4, 9000, 32, 64, Window(127, 0), kv_heads=4),
    shape(2, 12_345, 16, 128, Window(1023, 0), kv_heads=8),
    shape(8, 5000, 12, 64, Window(64, 64), gpu_dtype=HALF),
    shape(1, 100_000, 8, 96, Window(511, 0)),
    shape(4, 7000, 8, 256, Window(1000, 0), kv_heads=4, is_heads_first=True),
    shape(8, 10_001, 8, 64, Neighborhood(255, dilation=3)),
    shape(128, (14, 14), 16, 32, Neighborhood(7)),
    shape(64, (29, 31), 8, 32, Neighborhood(7, dilation=3), gpu_dtype=HALF),
    shape(48, (41, 39), 8, 32, Neighborhood(5, dilation=2), gpu_dtype=HALF),
    shape(32, (62, 45), 4, 24, Neighborhood(7)),
    shape(32, (57, 43), 4, 40, Neighborhood(9)),
    shape(8, (75, 51), 6, 64, Neighborhood(7), is_heads_first=True),
    shape(16, (75, 51), 6, 64, Neighborhood(13), is_heads_first=True),
    shape(8, (37, 37), 16, 72, Neighborhood(17)),
    shape(2, (135, 241), 8, 80, Neighborhood(5, dilation=(4, 2))),
    shape(1, (151, 203), 12, 128, Neighborhood((33, 45)), kv_heads=4),
    shape(4, (13, 27, 27), 6, 32, Neighborhood((3, 7, 7)), gpu_dtype=HALF),
    shape(1, (21, 30, 53), 12, 96, Neighborhood((7, 13, 15))),
]


def measured(trial: Trial, runs: dict[str, Any]) -> dict[str, Any]:
    result = {"missing": trial.missing, "setting": results.setting(trial.row.device), **trial.facts()}
    for which, contenders in runs.items():
        ms = race(contenders, trial.row.clock, TURN_MS)
        peer = min(ms.keys() - {"foveal"}, key=ms.__getitem__, default="flex")
        result[which] = results.entry(ms, None, peer, "ratio", LEAST_RATIO)
    return result


def record(folder: Path, row: Row, turn: Turn) -> None:
    compiler_config.donated_buffer = False  # Or Flex could run its backward only once.
    trial = Trial(row)
    for name in "foveal", *row.peers:
        trial.enter(name)
    runs = {which: trial.runs(which) for which in row.passes}
    turn()
    result = measured(trial, runs)
    results.save(folder, str(row), result)
    print(row, *(result[which]["ratio"] for which in runs), sep=" | ", flush=True)


def main(folder: Path) -> int:
    if not torch.cuda.is_available():
        print("PyTorch finds no GPU, so the sweep does not run.")
        return 0
    results.check_folder(folder, {"cuda"})
    return in_turns(functools.partial(record, folder), SHAPES)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1], "sweep")))
