"""The benchmark's problems, and the targets that they are held to."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from .._core.patterns import Causal, Neighborhood, Window
from .first_call import FirstCalls
from .grid_rows import GRID_ROWS
from .jvp import ForwardMode
from .lossy_rows import LOSSY_ROWS
from .masks import Cache, DenseCausal, DocumentIds, Documents, Padded, RandomBlocks, TopCubes, drawn
from .model import TrainingStep
from .morphology import Dilation, Morph
from .operations import Operation, TileAdd, TileAttention, TileMatmul
from .row import FLASH, Row
from .sparse import SparseMatmul, SparseMove, SparseSoftmax

AnyRow = Row | Operation | FirstCalls
_FUSED = "cudnn", *FLASH
_DENSE, _LOCAL = (*_FUSED, "flex"), ("flex", "natten")
_IMAGE, _VIDEO = (1, (256, 256), 24, 128), (1, (30, 48, 80), 24, 128)
_SMALL, _STRIDED = (128, (56, 56), 4, 32), Neighborhood((18, 24, 24), stride=(16, 8, 8))
_PIXELS = (_SMALL[0], *_SMALL[1], *_SMALL[2:])
_DOCUMENTS, _DECODE = Documents((5000, 300, 12000, 77, 2048, 900, 7000, 1443, 4000)), (16, (16384,), 32, 128, None)


def _everyday(name: str, *sizes: Any, target: tuple[float, ...], peers: tuple[str, ...] = FLASH, **options: Any) -> Row:
    """Return a row that is held to its fastest peer. `sizes` are the batch, the keys, the heads and their width."""
    batch, keys, heads, dim = sizes
    pattern = options.pop("pattern", None)
    return Row(name, batch, (keys,), heads, dim, pattern, peers, target, is_against_fastest=True, **options)


def packed(name: str, mask: Documents, heads: int, dim: int, **options: Any) -> Row:
    queries = sum(mask.query_lengths) if mask.query_lengths else None
    return _everyday(name, 1, sum(mask.lengths), heads, dim, mask=mask, query_count=queries, **options)


def cached(name: str, mask: Cache, keys: int, queries: int, heads: int = 32, dim: int = 128, **options: Any) -> Row:
    options.setdefault("kv_heads", 8)
    return _everyday(name, len(mask.lengths), keys, heads, dim, mask=mask, query_count=queries, **options)


_CAUSAL = _everyday("causal", 4, 8192, 16, 128, pattern=Causal(), peers=_DENSE, target=(1.10, 1.05))
_LONG_DOCUMENTS = Row("documents", 1, (32768,), 16, 128, None, ("flex", *FLASH), (1.6, 1.55), mask=_DOCUMENTS)
_DECODE_ONE = cached("decode-one", Cache((2000,)), 8192, 1, target=(2,))
_DECODE_RAGGED = cached("decode-ragged", Cache(drawn(64, 100, 6000)), 8192, 1, target=(1.0,))
_LATENT: dict[str, Any] = {"query_count": 1, "kv_heads": 1, "value_dim": 512, "is_latent": True}
_ROWS: list[AnyRow] = [
    _everyday("dense", 4, 8192, 16, 128, peers=_DENSE, target=(1.15, 1.05)),
    _CAUSAL,
    Row("short", 32, (1024,), 16, 128, None, _DENSE, (1.10, 1.10)),
    Row("dim64", 4, (8192,), 32, 64, None, _DENSE, (1.12, 1.05)),
    Row("dim256", 4, (8192,), 8, 256, None, _DENSE, (1.05, 1.15)),
    _everyday("wide", 4, 8192, 16, 128, spread=4, peers=_FUSED, target=(1.05, 1.05)),
    _everyday("dim96", 4, 4096, 32, 96, pattern=Causal(), peers=_FUSED, target=(1.10, 1.05)),
    _everyday("latent-prefill", 1, 4096, 64, 192, pattern=Causal(), value_dim=128, peers=_FUSED, target=(1.05, 1.10)),
    _everyday("cross", 1, 512, 12, 128, query_count=32760, peers=_FUSED, target=(1.10, 2)),
    replace(_CAUSAL, name="deterministic", is_deterministic=True, peers=(*FLASH, "pytorch"), target=(1.0, 1.05)),
    _everyday("dropout", 32, 1024, 12, 64, dropout_p=0.1, peers=("pytorch", "cudnn", "flash2"), target=(1.2, 1.1)),
    _everyday("float32", 8, 2048, 12, 64, gpu_dtype=torch.float32, peers=("pytorch",), target=(1.3, 1.0)),
    Row("window", 1, (32768,), 16, 128, Window(4095, 0), ("flex", "flash4"), (1.65, 1.6)),
    Row("image", *_IMAGE, Neighborhood((80, 80)), _LOCAL, (8.5, 25), "ms"),
    Row("image-strided", *_IMAGE, Neighborhood((80, 80), stride=(16, 16)), _LOCAL, (7.4, 21.5), "ms"),
    Row("video", *_VIDEO, Neighborhood((18, 24, 24)), _LOCAL, (32, 95), "ms"),
    Row("video-strided", *_VIDEO, _STRIDED, _LOCAL, (20.5, 60), "ms"),
    Row("causal-softcap", 4, (8192,), 16, 128, Causal(), ("flex", *FLASH), (1.0, 1.0), softcap=50),
    Row("dense-bias", 4, (2048,), 16, 128, None, ("flex",), (1.0, 1.0), bias="tensor"),
    Row("video-extra", *_VIDEO, _STRIDED, ("flex",), (1.0, 1.0), extras=256),
    _LONG_DOCUMENTS,
    Row("blocks", 1, (32768,), 8, 128, None, ("flex",), (1.6, 1.4), mask=RandomBlocks((128,))),
    Row("cubes", 1, (32, 32, 32), 8, 128, None, ("flex",), (None, None), mask=TopCubes((4, 4, 4))),
    Row("causal-mask", 4, (8192,), 16, 128, None, ("pytorch",), (1.5, 1.5), mask=DenseCausal()),
    Row("decode", *_DECODE, ("pytorch", *FLASH), (1.0,), query_count=1, kv_heads=8),
    Row("decode-cache", *_DECODE, ("pytorch", "flash3"), (None,), mask=Cache((16384,) * 16), query_count=1, kv_heads=8),
    packed("fine-tune", Documents(drawn(40, 75, 525)), 32, 128, kv_heads=8, target=(1.3, 1.5)),
    packed("encoder", Documents(drawn(128, 22, 157), is_causal=False), 12, 64, target=(2, 1.5)),
    cached("chunk", Cache((65536,)), 65536, 64, target=(1.05,)),
    _DECODE_ONE,
    replace(_DECODE_ONE, name="decode-graph", is_graphed=True, target=(1.0,)),
    _DECODE_RAGGED,
    replace(_DECODE_ONE, name="invariant-graph", is_graphed=True, is_deterministic=True, target=(None,)),
    replace(_DECODE_RAGGED, name="invariant-ragged", is_deterministic=True, target=(None,)),
    replace(_DECODE_RAGGED, name="paged-16", page_size=16, target=(0.97,)),
    replace(_DECODE_RAGGED, name="paged-1", page_size=1, target=(0.9,)),
    replace(_DECODE_RAGGED, name="float8-cache", is_float8=True, target=(1.7,)),
    cached("paged-prefill", Cache((4096, 8192, 12288, 16384)), 16384, 2048, page_size=16, target=(1.0,)),
    Row("latent-decode", 32, (4096,), 128, 576, None, ("bmm", "flash3"), (3,), **_LATENT),
    Row("dim512", 1, (16384,), 1, 512, None, ("pytorch",), (3, 8)),
    Row("score-mod", 4, (8192,), 16, 128, Causal(), ("flex",), (2, 1.6), decays=True),
    Row("score-table", 4, (4096,), 16, 64, Causal(), ("flex",), (4, 30), bias="distance"),
    Row("predicate", 1, (32768,), 16, 128, None, ("flex",), (1.8, 1.5), mask=DocumentIds(_DOCUMENTS.lengths)),
    Row("small", *_SMALL, Neighborhood((7, 7)), ("copy", *_LOCAL), (0.19, 0.60), "ms"),
    Row("small-bias", *_SMALL, Neighborhood((7, 7), dilation=4), ("copy",), (0.25, 0.80), "ms", bias="table"),
    Row("unfused", *_SMALL, Neighborhood((7, 7)), ("copy",), (1 / 2, None), call="unfused"),
    *GRID_ROWS,
    *LOSSY_ROWS,
    ForwardMode("jvp", (4, 4096, 16, 128), torch.bfloat16, "cudnn", 1 / 3),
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
    FirstCalls("first-call", (_CAUSAL, _LONG_DOCUMENTS), 8000),
    Row("cpu-varlen", 2000, (64,), 2, 32, None, ("pytorch",), (1.0, 1.0), clock="cpu", mask=Padded(drawn(2000, 1, 64))),
    Row("cpu", 8, (56, 56), 4, 32, Neighborhood((7, 7)), ("pytorch",), (9, 6), clock="cpu"),
]
ROWS = {row.name: row for row in _ROWS}
