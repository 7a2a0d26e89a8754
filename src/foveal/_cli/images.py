"""Reading a picture of any kind as grey or RGB values from 0 to 1."""

from __future__ import annotations

import warnings
from pathlib import Path

import matplotlib
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from .._errors import CommandError

LONGEST_SIDE = 1024
"""Larger pictures are scaled down, which keeps the demo to seconds on a CPU."""


def sample() -> Path:
    return Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")


def read(path: Path) -> tuple[NDArray[np.float32], list[str]]:
    """The upright `[height, width, 1 or 3]` pixels, and a notice for each change that a user might not expect."""
    notices: list[str] = []
    image = _decode(path)
    image = _from_deep(image, notices) if image.mode.startswith(("I", "F")) else _from_bytes(image)
    if max(image.size) > LONGEST_SIDE:
        notices.append(f"scaled down from {image.width}x{image.height}")
        width, height = (max(round(side * LONGEST_SIDE / max(image.size)), 1) for side in image.size)
        image = image.resize((width, height), Image.Resampling.LANCZOS, reducing_gap=3)
    pixels = np.asarray(image, dtype=np.float32) / (1 if image.mode == "F" else 255)
    return np.atleast_3d(pixels).clip(0, 1), notices


def _decode(path: Path) -> Image.Image:
    try:
        # Pillow warns of damaged metadata and of large pictures; it raises for those that it cannot or will not read.
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            image.load()
            return ImageOps.exif_transpose(image)
    except UnidentifiedImageError as error:
        raise CommandError(f"cannot read {path}: it is damaged, or not in an image format that Pillow knows") from error
    except Exception as error:  # Each of Pillow's decoders has its own way to fail.
        raise CommandError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def _from_bytes(image: Image.Image) -> Image.Image:
    """8-bit grey or RGB, with white behind anything transparent."""
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.mode in ("LA", "PA", "RGBA") or "transparency" in image.info:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


def _from_deep(image: Image.Image, notices: list[str]) -> Image.Image:
    """Float grey from integers of 16 or 32 bits or from floats, whose files do not say which value is white."""
    values = np.asarray(image).astype(np.float64)
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    black, white = 0, 1 if image.mode == "F" else 65535
    # Sensors of 12 bits or fewer fill so little of the range that the added noise would drown the picture.
    if low < high and not (black <= low and white / 16 < high <= white):
        notices.append(f"showing {low:g} as black and {high:g} as white")
        black, white = low, high
    values = np.nan_to_num(values, nan=black).clip(black, white)
    return Image.fromarray(((values - black) / (white - black)).astype(np.float32))
