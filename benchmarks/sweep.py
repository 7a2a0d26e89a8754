"""Time shapes beyond the benchmark's rows against their fastest peer: `python benchmarks/sweep.py FOLDER [PART...]`.

The part `uniform` has batches of one length, beside PyTorch and FlexAttention. The part `ragged` has packed and padded
batches and KV caches, beside FlashAttention 3 and 4.
"""

import functools
import math
import sys
from pathlib import Path
from typing import Any

import torch
from turns import Turn, in_turns

from foveal import Causal, Neighborhood, Pattern, Window
from foveal._bench import results
from foveal._bench.contenders import installed
from foveal._bench.masks import Cache, Documents, Padded, drawn
from foveal._bench.measure import Trial
from foveal._bench.row import FLASH, Row
from foveal._bench.rows import cached, packed

LEAST_RATIO = 0.9
FORWARD, BOTH = (LEAST_RATIO,), (LEAST_RATIO, LEAST_RATIO)
MOST_MASKED = 8192
"""Tokens, up to which PyTorch's attention is tried with a dense mask."""
TURN_MS = 20


def shape(batch: int, tokens: Any, heads: int, dim: int, pattern: Pattern | None = None, **options: Any) -> Row:
    tokens = tokens if isinstance(tokens, tuple) else (tokens,)
    has_pytorch = pattern is None or isinstance(pattern, Causal) or math.prod(tokens) <= MOST_MASKED
    peers = ("flex", "pytorch")[: 1 + has_pytorch]
    return Row("sweep", batch, tokens, heads, dim, pattern, peers, BOTH, is_against_fastest=True, **options)


CAUSAL, HALF = Causal(), torch.float16
UNIFORM = [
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


def lengths(count: int, least: int, most: int) -> tuple[int, ...]:
    """Most are short, as in real data."""
    return (most,) if count == 1 else drawn(count, least, most, is_skewed=True)


def documents(sizes: tuple[int, int, int], heads: int, kv_heads: int | None, dim: int, **options: Any) -> Row:
    peers = ("flash4",) if "window" in options else FLASH
    return packed(
        "sweep", Documents(lengths(*sizes), **options), heads, dim, kv_heads=kv_heads, peers=peers, target=BOTH
    )


def padded(sizes: tuple[int, int, int], heads: int, dim: int) -> Row:
    mask, peers = Padded(lengths(*sizes)), (*FLASH, "pytorch")
    return Row("sweep", sizes[0], sizes[2:], heads, dim, None, peers, BOTH, mask=mask, is_against_fastest=True)


def caches(sizes: tuple[int, int, int], queries: int, heads: int, kv_heads: int, dim: int, **options: Any) -> Row:
    room = 1 << sizes[2].bit_length()
    return cached(
        "sweep", Cache(lengths(*sizes)), room, queries, heads, dim, kv_heads=kv_heads, target=FORWARD, **options
    )


def server_step(decoding: tuple[int, int, int], *chunks: tuple[int, int]) -> Row:
    """One query for each decoding sequence, and chunks of prompts as `(queries, keys)`, all packed together."""
    queries, keys = zip(*((1, length) for length in lengths(*decoding)), *chunks, strict=True)
    return packed("sweep", Documents(keys, query_lengths=queries), 32, 128, kv_heads=8, target=FORWARD)


RAGGED = {
    "Llama 8B's fine-tuning": (documents((7, 60, 900), 32, 8, 128), documents((60, 40, 4000), 32, 8, 128)),
    "Qwen 7B's fine-tuning": (documents((30, 20, 300), 28, 4, 128), documents((9, 500, 16000), 28, 4, 128)),
    "Llama 1B's pretraining": (documents((12, 30, 1200), 32, 8, 64), documents((90, 10, 3000), 32, 8, 64)),
    "A local layer": tuple(
        documents(each, 16, 8, 128, window=Window(1023, 0)) for each in ((5, 200, 3000), (20, 100, 9000))
    ),
    "Embedding": tuple(documents(each, 16, None, 64, is_causal=False) for each in ((40, 4, 30), (700, 12, 500))),
    "ModernBERT's local layer": tuple(
        documents(each, 12, None, 64, window=Window(64, 64)) for each in ((16, 30, 700), (60, 50, 8000))
    ),
    "Images at their own sizes": tuple(
        documents(each, 16, None, 64, is_causal=False) for each in ((4, 250, 1100), (24, 200, 4900))
    ),
    "Padded BERT": (padded((8, 9, 70), 12, 64), padded((96, 20, 384), 12, 64)),
    "Padded speech": (padded((4, 200, 750), 16, 64), padded((24, 150, 1500), 16, 64)),
    "Llama 8B's decoding": (caches((3, 50, 700), 1, 32, 8, 128), caches((200, 30, 2000), 1, 32, 8, 128)),
    "Qwen 7B's long contexts": (caches((1, 0, 30000), 1, 28, 4, 128), caches((12, 2000, 60000), 1, 28, 4, 128)),
    "Llama 1B's decoding, graphed": tuple(
        caches(each, 1, 32, 8, 64, is_graphed=True) for each in ((4, 100, 1500), (48, 200, 7000))
    ),
    "A rank of Llama 70B, graphed": tuple(
        caches(each, 1, 8, 1, 128, is_graphed=True) for each in ((8, 300, 3500), (150, 100, 14000))
    ),
    "Speculation": (caches((2, 400, 1800), 5, 32, 8, 128), caches((40, 200, 7500), 4, 32, 8, 128)),
    "Chunked prefill": (caches((1, 0, 3000), 200, 32, 8, 128), caches((3, 5000, 25000), 1000, 32, 8, 128)),
    "A server's step": (
        server_step((10, 100, 2000), (150, 150)),
        server_step((90, 100, 6000), (1500, 5500), (400, 400)),
    ),
}
"""A small and a large batch of 16 kinds. One process gets both, so each peer compiles its kernels once."""
PARTS = {"uniform": UNIFORM, "ragged": [row for rows in zip(*RAGGED.values(), strict=True) for row in rows]}


def record(folder: Path, row: Row, turn: Turn) -> None:
    trial = Trial(row)
    for name in "foveal", *filter(installed, row.peers):
        trial.enter(name)
    runs, facts = {which: trial.runs(which) for which in row.passes}, trial.facts()
    turn()
    timed = {which: trial.record(which, trial.times(each, TURN_MS)) for which, each in runs.items()}
    results.save(folder, str(row), {"missing": trial.missing, "setting": results.setting(row.device)} | facts | timed)
    print(
        row,
        *(f"{each['ratio']} {each['ms']}" for each in timed.values()),
        *trial.missing.items(),
        sep=" | ",
        flush=True,
    )


def main(folder: str, *parts: str) -> int | str:
    if others := [part for part in parts if part not in PARTS]:
        return f"there is no part {', '.join(others)}; the parts are {', '.join(PARTS)}"
    if not torch.cuda.is_available():
        print("PyTorch finds no GPU, so the sweep does not run.")
        return 0
    results.check_folder(Path(folder, "sweep"), {"cuda"})
    rows = [row for part in parts or PARTS for row in PARTS[part] if any(map(installed, row.peers))]
    return in_turns(functools.partial(record, Path(folder, "sweep")), rows)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
