"""Rewrite the pictures of patterns.md: `python docs/draw_patterns.py`."""

import io
from pathlib import Path

from PIL import Image

import foveal

PICTURES = {
    "window": (foveal.Window(20, 0), 64),
    "image": (foveal.Neighborhood(15), (28, 28), (13, 14)),
    "dilated": (foveal.Neighborhood(5, dilation=2), (24, 24), (2, 11)),
    "video": (foveal.Neighborhood((18, 24, 24)), (30, 48, 80)),
    "video-strided": (foveal.Neighborhood((18, 24, 24), stride=(2, 8, 8)), (30, 48, 80)),
}


def main() -> None:
    for name, arguments in PICTURES.items():
        encoded = io.BytesIO()
        foveal.plot(*arguments).savefig(encoded, format="png", dpi=130)
        # A palette keeps the files small.
        picture = Image.open(encoded).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
        picture.save(Path(__file__).parent / "pictures" / f"{name}.png", optimize=True)


if __name__ == "__main__":
    main()
