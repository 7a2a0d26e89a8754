"""Rewrite the pictures of functions.md from its own examples: `python docs/draw_functions.py`."""

import functools
import re
from pathlib import Path
from unittest import mock

import torch
from matplotlib import colormaps
from PIL import Image

import foveal

DOCS = Path(__file__).parent
ZOOM = 3


def weights_of(example: str) -> torch.Tensor:
    """Run an example, and return the last head's weights in its call. They are the output for one-hot values."""
    found = []

    def watched(function, query, key, value, *arguments, **options):
        is_heads_first = function.__name__ == "flex_attention"
        one_hot = torch.eye(value.shape[1 + is_heads_first]).expand(len(value), 4, -1, -1)
        out = function(query / 2, key, one_hot if is_heads_first else one_hot.transpose(1, 2), *arguments, **options)
        found.append((out[0, -1] if is_heads_first else out[0, :, -1]).detach())
        return function(query, key, value, *arguments, **options)

    names = {name: functools.partial(watched, getattr(foveal, name)) for name in ("attention", "flex_attention")}
    torch.manual_seed(0)
    with mock.patch.multiple(foveal, **names):
        exec(example, {})
    return found[0]


def main() -> None:
    examples = re.findall(r"```python\n(import.*?)```", (DOCS / "functions.md").read_text(), re.DOTALL)
    for number, example in enumerate(examples, 1):
        weights = weights_of(example)
        shades = (weights / weights.amax(1, keepdim=True)).sqrt()
        colours = colormaps["Blues"](shades.mul(31).round().div(31).numpy(), bytes=True)[..., :3]
        picture = Image.fromarray(colours).resize([ZOOM * side for side in weights.shape], Image.Resampling.NEAREST)
        picture.quantize(32).save(DOCS / "pictures" / f"function-{number}.png", optimize=True)


if __name__ == "__main__":
    main()
