"""What `kernels.get_kernel("shi-labs/natten")` gives. The Hub's build is 0.21, whichever generation is installed."""

from __future__ import annotations

import sys
from types import ModuleType

from .._finder import RELEASES
from . import newest

__version__ = ".".join(map(str, RELEASES["natten"][-1]))


def _fill() -> None:
    """Gives this module 0.21's names and submodules."""
    modules = {"": sys.modules[__name__]}
    for path, names in sorted(newest(is_named=True).items()):
        if path:
            parent, _, child = path.rpartition(".")
            modules[path] = ModuleType(f"{__name__}.{path}")
            setattr(modules[parent], child, modules[path])
        vars(modules[path]).update(names)
    for layer in vars(modules["modules"]).values():
        if isinstance(layer, type):
            layer.__module__ = __name__  # Where pickles find it.


_fill()
