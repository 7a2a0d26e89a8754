"""The benchmark's problems, and the targets that they are held to."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch

from ...patterns import Causal, Neighborhood, Pattern, Window


@dataclass(frozen=True)
class Row:
    name: str
    batch: int
    tokens: tuple[int, ...]
    heads: int
    dim: int
    pattern: Pattern | None
    peers: tuple[str, ...]
    target: tuple[float, ...]
    """Forward and backward: the least ratio of the first peer's time to ours, or the most milliseconds on Hopper."""
    unit: Literal["ratio", "ms"] = "ratio"
    clock: Literal["gpu", "host", "cpu"] = "gpu"

    @property
    def device(self) -> str:
        return "cpu" if self.clock == "cpu" else "cuda"

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.clock == "cpu" else torch.bfloat16

    @property
    def passes(self) -> tuple[str, ...]:
        return ("forward", "backward")[: len(self.target)]

    def __str__(self) -> str:
        shape = f"{self.batch} × {_by(self.tokens)}, {self.heads} heads, dim {self.dim}"
        if isinstance(self.pattern, Neighborhood):
            stride = "" if self.pattern.stride == 1 else f", stride {_by(self.pattern.stride)}"
            return f"{shape}, window {_by(self.pattern.kernel_size)}{stride}"
        if isinstance(self.pattern, Window):
            return f"{shape}, Window({self.pattern.left}, {self.pattern.right})"
        return shape if self.pattern is None else f"{shape}, causal"


def _by(sizes: object) -> str:
    return "×".join(map(str, sizes)) if isinstance(sizes, tuple) else str(sizes)


_DENSE, _LOCAL = ("cudnn", "flex"), ("flex", "natten")
_IMAGE, _VIDEO = (1, (256, 256), 24, 128), (1, (30, 48, 80), 24, 128)

ROWS = {
    row.name: row
    for row in [
        Row("dense", 4, (8192,), 16, 128, None, _DENSE, (1.0, 0.98)),
        Row("causal", 4, (8192,), 16, 128, Causal(), _DENSE, (1.0, 1.03)),
        Row("short", 32, (1024,), 16, 128, None, _DENSE, (1.0, 0.95)),
        Row("dim64", 4, (8192,), 32, 64, None, _DENSE, (1.0, 0.93)),
        Row("dim256", 4, (8192,), 8, 256, None, _DENSE, (0.85, 0.75)),
        Row("window", 1, (32768,), 16, 128, Window(4095, 0), ("flex",), (1.5, 1.4)),
        Row("image", *_IMAGE, Neighborhood((80, 80)), _LOCAL, (10.8, 29.5), "ms"),
        Row("image-strided", *_IMAGE, Neighborhood((80, 80), stride=(16, 16)), _LOCAL, (8.2, 25), "ms"),
        Row("video", *_VIDEO, Neighborhood((18, 24, 24)), _LOCAL, (49, 140), "ms"),
        Row("video-strided", *_VIDEO, Neighborhood((18, 24, 24), stride=(16, 8, 8)), _LOCAL, (24, 75), "ms"),
        Row("host", 1, (256,), 4, 64, Causal(), ("pytorch",), (1 / 3,), clock="host"),
        Row("cpu", 8, (56, 56), 4, 32, Neighborhood((7, 7)), ("pytorch",), (7, 4), clock="cpu"),
    ]
}
