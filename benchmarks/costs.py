"""Measure what calls cost besides their kernels: `python benchmarks/costs.py FOLDER`.

It measures the GPU's costs if there is one, and otherwise the CPU's. Run it in a new process, as it needs cold caches.
"""

import dataclasses
import functools
import json
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import foveal
from foveal._bench import results
from foveal._bench.measure import measure
from foveal._bench.operations import Operation
from foveal._bench.rows import ROWS

Cost = tuple[str, float, str]


def _seconds(run: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def break_even(row: Operation) -> float:
    """By bisection, to within a hundredth."""
    low, high = 0.0, 1.0
    while high - low > 0.02:
        middle = (low + high) / 2
        is_faster = measure(dataclasses.replace(row, density=middle), lambda _: None)["forward"]["ratio"] > 1
        low, high = (middle, high) if is_faster else (low, middle)
    return (low + high) / 2


def new_length_costs(x: torch.Tensor) -> list[Cost]:
    costs = []
    views = [x[:, :length] for length in range(32700, 32768)]
    for pattern in foveal.Causal(), foveal.Window(4095, 0):
        calls = [functools.partial(foveal.attention, view, view, view, pattern) for view in views]
        extra = statistics.median(_seconds(call) - _seconds(call) for call in calls)
        name = f"`{type(pattern).__name__}` at a new length near 32k: a first call's host time over a second's"
        costs.append((name, 1e6 * extra, "µs"))
    return costs


def gpu_costs() -> list[Cost]:
    x = torch.randn(1, 32768, 1, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    costs = [
        ("First forward call, dim 128, with an empty Triton cache", _seconds(lambda: foveal.attention(x, x, x)), "s")
    ]
    for dim in 128, 256:
        y = x.repeat(1, 1, 1, dim // 128)
        loss = foveal.attention(y, y, y).sum()
        costs.append((f"First backward call, dim {dim}", _seconds(loss.backward), "s"))
    costs += new_length_costs(x)
    for block in 32, 64, 128:
        density = break_even(dataclasses.replace(ROWS["sparse-matmul"], sizes=(8192, block)))
        costs.append(
            (f"Density at which `sparse-matmul` in blocks of {block} takes as long as cuBLAS", 100 * density, "%")
        )
    return costs


def cpu_costs() -> list[Cost]:
    leaves = [torch.randn(1, 384, 384, 4, 32, requires_grad=True) for _ in range(3)]
    foveal.attention(*leaves, foveal.Neighborhood(13)).sum().backward()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    problem = "384×384, 4 heads, dim 32, window 13×13, float32"
    return [(f"Peak memory of the whole process, forward and backward of {problem}", peak / 1e9, "GB")]


def main(folder: Path) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    setting = results.setting(device)
    (folder / "costs").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        costs = gpu_costs() if device == "cuda" else cpu_costs()
    record = {"setting": setting, "costs": {name: f"{float(f'{value:.2g}'):g} {unit}" for name, value, unit in costs}}
    text = json.dumps(record, indent=1, ensure_ascii=False)
    results.file_for(folder / "costs", setting["device"]).write_text(text + "\n", encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
