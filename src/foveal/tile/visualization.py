"""Pictures of arrangements. They need Matplotlib, which is imported when the first is drawn."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Iterable
from typing import IO, Any

from . import _inspection
from ._tensor import Tensor, _require_tensor

__all__ = ["visualize", "visualize_arrangement"]


def visualize(tensor: Tensor, color: Any = None, save_path: str | os.PathLike[str] | IO[bytes] | None = None) -> None:
    """Draw a tensor's levels as frames within frames. The dark, outermost frames are the programs.

    Where there is room, a cell shows its row-major position in the root. Invalid cells are crossed out.

    Args:
        tensor: of integer sizes, with at most two dimensions in each level and 65,536 cells in all.
        color: of the cells, in any form that Matplotlib takes.
        save_path: where to write the picture, in the format of its suffix. Without one, pyplot shows it.

    Raises:
        ValueError: the tensor cannot be drawn, or Matplotlib does not know `color`.
        ImportError: Matplotlib is not installed.
    """
    _require_tensor(tensor)
    _require_matplotlib("visualize")
    from ._pictures.levels import Drawing

    drawing = Drawing(tensor, color)
    if save_path is None:
        from matplotlib import pyplot

        drawing.draw(pyplot.figure(figsize=drawing.inches))
        pyplot.show()
    else:
        from matplotlib.figure import Figure

        drawing.draw(Figure(figsize=drawing.inches)).savefig(save_path, dpi=130)


def visualize_arrangement(arrangement: Callable[..., Any], tensors: Iterable[Any]) -> None:
    """Show the root tensors, with the elements that one program gets marked.

    The slider and the up and down keys choose the program, and a click on an element goes to the next program that gets
    it. Any interactive backend of Matplotlib serves; in a notebook that is `%matplotlib widget`.

    Args:
        arrangement, tensors: as for `make`, but with integers for all sizes, block sizes included.

    Raises:
        ValueError: a result depends on a symbol or is too large, or there is nothing to show.
        ImportError: Matplotlib is not installed.
    """
    results = _inspection.arrange(arrangement, tensors)
    _require_matplotlib("visualize_arrangement")
    from matplotlib import pyplot

    from ._pictures.viewer import Viewer

    Viewer(results)
    pyplot.show()


def _require_matplotlib(function: str) -> None:
    try:
        importlib.import_module("matplotlib")
    except ImportError as error:
        raise ImportError(f"{function} needs Matplotlib: pip install 'foveal[plot]'", name="matplotlib") from error
