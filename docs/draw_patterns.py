"""Rewrite the pictures of patterns.md and recipes.md: `python docs/draw_patterns.py`."""

import io
from pathlib import Path

import torch
from matplotlib.figure import Figure
from PIL import Image

import foveal

# Each 4×4×4 cube of a 16×32×32 video keeps 24 of the 256: at random, but rather the near ones.
CUBES = torch.cartesian_prod(torch.arange(4.0), torch.arange(8.0), torch.arange(8.0))
SCORES = 4 * torch.rand(256, 256, generator=torch.Generator().manual_seed(0)) - torch.cdist(CUBES, CUBES)
DOCUMENTS = foveal.Packed(torch.tensor([0, 700, 790, 1500, 1900]))

PICTURES = {
    "window": (foveal.Window(20, 0), 64),
    "image": (foveal.Neighborhood(15), (28, 28), (13, 14)),
    "dilated": (foveal.Neighborhood(5, dilation=2), (24, 24), (2, 11)),
    "video": (foveal.Neighborhood((18, 24, 24)), (30, 48, 80)),
    "video-strided": (foveal.Neighborhood((18, 24, 24), stride=(2, 8, 8)), (30, 48, 80)),
    "swin": (foveal.Partition(7, 3), (28, 28), (5, 12)),
    "globe": (foveal.Neighborhood((7, 9), edge=("cut", "wrap")), (18, 36), (1, 34)),
    "documents": (DOCUMENTS & (foveal.Window(300, 0) | foveal.Prefix(40)), 2048, 1350),
    "cubes": (foveal.Blocks.from_indices(SCORES.topk(24).indices, (4, 4, 4)), (16, 32, 32), (9, 17, 14)),
}


def upsampler() -> Figure:
    """Draw the queries that have the same window as one of them, beside that window. `plot` takes only one shape."""
    mask = foveal.Neighborhood(5).to_dense((60, 60), (14, 14))[0, 0]
    window = mask[20 * 60 + 40]
    panels = {"Queries that share a window": (mask == window).all(1).view(60, 60), "Their keys": window.view(14, 14)}
    figure = Figure((7, 3.6), layout="constrained")
    for axes, (title, cells) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        axes.pcolormesh(cells, cmap="Blues", vmin=-0.1, vmax=1.2, edgecolors="white", linewidth=0.2)
        axes.set(title=title, aspect="equal", ylim=(len(cells), 0))
    return figure


def main() -> None:
    figures = {name: foveal.plot(*arguments) for name, arguments in PICTURES.items()} | {"upsampler": upsampler()}
    for name, figure in figures.items():
        encoded = io.BytesIO()
        figure.savefig(encoded, format="png", dpi=130)
        # A palette keeps the files small.
        picture = Image.open(encoded).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
        picture.save(Path(__file__).parent / "pictures" / f"{name}.png", optimize=True)


if __name__ == "__main__":
    main()
