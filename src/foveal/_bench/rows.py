"""The benchmark's problems, and the targets that they are held to."""

from __future__ import annotations

import random

import torch

from .._core.patterns import Causal, Neighborhood, Window
from .masks import Cache, DenseCausal, Documents, RandomBlocks, TopCubes
from .model import TrainingStep
from .morphology import Dilation, Morph
from .operations import Operation, TileAdd, TileAttention, TileMatmul
from .row import Row
from .sparse import SparseMatmul, SparseMove, SparseSoftmax

_FLASH = "flash3", "flash4"
_DENSE, _LOCAL = ("cudnn", *_FLASH, "flex"), ("flex", "natten")
_IMAGE, _VIDEO = (1, (256, 256), 24, 128), (1, (30, 48, 80), 24, 128)
_SMALL, _STRIDED = (128, (56, 56), 4, 32), Neighborhood((18, 24, 24), stride=(16, 8, 8))
_PIXELS = (_SMALL[0], *_SMALL[1], *_SMALL[2:])
_DOCUMENTS, _DECODE = Documents((5000, 300, 12000, 77, 2048, 900, 7000, 1443, 4000)), (16, (16384,), 32, 128, None)


def _drawn(count: int, least: int, most: int) -> tuple[int, ...]:
    return least, *random.Random(0).choices(range(least, most + 1), k=count - 2), most


def _packed(name: str, mask: Documents, heads: int, kv_heads: int, dim: int, target: tuple[float, float]) -> Row:
    grouped = kv_heads if kv_heads < heads else None
    return Row(name, 1, (sum(mask.lengths),), heads, dim, None, _FLASH, target, mask=mask, kv_heads=grouped)


def _cached(name: str, filled: tuple[int, ...], keys: int, queries: int, target: float) -> Row:
    sizes = len(filled), (keys,), 32, 128
    return Row(
        name, *sizes, None, ("flash3",), (target,), mask=Cache(filled), decoding_heads=8, decoding_queries=queries
    )


_ROWS: list[Row | Operation] = [
    Row("dense", 4, (8192,), 16, 128, None, _DENSE, (1.12, 1.10)),
    Row("causal", 4, (8192,), 16, 128, Causal(), _DENSE, (1.12, 1.15)),
    Row("short", 32, (1024,), 16, 128, None, _DENSE, (1.10, 1.10)),
    Row("dim64", 4, (8192,), 32, 64, None, _DENSE, (1.12, 1.05)),
    Row("dim256", 4, (8192,), 8, 256, None, _DENSE, (1.05, 1.15)),
    Row("wide", 4, (8192,), 16, 128, None, ("cudnn", *_FLASH), (None, None), spread=4),
    Row("window", 1, (32768,), 16, 128, Window(4095, 0), ("flex", "flash4"), (1.65, 1.6)),
    Row("image", *_IMAGE, Neighborhood((80, 80)), _LOCAL, (9.3, 25), "ms"),
    Row("image-strided", *_IMAGE, Neighborhood((80, 80), stride=(16, 16)), _LOCAL, (7.4, 21.5), "ms"),
    Row("video", *_VIDEO, Neighborhood((18, 24, 24)), _LOCAL, (37, 110), "ms"),
    Row("video-strided", *_VIDEO, _STRIDED, _LOCAL, (21.3, 62), "ms"),
    Row("causal-softcap", 4, (8192,), 16, 128, Causal(), ("flex", *_FLASH), (1.0, 1.0), softcap=50),
    Row("dense-bias", 4, (2048,), 16, 128, None, ("flex",), (1.0, 1.0), bias="tensor"),
    Row("video-extra", *_VIDEO, _STRIDED, ("flex",), (1.0, 1.0), extras=256),
    Row("documents", 1, (32768,), 16, 128, None, ("flex", *_FLASH), (1.6, 1.55), mask=_DOCUMENTS),
    Row("blocks", 1, (32768,), 8, 128, None, ("flex",), (1.6, 1.4), mask=RandomBlocks((128,))),
    Row("cubes", 1, (32, 32, 32), 8, 128, None, ("flex",), (None, None), mask=TopCubes((4, 4, 4))),
    Row("causal-mask", 4, (8192,), 16, 128, None, ("pytorch",), (1.5, 1.5), mask=DenseCausal()),
    Row("decode", *_DECODE, ("pytorch", *_FLASH), (1.0,), decoding_heads=8),
    Row("decode-cache", *_DECODE, ("pytorch", "flash3"), (None,), mask=Cache((16384,) * 16), decoding_heads=8),
    _packed("fine-tune", Documents(_drawn(40, 75, 525)), 32, 8, 128, (1.3, 1.5)),
    _packed("encoder", Documents(_drawn(128, 22, 157), is_causal=False), 12, 12, 64, (2, 1.5)),
    _cached("chunk", (65536,), 65536, 64, 1.05),
    _cached("decode-one", (2000,), 8192, 1, 2),
    _cached("decode-ragged", _drawn(64, 100, 6000), 8192, 1, 1.0),
    Row("small", *_SMALL, Neighborhood((7, 7)), ("copy", *_LOCAL), (0.19, 0.60), "ms"),
    Row("small-bias", *_SMALL, Neighborhood((7, 7), dilation=4), ("copy",), (0.25, 0.80), "ms", bias="table"),
    Row("unfused", *_SMALL, Neighborhood((7, 7)), ("copy",), (1 / 2, None), call="unfused"),
    TileMatmul("tile-matmul", (4096, 4096, 4096), torch.float16, "cublas", 1.0),
    TileAttention("tile-attention", (4, 16, 8192, 128), torch.float16, "pytorch", 0.85),
    TileAdd("tile-add", (1 << 28,), torch.float32, "pytorch", 1 / 1.03),
    SparseMatmul("sparse-matmul", (8192, 64), torch.bfloat16, "cublas", 0.30, "ms"),
    SparseSoftmax("sparse-softmax", (8192, 64), torch.float32, "copy", 1 / 1.4),
    # Large enough for the kernel, and not its launch, to set the time.
    SparseMove("sparse-to-dense", (32768, 64), torch.bfloat16, "copy", 1 / 1.5, move="to_dense"),
    SparseMove("sparse-from-dense", (32768, 64), torch.bfloat16, "copy", 1 / 1.5, move="from_dense"),
    SparseMove("sparse-transpose", (32768, 64), torch.bfloat16, "copy", 1 / 1.5, move="mT"),
    Morph("morph", (16, 4096, 4, 64), torch.float16, "pytorch", 1.15, backward_target=1.1),
    Dilation("dilation", _PIXELS, torch.bfloat16, "pytorch", 5, backward_target=5, window=7),
    Dilation("dilation-cold", _PIXELS, torch.bfloat16, "pytorch", 1, backward_target=1, window=7, is_cold=True),
    TrainingStep("model", (64, 224, 4, 4, 32), torch.bfloat16, "flex", 1.0, window=7),
    Row("host", 1, (256,), 4, 64, Causal(), ("pytorch",), (1 / 1.25, 1 / 1.25), clock="host"),
    Row("cpu", 8, (56, 56), 4, 32, Neighborhood((7, 7)), ("pytorch",), (9, 6), clock="cpu"),
]
ROWS = {row.name: row for row in _ROWS}
