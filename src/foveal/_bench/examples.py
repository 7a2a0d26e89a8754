"""The kernels of examples/tile, so that the figures are those of the code that users read."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from .._errors import CommandError

_HERE = Path(__file__).resolve().parent
_FOLDERS = _HERE / "tile_examples", _HERE.parents[2] / "examples" / "tile"
"""In a wheel, and in a checkout."""


def tile_example(name: str) -> Callable[..., Tensor]:
    """The function `name` of the file `name.py`."""
    for folder in _FOLDERS:
        if (path := folder / f"{name}.py").is_file():
            spec = importlib.util.spec_from_file_location(f"tile_example_{name}", path)
            assert spec is not None
            assert spec.loader is not None
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return getattr(module, name)
    raise CommandError(f"the example {name}.py is in neither {_FOLDERS[0]} nor {_FOLDERS[1]}; reinstall foveal")
