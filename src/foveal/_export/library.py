"""From a launcher to its files, with the system's C compiler for `N.so`."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from .._errors import CompileError
from .files import Folder, write_files
from .header import header_of
from .model import Launcher, check_name
from .source import source_of


def _compiler() -> list[str]:
    program, *flags = shlex.split(os.environ.get("CC", "")) or ["cc"]
    found = shutil.which(program)
    if found is None:
        raise CompileError(f"building a library needs a C compiler, and {program!r} was not found; name one in CC")
    return [os.path.abspath(found), *flags]


def build_library(name: str, source: str) -> bytes:
    """The contents of `N.so`."""
    check_name(name)
    command = [*_compiler(), "-O1", "-shared", "-fPIC", f"{name}.c", "-o", f"{name}.so", "-ldl", "-lpthread"]
    with tempfile.TemporaryDirectory(prefix="foveal-") as folder:
        Path(folder, f"{name}.c").write_text(source)
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
        library = Path(folder, f"{name}.so")
        if result.returncode or not library.exists():
            raise CompileError(f"{shlex.join(command)} failed:\n{result.stderr[-2000:]}")
        return library.read_bytes()


def export(
    launcher: Launcher, folder: Folder, *, library: bool = False, others: Mapping[str, bytes] | None = None
) -> list[Path]:
    """Write `N.h`, `N.c`, with `library` also `N.so`, and `others` by their suffixes, as `write_files` does."""
    source = source_of(launcher)
    files = {".h": header_of(launcher).encode(), ".c": source.encode()}
    if library:
        files[".so"] = build_library(launcher.name, source)
    return write_files(folder, launcher.name, {**files, **(others or {})})
