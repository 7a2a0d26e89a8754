"""Rewrite the pictures of tile.md: `python docs/draw_tiles.py`."""

import io
import runpy
from pathlib import Path

from matplotlib.font_manager import findfont
from PIL import Image, ImageDraw, ImageFont

from foveal.tile import Tensor
from foveal.tile.visualization import visualize

HERE = Path(__file__).resolve().parent
BLUE, GREEN, YELLOW = "#a9c8ee", "#a8dccf", "#fcdf9c"
FONT, CAPTION, GAP = ImageFont.truetype(findfont("DejaVu Sans Mono"), 15), 24, 22

Panel = tuple[str, Tensor, str]


def add() -> list[list[Panel]]:
    x = Tensor(shape=(10,))
    return [[("x", x, BLUE)], [("x.tile((4,))", x.tile((4,)), BLUE)]]


def rows() -> list[list[Panel]]:
    a = Tensor(shape=(4, 6))
    blocks = a.tile((2, 2))
    bands = blocks.tile((1, -1))
    return [[("a", a, BLUE), (".tile((2, 2))", blocks, BLUE), (".tile((1, -1))", bands, BLUE)]]


def matmul() -> list[list[Panel]]:
    a, b, out = Tensor(shape=(4, 6)), Tensor(shape=(6, 4)), Tensor(shape=(4, 4))
    a, b, out = runpy.run_path(str(HERE.parent / "examples/tile/matmul.py"))["arrangement"](a, b, out, 2, 2, 2)
    return [[("a: a row of blocks", a, BLUE), ("out", out, YELLOW)], [("b: a column of blocks", b, GREEN)]]


def conv2d() -> list[list[Panel]]:
    x = Tensor(shape=(3, 4))
    windows = x.tile((2, 2), strides=(1, 1))
    matrix = windows.ravel().flatten(end_dim=2).flatten(start_dim=1)
    steps = ("x", x), (".tile((2, 2), strides=(1, 1))", windows), ("raveled and flattened", matrix)
    return [[(caption, tensor, BLUE) for caption, tensor in steps]]


def attention() -> list[list[Panel]]:
    q, k = Tensor(shape=(4, 3)).tile((2, -1)), Tensor(shape=(5, 3)).tile((2, -1))
    k = k.tile((-1, 1)).expand((q.shape[0], -1))
    k.dtype = k.dtype.squeeze(1)
    return [[("q and out", q, BLUE), ("k and v: every block, for each program", k, GREEN)]]


def captioned(caption: str, tensor: Tensor, color: str) -> Image.Image:
    encoded = io.BytesIO()
    visualize(tensor, color, encoded)
    picture = Image.open(encoded)
    panel = Image.new("RGB", (max(picture.width, int(FONT.getlength(caption)) + 12), picture.height + CAPTION), "white")
    panel.paste(picture, (0, CAPTION))
    ImageDraw.Draw(panel).text((5, 4), caption, "#1f2937", FONT)
    return panel


def joined(parts: list[Image.Image], axis: int) -> Image.Image:
    """Side by side along axis 0, or one above the other along axis 1."""
    step = 1 if axis == 0 else -1
    along, across = sum(part.size[axis] + GAP for part in parts) - GAP, max(part.size[1 - axis] for part in parts)
    whole, at = Image.new("RGB", (along, across)[::step], "white"), 0
    for part in parts:
        whole.paste(part, (at, 0)[::step])
        at += part.size[axis] + GAP
    return whole


def main() -> None:
    for lines in add, rows, matmul, conv2d, attention:
        picture = joined([joined([captioned(*panel) for panel in line], 0) for line in lines()], 1)
        # A palette keeps the files small.
        picture = picture.quantize(64, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
        picture.save(HERE / "pictures" / f"tile-{lines.__name__}.png", optimize=True)


if __name__ == "__main__":
    main()
