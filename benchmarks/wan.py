"""Time a denoising step of Wan 1.3B with random weights: `python benchmarks/wan.py FOLDER`."""

import statistics
import sys
import time
from pathlib import Path
from typing import Any

import diffusers
import torch

import foveal
from foveal._bench import results
from foveal.integrations.diffusers import apply, remove

LATENTS = {"480p": (21, 60, 104), "720p": (21, 90, 160)}
"""Of 81 frames."""
SIZES = {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30}
_BLOCKS = foveal.Adaptive((2, 8, 8), keep=0.2)
_MODES: dict[str, dict[str, Any] | None] = {
    "stock": None,
    "dense": {},
    "8bit": {"precision": "8bit"},
    "adaptive": {"pattern": _BLOCKS},
    "adaptive-8bit": {"pattern": _BLOCKS, "precision": "8bit"},
}
_ROUNDS, _MOST_ERROR = 2, 0.05


def _step(model: Any, mode: str, inputs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, float]:
    """Return the output, and the milliseconds until it is on the host."""
    options = _MODES[mode]
    remove(model) if options is None else apply(model, **options)
    start = time.perf_counter()
    out = model(**inputs).sample.cpu()
    return out.float(), 1e3 * (time.perf_counter() - start)


@torch.no_grad()
def main(folder: Path, device: str = "cuda") -> None:
    torch.manual_seed(0)
    results.check_folder(folder / "models", {device})
    with torch.device(device):
        model = diffusers.WanTransformer3DModel(**SIZES).eval().bfloat16()
    for size, shape in LATENTS.items():
        latents, text = (torch.randn(each, device=device).bfloat16() for each in ((1, 16, *shape), (1, 512, 4096)))
        inputs = {"hidden_states": latents, "encoder_hidden_states": text, "timestep": latents.new_full((1,), 500)}
        blocks, model.blocks = model.blocks, model.blocks[:1]  # One block compiles what all need.
        for mode in _MODES:
            _step(model, mode, inputs)
        model.blocks = blocks
        rounds = [{mode: _step(model, mode, inputs) for mode in _MODES} for _ in range(_ROUNDS)]
        outs, ms = rounds[0], {mode: statistics.mean(each[mode][1] for each in rounds) for mode in _MODES}
        for mode, exact in ("dense", "stock"), ("8bit", "stock"), ("adaptive-8bit", "adaptive"):
            if not (error := (outs[mode][0] - outs[exact][0]).norm() / outs[exact][0].norm()) < _MOST_ERROR:
                raise RuntimeError(f"{mode} is {error:.1%} off {exact} at {size}")
        for mode in list(_MODES)[1:]:
            target = 2 if (size, mode) == ("720p", "adaptive-8bit") else 1
            timed = results.entry({"foveal": ms[mode], "pytorch": ms["stock"]}, None, "pytorch", "ratio", target)
            problem = f"a denoising step of Wan 1.3B over {shape[0] * shape[1] * shape[2] // 4} tokens, bfloat16"
            record = {"problem": problem, "missing": {}, "forward": timed, "setting": results.setting(device)}
            results.save(folder / "models", f"wan-{size}-{mode}", record)
            print(size, mode, timed["ms"], timed["ratio"], flush=True)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
