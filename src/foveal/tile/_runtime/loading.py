"""Turning generated source into a function, and Triton's errors into ones that point at the user's source."""

from __future__ import annotations

import linecache
import traceback
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import NamedTuple

from .. import _cache
from .._lowering.functions import KernelError, Origin
from .._source.writer import Source


class Loaded(NamedTuple):
    source: Source
    path: Path
    function: FunctionType
    """Not yet decorated."""

    def error_at(self, line: int | None, cause: BaseException) -> KernelError:
        origins = self.source.origins
        origin: Origin = origins[line - 1] if line and line <= len(origins) else origins[0]
        return origin.error(f"{_message(cause)} (in {self.path}{f':{line}' if line else ''})")

    def compiler_error(self, error: Exception) -> KernelError:
        line = getattr(getattr(error, "node", None), "lineno", None)  # From the `def`, which follows the decorator.
        return self.error_at(line and line + self.function.__code__.co_firstlineno, error)

    def interpreter_error(self, error: Exception) -> KernelError:
        frames = (
            line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == str(self.path)
        )
        line = next(frames, None)
        return self.error_at(line, error)


def _message(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    text = getattr(error, "error_message", None) or f"{type(error).__name__}: {error}"
    return str(text).strip().partition("\n")[0]


def load(source: Source) -> Loaded:
    """From memory. The file is for people to read, so nothing that is found in the cache is ever run."""
    path = _cache.write(f"{source.name[:60]}_{_cache.digest(source.text)}.py", source.text)
    lines = source.text.splitlines(keepends=True)
    linecache.cache[str(path)] = len(source.text), None, lines, str(path)
    namespace = {"__name__": f"foveal_tile_{path.stem}", "triton": SimpleNamespace(jit=lambda function: function)}
    undecorated = source.text.replace("\nimport triton\n", "\n\n", 1)
    exec(compile(undecorated, str(path), "exec", dont_inherit=True), namespace)
    namespace.update(source.imports)
    function = namespace[source.name]
    assert isinstance(function, FunctionType)
    return Loaded(source, path, function)
