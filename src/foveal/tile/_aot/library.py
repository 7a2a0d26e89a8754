"""Writing a launcher's files, and the Python function that calls it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch.autograd.graph import increment_version

from ... import _export as export
from ..._errors import CompileError
from .. import _cache
from .._launcher import Launcher, Named
from .design import Design

Designs = Mapping[tuple[int, ...], Sequence[Design]]
"""Those that may serve each tuple of selectors."""

SUFFIXES = ".h", ".c", ".so"
SUMMARY = """\
A kernel in foveal's tile language. It serves any strides, and is fastest where the last stride is 1, and addresses,
the other strides and the last size are multiples of 16 bytes. It returns 1 for sizes that its arrangement forbids."""


def folder_of(output_dir: str | os.PathLike[str] | None) -> Path:
    """Absolute, as a lazy build may come after a change of directory."""
    if output_dir is None:
        raise ValueError("an export needs output_dir, an existing directory")
    if not isinstance(output_dir, (str, os.PathLike)):
        raise TypeError(f"output_dir must be a path, got {type(output_dir).__name__}")
    if not os.path.isdir(output_dir):
        error = NotADirectoryError if os.path.exists(output_dir) else FileNotFoundError
        raise error(f"output_dir must be an existing directory, got {os.fspath(output_dir)!r}")
    return Path(output_dir).resolve()


@contextlib.contextmanager
def turn(folder: Path, name: str) -> Iterator[None]:
    """Ranks that export under one name take turns, so that each loads what it wrote, and later ones can reuse it.

    Where locks do not work they merely repeat the work, because the files are written atomically.
    """
    import fcntl

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            file = stack.enter_context(open(_cache.folder() / f"{_cache.digest(str(folder), name)}.lock", "ab"))
            fcntl.flock(file, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # A child that was forked meanwhile shares the lock.
        yield


def _unavailable(name: str, error: Exception) -> Callable[..., None]:
    message = f"{name} was exported as C, but cannot be called from Python: {error}"

    def call(*arguments: Any) -> None:
        raise CompileError(message)

    return call


class _Loaded(Launcher):
    """`launch_N` in a built library. It takes the application's arguments, and then the selectors."""

    def __init__(self, exported: export.Exported, designs: Designs) -> None:
        super().__init__(exported.name)
        self._exported = exported
        self._changed = {
            selection: sorted({at for design in group for at in design.program.changed(design.constants)})
            for selection, group in designs.items()
        }

    def _ordered(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Sequence[Any]:
        if keywords:
            raise TypeError(f"{self.__name__} takes its arguments by position, got {', '.join(keywords)} by keyword")
        parameters, selectors, _ = self._exported.signature
        if len(arguments) != len(parameters) + len(selectors):
            raise TypeError(f"{self.__name__}({', '.join((*parameters, *selectors))}) got {len(arguments)} arguments")
        return *arguments[: len(parameters)], *map(export.encode_selector, arguments[len(parameters) :])

    def _written(self, given: Sequence[Any]) -> Sequence[int]:
        return self._changed.get(tuple(given[len(self._exported.signature.parameters) :]), ())

    def _operands(self, given: Sequence[Any]) -> tuple[Named, Sequence[int]]:
        parameters, selectors, _ = self._exported.signature
        plain = (each.item() if isinstance(each, np.generic) else each for each in given)
        return list(zip((*parameters, *selectors), plain, strict=True)), self._written(given)

    def _launch(self, given: Sequence[Any]) -> None:
        self._exported(*given)
        increment_version([given[at] for at in self._written(given)])


def loaded(folder: Path, name: str, designs: Designs) -> Callable[..., None]:
    try:
        return _Loaded(export.load(folder, name), designs)
    except OSError as error:  # Such as a library that a cross compiler made.
        return _unavailable(name, error)


def written(
    launcher: export.Launcher, folder: Path, others: Mapping[str, bytes], designs: Designs
) -> Callable[..., None]:
    """The sources are of use even where no library can be built."""
    try:
        export.export(launcher, folder, library=True, others=others)
    except CompileError as error:
        export.export(launcher, folder, others=others)
        return _unavailable(launcher.name, error)
    return loaded(folder, launcher.name, designs)


def make(design: Design, name: str, folder: Path, arch: str | None) -> Callable[..., None]:
    from .variants import variants_of

    export.check_writable(folder, name, SUFFIXES)
    variants = variants_of(design, export.architecture_of(arch))
    with turn(folder, name):
        launcher = export.Launcher(name, design.parameters, tuple(variants), summary=SUMMARY)
        return written(launcher, folder, {}, {(): [design]})
