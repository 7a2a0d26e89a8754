"""Errors of 8 bits, and errors and times of `Adaptive`, on a pretrained vision transformer's activations.

    python benchmarks/lossy.py FOLDER PHOTO [MODEL]

The model is a DINOv2, by default facebook/dinov2-small. FlashAttention 3 must be installed. The record goes to
FOLDER/lossy, and `render.py` shows it.
"""

import functools
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps
from torch import Tensor

import foveal
from foveal._bench import results, timing
from foveal._bench.lossy_rows import dense, flash_float8
from foveal._bench.regimes import HARD_FOR_8_BITS, hard_for_8_bits

_USUAL, _LARGE, _PATCH = (37, 37), (112, 144), 14
_BLOCK, _SAMPLES = (8, 16), 512
_SHARES = {"keep": (0.1, 0.2, 0.3, 0.5, 0.7), "mass": (0.5, 0.7, 0.8, 0.9, 0.97)}
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # Of ImageNet.


def _activations(name: str, photo: Image.Image, grid: tuple[int, int]) -> list[Tensor]:
    """Return the queries, keys and values in bfloat16, with a batch entry for each layer."""
    layers = []

    def record(_module: Any, *inputs: Any, **_options: Any) -> tuple[Tensor, None]:
        query, key, value = (tensor.transpose(1, 2) for tensor in inputs[:3])
        layers.append((query, key, value))
        return foveal.attention(query, key, value), None

    transformers.AttentionInterface.register("record", record)
    model = transformers.AutoModel.from_pretrained(name, attn_implementation="record", dtype=torch.float32).cuda()
    pixels = np.asarray(ImageOps.fit(photo, (grid[1] * _PATCH, grid[0] * _PATCH))) / 255
    model(torch.from_numpy((pixels - _MEAN) / _DEVIATION).float().permute(2, 0, 1)[None].cuda())
    return [torch.cat(each).bfloat16() for each in zip(*layers, strict=True)]


def _errors_of(inputs: Sequence[Tensor]) -> Callable[[Tensor], list[float]]:
    """Return a function that gives each batch entry's error in percent, over some queries, against float64."""
    query, key, value = inputs
    chosen = torch.linspace(0, query.shape[1] - 1, min(_SAMPLES, query.shape[1]), device=query.device).long()
    logits = torch.einsum("bihd,bjhd->bhij", query[:, chosen].double(), key.double()) * query.shape[-1] ** -0.5
    exact = torch.einsum("bhij,bjhd->bihd", logits.softmax(-1), value.double()).flatten(1)
    return lambda out: (
        (100 * (out[:, chosen].flatten(1) - exact).norm(dim=1) / exact.norm(dim=1)).round(decimals=2).tolist()
    )


def _in_8_bits(inputs: Sequence[Tensor]) -> dict[str, list[float]]:
    errors, outs = _errors_of(inputs), (foveal.attention(*inputs, precision="8bit"), flash_float8(*inputs)())
    return {"foveal": errors(outs[0]), "flash3": errors(outs[1])}


def _adaptive(inputs: Sequence[Tensor]) -> dict[str, Any]:
    """The class token is seen by all."""
    errors, calls = _errors_of(inputs), {}
    for name, shares in _SHARES.items():
        for share in shares:
            pattern = foveal.OnGrid(foveal.Adaptive(_BLOCK, **{name: share}), _LARGE, 1)
            calls[f"{name} {share}"] = functools.partial(foveal.attention, *inputs, pattern)
    found = {name: errors(call()) for name, call in calls.items()}
    ms = timing.race(calls | {"cudnn": functools.partial(dense, *inputs)}, "gpu", 10)
    return {name: {"speed": round(ms["cudnn"] / ms[name], 2), "errors": each} for name, each in found.items()}


@torch.no_grad()
def main(folder: str, path: str, name: str = "facebook/dinov2-small") -> None:
    torch.manual_seed(0)
    photo, setting = ImageOps.exif_transpose(Image.open(path)).convert("RGB"), results.setting("cuda")
    usual, large = (_activations(name, photo, grid) for grid in (_USUAL, _LARGE))
    cases = {f"DINOv2, {each[0].shape[1]} tokens": each for each in (usual, large)}
    cases |= {regime: hard_for_8_bits(regime) for regime in HARD_FOR_8_BITS}
    record = {"setting": setting, "8bit": {case: _in_8_bits(each) for case, each in cases.items()}}
    text = json.dumps(record | {"adaptive": _adaptive(large)})
    Path(folder, "lossy").mkdir(parents=True, exist_ok=True)
    results.file_for(Path(folder, "lossy"), setting["device"]).write_text(text + "\n", encoding="utf-8")
    print(text)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) in (3, 4) else __doc__)
