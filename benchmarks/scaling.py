"""Time and memory of each row's passes at ten times the usual sizes: `python benchmarks/scaling.py [ROW...]`.

It prints a table of benchmarks/README.md, and needs a GPU with 100 GB.
"""

import dataclasses
import sys
import time
from collections.abc import Callable

import torch

from foveal._bench.contenders import MAKERS, arranged
from foveal._bench.masks import Cache
from foveal._bench.operands import random_inputs
from foveal._bench.operations import Operation
from foveal._bench.row import Row
from foveal._bench.rows import ROWS

LONGER = "dense", "causal", "window", "image", "video", "blocks", "decode", "dim512", "latent-decode"
MORE = "small", "morph", "dilation", "dropout", "float32", "score-table", "paged-16", "float8-cache", "swin"
MORE += "small-map-float32", "on-grid", "wrap", "upsample", "8bit", "adaptive", "jvp"


def tenfold(row: Row | Operation) -> Row | Operation:
    if isinstance(row, Operation):
        return dataclasses.replace(row, sizes=(10 * row.sizes[0], *row.sizes[1:]))
    if row.name in MORE:
        mask = dataclasses.replace(row.mask, lengths=10 * row.mask.lengths) if isinstance(row.mask, Cache) else row.mask
        return dataclasses.replace(row, batch=10 * row.batch, mask=mask)
    return dataclasses.replace(row, tokens=(10 * row.tokens[0], *row.tokens[1:]))


def cost(row: Row | Operation) -> tuple[float, float]:
    """Milliseconds, and the peak of megabytes beyond the inputs, the output and their gradients."""
    call: Callable[..., torch.Tensor]
    if isinstance(row, Operation):
        call, inputs, trains = row.contenders()["foveal"], row.inputs(), row.backward_target is not None
    else:
        call, inputs = MAKERS["foveal"](row), list(arranged(row, "foveal", random_inputs(row)))
        trains = "backward" in row.passes
    leaves, seconds = [tensor.requires_grad_(trains) for tensor in inputs], []
    for _ in range(3):
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        out = call(*leaves)
        grads = torch.autograd.grad(out, leaves, out) if trains else ()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
        beyond = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        del out, grads
    return 1e3 * min(seconds), beyond / 1e6


def main(names: list[str]) -> None:
    print("| Row | Ten times the | ms | then | MB | then |\n|---|---|---|---|---|---|")
    for name in names or (*LONGER, *MORE):
        (ms, megabytes), (more_ms, more_megabytes) = cost(ROWS[name]), cost(tenfold(ROWS[name]))
        figures = f"{ms:.3g} | {more_ms:.4g} | {megabytes:.0f} | {more_megabytes:.0f}"
        print(f"| {name} | {'batch' if name in MORE else 'tokens'} | {figures} |", flush=True)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main(sys.argv[1:])
