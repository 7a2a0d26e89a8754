"""Writing labelled images side by side."""

from __future__ import annotations

import io
import os
from pathlib import Path

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from .._errors import CommandError

_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".webp", ".pdf", ".svg")
_DPI = 100
_MARGIN, _TITLE, _SMALLEST_PANEL = 12, 40, 256  # Pixels.


def check_destination(path: Path, source: Path) -> None:
    """Raise unless `write` can write to `path` without harm to `source`. No file is changed."""
    try:
        exists = path.exists()
        if exists and not path.is_file():
            raise CommandError(f"cannot write {path}: it is {'a directory' if path.is_dir() else 'not a regular file'}")
        if exists and os.path.exists(source) and path.samefile(source):
            raise CommandError(f"cannot write {path}: it is the input image; name another file with -o")
        if path.suffix.lower() not in _SUFFIXES:
            raise CommandError(f"cannot write {path}: its name must end in one of {', '.join(_SUFFIXES)}")
        path.open("ab").close()
        if not exists:
            path.resolve().unlink()
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from error


def write(path: Path, panels: dict[str, NDArray[np.float32]]) -> None:
    """Write `[height, width, 1 or 3]` images of one size, each under its label."""
    encoded = io.BytesIO()
    with matplotlib.style.context("default"):
        _figure(panels).savefig(encoded, format=path.suffix[1:].lower())
    try:
        path.write_bytes(encoded.getvalue())
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from error


def _figure(panels: dict[str, NDArray[np.float32]]) -> Figure:
    """Laid out in whole pixels, because resampling would smooth the noise that is there to be seen."""
    shape = next(iter(panels.values())).shape[:2]
    zoom = -(-_SMALLEST_PANEL // max(shape))
    height, width = (side * zoom for side in shape)
    column = max(width, _SMALLEST_PANEL) + _MARGIN
    across, down = len(panels) * column + _MARGIN, _MARGIN + height + _TITLE
    figure = Figure(figsize=((across + 0.5) / _DPI, (down + 0.5) / _DPI), dpi=_DPI)
    for index, (label, pixels) in enumerate(panels.items()):
        middle = index * column + (column + _MARGIN) // 2
        rgb = np.broadcast_to(pixels.clip(0, 1), (*shape, 3)).repeat(zoom, 0).repeat(zoom, 1)
        figure.figimage((rgb * 255).round().astype(np.uint8), middle - width // 2, _MARGIN)
        figure.text(middle / across, 1 - _TITLE / 2 / down, label, ha="center", va="center", fontsize=14)
    return figure
