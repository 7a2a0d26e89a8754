"""Time `Packed` and `Lengths` on one CPU thread against PyTorch: `python benchmarks/varlen.py [WORDS]`.

Only rows whose name holds all of WORDS run. Times are the least CPU time of calls that take turns, and the pattern is
built inside the call. PyTorch gets a ready mask for `Lengths`. For `Packed` it gets the faster of one call for each
document and one call on documents that were padded beforehand.
"""

import math
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import foveal

Call = tuple[Callable[..., Tensor], list[Tensor]]
"""A function and its arguments."""


class Row(NamedTuple):
    is_packed: bool
    sequences: int
    shortest: int
    longest: int
    heads: int
    kv_heads: int
    dim: int
    options: str = ""
    """Any of `causal`, `decode` for one query, `skewed` for mostly short sequences, and `both` for query lengths."""

    def __str__(self) -> str:
        sizes = f"{self.sequences} of {self.shortest}-{self.longest}, {self.heads}/{self.kv_heads}x{self.dim}"
        return f"{'Packed' if self.is_packed else 'Lengths'} {sizes} {self.options}"


ROWS = [
    Row(False, 2000, 1, 16, 2, 2, 32),
    Row(False, 2000, 1, 64, 2, 2, 32),
    Row(False, 1024, 1, 8, 4, 4, 16),
    Row(False, 1024, 5, 40, 4, 4, 32, "causal"),
    Row(False, 256, 1, 50, 8, 8, 32, "both"),
    Row(False, 64, 20, 128, 12, 12, 64),
    Row(False, 32, 120, 128, 12, 12, 64),
    Row(False, 256, 32, 32, 4, 4, 64),
    Row(False, 32, 8, 512, 8, 2, 64, "skewed causal"),
    Row(False, 8, 10, 64, 4, 4, 32),
    Row(False, 1, 100, 100, 8, 8, 64),
    Row(False, 2, 1500, 2048, 4, 4, 64),
    Row(False, 64, 100, 1024, 16, 4, 64, "decode"),
    Row(False, 1024, 1, 64, 4, 4, 32, "decode"),
    Row(True, 2048, 64, 64, 1, 1, 32),
    Row(True, 8192, 1, 8, 2, 2, 32),
    Row(True, 128, 22, 157, 12, 12, 64),
    Row(True, 16, 75, 525, 8, 2, 128, "causal"),
    Row(True, 512, 2, 600, 2, 2, 32, "skewed causal"),
    Row(True, 3, 1000, 3000, 2, 2, 64, "causal"),
    Row(True, 3, 1000, 3000, 2, 2, 64),
]


def make_calls(row: Row, dtype: torch.dtype) -> list[Call]:
    """Return foveal's call, and then PyTorch's."""
    shares = torch.rand(row.sequences) ** (8 if "skewed" in row.options else 1)
    lengths = row.shortest + (shares * (row.longest + 1 - row.shortest)).long()
    is_causal, queries = "causal" in row.options, 1 if "decode" in row.options else row.longest
    shapes = (queries, row.heads), (row.longest, row.kv_heads), (row.longest, row.kv_heads)
    padded = [torch.randn(row.sequences, *shape, row.dim, dtype=dtype) for shape in shapes]
    is_real = torch.arange(row.longest) < lengths[:, None]
    mask = is_real[:, None, None].expand(-1, 1, queries, -1).tril() if is_causal else is_real[:, None, None]
    offsets, counts = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]), lengths.tolist()

    def ours(*inputs: Tensor) -> Tensor:
        query_lengths = lengths if "both" in row.options else None
        pattern = foveal.Packed(offsets) if row.is_packed else foveal.Lengths(lengths, query_lengths)
        return foveal.attention(*inputs, pattern & foveal.Causal() if is_causal else pattern)

    def masked(*inputs: Tensor) -> Tensor:
        return scaled_dot_product_attention(*(x.transpose(1, 2) for x in inputs), mask, enable_gqa=True)

    def looped(*inputs: Tensor) -> Tensor:
        documents = zip(*(x.transpose(1, 2).split(counts, 2) for x in inputs), strict=True)
        return torch.cat([scaled_dot_product_attention(*d, is_causal=is_causal, enable_gqa=True) for d in documents], 2)

    if not row.is_packed:
        return [(ours, padded), (masked, padded)]
    packed = [x[is_real][None] for x in padded]
    return [(ours, packed), (looped, packed), *([(masked, padded)] if row.longest <= 64 else [])]


def measure(calls: list[Call], rounds: int = 5) -> list[list[float]]:
    """Return each call's milliseconds, forward without a gradient and backward."""
    best = [[math.inf, math.inf] for _ in calls]
    for _ in range(rounds):
        for times, (function, inputs) in zip(best, calls, strict=True):
            start = time.process_time()
            function(*inputs)
            times[0] = min(times[0], 1e3 * (time.process_time() - start))
            leaves = [x.detach().requires_grad_() for x in inputs]
            out = function(*leaves)
            grad = torch.ones_like(out)
            start = time.process_time()
            torch.autograd.grad(out, leaves, grad)
            times[1] = min(times[1], 1e3 * (time.process_time() - start))
    return best


def main(words: list[str]) -> None:
    torch.set_num_threads(1)
    print(f"{'':60}{'forward: ms, PyTorch, speed':>28}{'backward':>28}")
    for dtype in torch.float32, torch.bfloat16:
        for row in ROWS:
            name = f"{str(dtype).removeprefix('torch.')} {row}"
            if all(word in name for word in words):
                torch.manual_seed(0)
                ours, *peers = measure(make_calls(row, dtype))
                pairs = zip(ours, map(min, zip(*peers, strict=True)), strict=True)
                print(f"{name:60}", *(f"{a:10.2f}{b:10.2f}{b / a:6.2f}x" for a, b in pairs), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
