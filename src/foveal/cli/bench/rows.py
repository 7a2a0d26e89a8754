"""The benchmark's problems, and the targets that they are held to."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import torch

from ...patterns import Causal, Neighborhood, Pattern, Window
from ...patterns.slots import window
from .masks import DenseCausal, Documents, FullCache, RandomBlocks, RowMask, TopCubes
from .morphology import Dilation, Morph
from .operations import Operation, TileAdd, TileAttention, TileMatmul
from .sparse import SparseMatmul, SparseMove, SparseSoftmax


@dataclass(frozen=True)
class Row:
    name: str
    batch: int
    tokens: tuple[int, ...]
    heads: int
    dim: int
    pattern: Pattern | None
    peers: tuple[str, ...]
    target: tuple[float | None, ...]
    """Forward and backward: the least ratio of the first peer's time to ours, or the most milliseconds on Hopper."""
    unit: Literal["ratio", "ms"] = "ratio"
    clock: Literal["gpu", "host", "cpu"] = "gpu"
    softcap: float | None = None
    bias: Literal["table", "tensor"] | None = None
    extras: int = 0
    call: Literal["attention", "halves", "scores", "apply"] = "attention"
    mask: RowMask | None = None
    """In place of `pattern`."""
    decoding_heads: int | None = None
    """Makes the row one query over `tokens`, in so many key and value heads."""

    def make_pattern(self) -> Pattern | None:
        return self.mask.pattern(self) if self.mask else self.pattern

    @property
    def queries(self) -> tuple[int, ...]:
        return (1,) if self.decoding_heads else self.tokens

    @property
    def parts(self) -> tuple[Row, ...]:
        """What is timed: the row itself, or each of the halves."""
        return (replace(self, call="scores"), replace(self, call="apply")) if self.call == "halves" else (self,)

    @property
    def window(self) -> list[int]:
        assert isinstance(self.pattern, Neighborhood)
        return window(self.pattern, len(self.tokens))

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
        tokens, heads = _by(self.tokens), f"{self.heads} heads"
        if self.decoding_heads:
            tokens, heads = f"one query over {tokens} keys", f"{heads} on {self.decoding_heads}"
        facts = [f"{self.batch} × {tokens}, {heads}, dim {self.dim}"]
        if self.mask:
            facts.append(str(self.mask))
        elif isinstance(self.pattern, Neighborhood):
            steps = {"stride": self.pattern.stride, "dilation": self.pattern.dilation}
            facts += [f"window {_by(self.pattern.kernel_size)}", *(f"{n} {_by(s)}" for n, s in steps.items() if s != 1)]
        elif isinstance(self.pattern, Window):
            facts.append(f"Window({self.pattern.left}, {self.pattern.right})")
        elif self.pattern is not None:
            facts.append("causal")
        options = {
            f"softcap {self.softcap}": self.softcap is not None,
            "a learned RelativeBias": self.bias == "table",
            "a learned bias per head and pair": self.bias == "tensor",
            f"{self.extras} extra tokens": self.extras > 0,
            "scores and apply": self.call == "halves",
        }
        return ", ".join(facts + [fact for fact, holds in options.items() if holds])


def _by(sizes: object) -> str:
    return "×".join(map(str, sizes)) if isinstance(sizes, tuple) else str(sizes)


_DENSE, _LOCAL = ("cudnn", "flex"), ("flex", "natten")
_IMAGE, _VIDEO = (1, (256, 256), 24, 128), (1, (30, 48, 80), 24, 128)
_SMALL, _STRIDED = (128, (56, 56), 4, 32), Neighborhood((18, 24, 24), stride=(16, 8, 8))
_PIXELS = (_SMALL[0], *_SMALL[1], *_SMALL[2:])
_DOCUMENTS, _DECODE = Documents((5000, 300, 12000, 77, 2048, 900, 7000, 1443, 4000)), (16, (16384,), 32, 128, None)

_ROWS: list[Row | Operation] = [
    Row("dense", 4, (8192,), 16, 128, None, _DENSE, (1.0, 0.98)),
    Row("causal", 4, (8192,), 16, 128, Causal(), _DENSE, (1.0, 1.03)),
    Row("short", 32, (1024,), 16, 128, None, _DENSE, (1.0, 0.95)),
    Row("dim64", 4, (8192,), 32, 64, None, _DENSE, (1.0, 0.93)),
    Row("dim256", 4, (8192,), 8, 256, None, _DENSE, (0.85, 0.75)),
    Row("window", 1, (32768,), 16, 128, Window(4095, 0), ("flex",), (1.5, 1.4)),
    Row("image", *_IMAGE, Neighborhood((80, 80)), _LOCAL, (10.8, 29.5), "ms"),
    Row("image-strided", *_IMAGE, Neighborhood((80, 80), stride=(16, 16)), _LOCAL, (8.2, 25), "ms"),
    Row("video", *_VIDEO, Neighborhood((18, 24, 24)), _LOCAL, (49, 140), "ms"),
    Row("video-strided", *_VIDEO, _STRIDED, _LOCAL, (24, 75), "ms"),
    Row("causal-softcap", 4, (8192,), 16, 128, Causal(), ("flex",), (1.0, 1.0), softcap=50),
    Row("dense-bias", 4, (2048,), 16, 128, None, ("flex",), (1.0, 1.0), bias="tensor"),
    Row("video-extra", *_VIDEO, _STRIDED, ("flex",), (1.0, 1.0), extras=256),
    Row("documents", 1, (32768,), 16, 128, None, ("flex",), (1.4, 1.35), mask=_DOCUMENTS),
    Row("blocks", 1, (32768,), 8, 128, None, ("flex",), (1.35, 1.2), mask=RandomBlocks((128,))),
    Row("cubes", 1, (32, 32, 32), 8, 128, None, ("flex",), (None, None), mask=TopCubes((4, 4, 4))),
    Row("causal-mask", 4, (8192,), 16, 128, None, ("pytorch",), (1.5, 1.5), mask=DenseCausal()),
    Row("decode", *_DECODE, ("pytorch",), (0.9,), decoding_heads=8),
    Row("decode-cache", *_DECODE, ("pytorch",), (None,), mask=FullCache(), decoding_heads=8),
    Row("small", *_SMALL, Neighborhood((7, 7)), ("copy", *_LOCAL), (0.27, 0.95), "ms"),
    Row("small-bias", *_SMALL, Neighborhood((7, 7), dilation=4), ("copy",), (0.35, 1.3), "ms", bias="table"),
    Row("unfused", *_SMALL, Neighborhood((7, 7)), ("copy",), (1 / 3, None), call="halves"),
    TileMatmul("tile-matmul", (4096, 4096, 4096), torch.float16, "cublas", 0.95),
    TileAttention("tile-attention", (4, 16, 8192, 128), torch.float16, "pytorch", 0.75),
    TileAdd("tile-add", (1 << 28,), torch.float32, "pytorch", 1 / 1.03),
    SparseMatmul("sparse-matmul", (8192, 64), torch.bfloat16, "cublas", 0.42, "ms"),
    SparseSoftmax("sparse-softmax", (8192, 64), torch.float32, "copy", 1 / 2),
    # Large enough for the kernel, and not its launch, to set the time.
    SparseMove("sparse-to-dense", (32768, 64), torch.bfloat16, "copy", 1 / 1.5, move="to_dense"),
    SparseMove("sparse-from-dense", (32768, 64), torch.bfloat16, "copy", 1 / 1.5, move="from_dense"),
    SparseMove("sparse-transpose", (32768, 64), torch.bfloat16, "copy", 1 / 1.5, move="mT"),
    Morph("morph", (16, 4096, 4, 64), torch.float16, "pytorch", 1.0, backward_target=1.0),
    Dilation("dilation", _PIXELS, torch.bfloat16, "pytorch", 5, backward_target=5, window=7),
    Dilation("dilation-cold", _PIXELS, torch.bfloat16, "pytorch", 1, backward_target=1, window=7, is_cold=True),
    Row("host", 1, (256,), 4, 64, Causal(), ("pytorch",), (1 / 3,), clock="host"),
    Row("cpu", 8, (56, 56), 4, 32, Neighborhood((7, 7)), ("pytorch",), (7, 4), clock="cpu"),
]
ROWS = {row.name: row for row in _ROWS}
