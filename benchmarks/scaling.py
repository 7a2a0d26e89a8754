"""Time and memory of forward and backward at ten times the usual sizes: `python benchmarks/scaling.py [ROW...]`.

It prints the table of docs/reliability.md, and needs a GPU with 100 GB.
"""

import dataclasses
import sys
import time
from collections.abc import Callable

import torch

from foveal._bench.contenders import MAKERS
from foveal._bench.operands import random_inputs
from foveal._bench.operations import Operation
from foveal._bench.row import Row
from foveal._bench.rows import ROWS

LONGER = "dense", "causal", "window", "image", "video", "blocks", "decode"
MORE = "small", "morph", "dilation"


def tenfold(row: Row | Operation) -> Row | Operation:
    if isinstance(row, Operation):
        return dataclasses.replace(row, sizes=(10 * row.sizes[0], *row.sizes[1:]))
    if row.name in MORE:
        return dataclasses.replace(row, batch=10 * row.batch)
    return dataclasses.replace(row, tokens=(10 * row.tokens[0], *row.tokens[1:]))


def cost(row: Row | Operation) -> tuple[float, float]:
    """Milliseconds, and the peak of megabytes beyond the inputs, the output and their gradients."""
    call: Callable[..., torch.Tensor]
    if isinstance(row, Operation):
        call, inputs = row.contenders()["foveal"], row.inputs()
    else:
        call, inputs = MAKERS["foveal"](row), random_inputs(row)
    leaves, seconds = [tensor.requires_grad_() for tensor in inputs], []
    for _ in range(3):
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        out = call(*leaves)
        grads = torch.autograd.grad(out, leaves, out)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
        beyond = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        del out, grads
    return 1e3 * min(seconds), beyond / 1e6


def main(names: list[str]) -> None:
    print("| Row | Ten times the | ms | then | MB | then |\n|---|---|---|---|---|---|")
    for name in names or (*LONGER, *MORE):
        (ms, megabytes), (more_ms, more_megabytes) = cost(ROWS[name]), cost(tenfold(ROWS[name]))
        figures = f"{ms:.1f} | {more_ms:.0f} | {megabytes:.0f} | {more_megabytes:.0f}"
        print(f"| {name} | {'batch' if name in MORE else 'tokens'} | {figures} |", flush=True)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main(sys.argv[1:])
