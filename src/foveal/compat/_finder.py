"""The import hook that stands in for a package and its metadata.

`foveal run` loads this file by its path as Python starts, so it imports neither foveal nor PyTorch.

A *layer* is the module `compat._<name>`. Its `modules(release)` maps the name of each module within the package, `""`
for the top, to the names that it holds, or to an existing module that serves as it is. A further top-level module of
the same distribution holds what the package's module of that name does.
"""

from __future__ import annotations

import copy
import functools
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

RELEASES = {
    "natten": ((0, 14, 6), (0, 17, 5), (0, 21, 7)),
    "blksprs": ((1, 4, 2), (2, 5, 0), (2, 6, 0)),
    "ninetoothed": ((0, 25, 0),),
    "morphottention": ((0, 2, 1),),
    "flash_attn": ((2, 6, 3), (2, 7, 4), (2, 8, 3), (3, 0, 0)),
}
"""The last release of each generation, oldest first."""
_APART = {("flash_attn", 3): ("flash_attn_3", "flash_attn_interface")}
"""Major versions that are distributions of their own, with their top-level modules. They install beside the others."""
_HUB = {"shi-labs/natten": "natten"}
"""The repositories from which the `kernels` package loads a replaced package. The layer's module `hub` serves it."""


def release_of(name: Any, version: Any) -> tuple[int, ...] | None:
    """The release that `version` stands for."""
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, got {name!r}")
    if name not in RELEASES:
        raise ValueError(f"foveal replaces {', '.join(RELEASES)}, but not {name!r}")
    if version is None:
        return None
    if not isinstance(version, str):
        raise TypeError(
            f"version must be None or a string such as '{_spelled(RELEASES[name][-1][:2])}', got {version!r}"
        )
    if re.fullmatch(r"[0-9]{1,4}(\.[0-9]{1,4}){0,2}", version):
        given = tuple(int(part) for part in version.split("."))
        for release in reversed(RELEASES[name]):
            if release[: len(given[:2])] == given[:2]:
                return given + release[len(given) :]
    known = ", ".join(_spelled(release[:2]) for release in RELEASES[name])
    raise ValueError(f"the version of {name} must be of generation {known}, got {version!r}")


def top_levels(name: str, release: tuple[int, ...] | None) -> tuple[str, ...]:
    """The top-level modules of a release. The first is a package, and has the name of their distribution."""
    return (name,) if release is None else _APART.get((name, release[0]), (name,))


def install(package: str, name: str, version: str | None) -> None:
    release = release_of(name, version)
    tops = top_levels(name, release)
    finder = installed(tops[0])
    if finder is None:
        for top in (top for top in tops if sys.modules.get(top) is not None):
            where = getattr(sys.modules[top], "__file__", None) or "an unknown place"
            named = [name] if version is None else [name, version]
            raise RuntimeError(
                f"{top} is already imported from {where}, so foveal cannot replace it: call "
                f"foveal.compat.install({', '.join(map(repr, named))}) before that import, or use "
                f"`foveal run --replace {'=='.join(named)}`"
            )
        sys.meta_path.insert(0, _Finder(package, name, release))
        if name in _HUB.values() and sys.modules.get("kernels") is not None:
            _serve_hub(sys.modules["kernels"])
    elif release is not None and release[:2] != finder.reported[:2]:
        raise RuntimeError(
            f"foveal already stands in for {name} {_spelled(finder.reported)} in this process, and cannot switch to "
            f"{version}"
        )
    elif finder.release is None:  # It counts if the package has not been imported yet.
        finder.release = release


def installed(name: str) -> Any:
    """The finder of this distribution, if any. That may come from another copy of this file."""
    return next((finder for finder in sys.meta_path if getattr(finder, "foveal_replaces", None) == name), None)


def _spelled(release: tuple[int, ...]) -> str:
    return ".".join(map(str, release))


def _serve_hub(kernels: ModuleType) -> None:
    """Wraps `kernels.get_kernel` and `has_kernel`, also in the modules that have imported them by name."""
    answers = {"get_kernel": lambda layer: importlib.import_module(f"{layer}.hub"), "has_kernel": lambda layer: True}
    for name, answer in answers.items():
        original = getattr(kernels, name, None)
        if original is None or hasattr(original, "foveal_serves"):
            continue
        served = _answering(original, answer)
        for module in list(sys.modules.values()):
            if issubclass(type(module), ModuleType):
                names = object.__getattribute__(module, "__dict__")  # `vars` would load a lazy module.
                names.update({alias: served for alias, value in list(names.items()) if value is original})


def _answering(original: Callable[..., Any], answer: Callable[[str], Any]) -> Callable[..., Any]:
    """A function that answers for the repositories of replaced packages, and leaves the others to `original`."""

    @functools.wraps(original)
    def served(repo_id: str, *args: Any, **kwargs: Any) -> Any:
        name = _HUB.get(str(repo_id).lower())
        finder = None if name is None else installed(name)
        return original(repo_id, *args, **kwargs) if finder is None else answer(finder.layer)

    vars(served)["foveal_serves"] = True
    return served


def _hub_spec(finder: Any) -> ModuleSpec | None:
    """The spec that the other finders have for `kernels`, with a loader that ends by calling `_serve_hub`."""
    for other in sys.meta_path[sys.meta_path.index(finder) + 1 :]:
        spec: Any = other.find_spec("kernels", None) if hasattr(other, "find_spec") else None
        if spec is not None:
            break
    else:
        return None
    if spec.loader is not None:
        loader, spec.loader = spec.loader, copy.copy(spec.loader)

        def exec_module(module: ModuleType) -> None:
            loader.exec_module(module)
            _serve_hub(module)

        spec.loader.exec_module = exec_module
    return spec


class _Finder:
    """Finds and loads one distribution."""

    def __init__(self, package: str, name: str, release: tuple[int, ...] | None) -> None:
        self.top_levels = top_levels(name, release)
        self.foveal_replaces = self.top_levels[0]
        self.reported = release or max(each for each in RELEASES[name] if top_levels(name, each) == self.top_levels)
        self.layer, self.release = f"{package}._{name}", release
        self._tables: dict[str, Mapping[str, Any] | ModuleType] = {}

    def _load_tables(self) -> None:
        try:
            found = importlib.import_module(self.layer).modules(self.release)
        except ModuleNotFoundError as error:
            raise ImportError(
                f"foveal stands in for {self.foveal_replaces} here, but {sys.executable} cannot import {error.name}; a "
                "program below `foveal run` gets the real package when FOVEAL_REPLACE is left out of its environment"
            ) from error
        tables = {top: found[top] for top in self.top_levels[1:]}
        tables |= {f"{self.foveal_replaces}.{path}".rstrip("."): table for path, table in found.items()}
        self._adopt({path: table for path, table in tables.items() if not isinstance(table, ModuleType)})
        self._tables = tables

    def _adopt(self, tables: Mapping[str, Mapping[str, Any]]) -> None:
        """Pickles name a class or function by its module, and must not depend on the private ones."""
        entries = [
            (path, name, value)
            for path, table in tables.items()
            for name, value in table.items()
            if isinstance(value, (type, FunctionType))
        ]
        for path, name, value in sorted(entries, key=lambda entry: entry[1] != entry[2].__name__):  # Aliases last.
            if f"{value.__module__}.".startswith(f"{self.layer}."):
                value.__module__, value.__name__, value.__qualname__ = path, name, name

    def _children(self, name: str) -> list[str]:
        return [path for path in self._tables if path.rpartition(".")[0] == name]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Python holds its global import lock meanwhile, so this imports nothing."""
        if name == "kernels" and self.foveal_replaces in _HUB.values():
            return _hub_spec(self)
        if name not in self.top_levels and name not in self._tables:
            return None
        loader: Any = self
        is_package = name == self.foveal_replaces or bool(self._children(name))
        spec = ModuleSpec(name, loader, origin=__file__, is_package=is_package)
        spec.has_location = True  # `inspect` takes the classes of a module without a file for built-in ones.
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        """Submodules are complete before the package is visible, and take no locks that another thread may hold."""
        if not self._tables:
            self._load_tables()
        for child in self._children(spec.name):
            table, child_spec = self._tables[child], self.find_spec(child)
            if isinstance(table, ModuleType):
                sys.modules[child] = table
            elif child not in sys.modules and child_spec is not None:
                module = importlib.util.module_from_spec(child_spec)
                self.exec_module(module)
                sys.modules[child] = module

    def exec_module(self, module: ModuleType) -> None:
        name, table = module.__name__, self._tables[module.__name__]
        if isinstance(table, ModuleType):
            sys.modules[name] = table
            return
        names = {child.rpartition(".")[2]: sys.modules[child] for child in self._children(name)} | dict(table)
        vars(module).update({"__all__": sorted(each for each in names if not each.startswith("_")), **names})
        if name in self.top_levels:
            vars(module)["__version__"] = _spelled(self.reported)

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        name = self.foveal_replaces
        wanted = re.sub(r"[-_.]+", "_", getattr(context, "name", None) or name).lower()
        if wanted != name or list(getattr(context, "path", sys.path)) != sys.path:
            return
        from importlib.metadata import Distribution
        from pathlib import Path

        files = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {_spelled(self.reported)}\n"
            "Summary: Served by foveal\n",
            "top_level.txt": "".join(f"{top}\n" for top in self.top_levels),
        }

        class Served(Distribution):
            def read_text(self, filename: str) -> str | None:
                return files.get(filename)

            def locate_file(self, path: str | os.PathLike[str]) -> Path:
                return Path(__file__).parent / path

        yield Served()
