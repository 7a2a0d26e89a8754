"""Acting on a module once the program imports it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def once_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    """Call `action` with this module: now if it has been imported, and otherwise at the end of its import."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, action))


@dataclass(eq=False)
class _Finder:
    name: str
    action: Callable[[ModuleType], None]

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        """Return the later finders' spec for this one module, with a loader that runs the action at its end."""
        if name == self.name:
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                if (spec := finder.find_spec(name, *where)) is not None:
                    spec.loader = _Loader(spec.loader, self.action)  # type: ignore[assignment]
                    return spec
        return None


@dataclass(eq=False)
class _Loader:
    loader: Any
    action: Callable[[ModuleType], None]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self.loader.exec_module(module)
        self.action(module)
