"""ninetoothed, whose interface is that of `foveal.tile`."""

from __future__ import annotations

from types import ModuleType

from .. import tile


class Tensor(tile.Tensor):
    """`foveal.tile.Tensor`, with ninetoothed's rule for grids that differ.

    A kernel's first tensor sets the number of programs. A program past another tensor's grid finds all of that tensor's
    elements invalid, and the rest of a larger grid is not visited.
    """

    _sets_grid = True


def modules(release: tuple[int, ...] | None) -> dict[str, dict[str, object] | ModuleType]:
    names = {name: getattr(tile, name) for name in tile.__all__} | {"Tensor": Tensor}

    def holding(*wanted: str) -> dict[str, object]:
        return {name: names[name] for name in wanted}

    return {
        "": names,
        "build": holding("build"),
        "dtype": {name: value for name, value in names.items() if isinstance(value, str)},
        "eval": holding("eval", "subs"),
        "jit": holding("jit"),
        "make": holding("make"),
        "symbol": holding("Symbol", "block_size"),
        "tensor": holding("Tensor"),
        **{name: value for name, value in names.items() if isinstance(value, ModuleType)},
    }
