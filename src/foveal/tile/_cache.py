"""The folder of generated sources and tuning results. Nothing in it is ever run, and any entry can be made again."""

from __future__ import annotations

import atexit
import contextlib
import functools
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any


@functools.cache
def folder() -> Path:
    """The first choice that is this user's alone and can be written, or else one that lasts as long as the process."""
    for choice in _choices():
        with contextlib.suppress(OSError):
            if _claim(choice):
                return choice
    path, owner = tempfile.mkdtemp(prefix="foveal-"), os.getpid()
    atexit.register(lambda: shutil.rmtree(path, ignore_errors=True) if os.getpid() == owner else None)
    return Path(path)


def _choices() -> Iterator[Path]:
    if named := os.environ.get("FOVEAL_CACHE_DIR"):
        yield Path(named).absolute() / "tile"
    elif os.path.isabs(caches := os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")):
        yield Path(caches) / "foveal" / "tile"
    if hasattr(os, "geteuid"):
        yield Path(tempfile.gettempdir()) / f"foveal-{os.geteuid()}"


def _claim(path: Path) -> bool:
    path.mkdir(0o700, parents=True, exist_ok=True)
    if hasattr(os, "geteuid"):
        if path.lstat().st_uid != os.geteuid() or path.stat().st_uid != os.geteuid():
            return False
        if path.stat().st_mode & 0o077:
            path.chmod(0o700)
    return is_writable(path)


def is_writable(path: Path) -> bool:
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError:
        return False
    return True


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def write(name: str, content: str) -> Path:
    """Atomically, since many ranks start at once. A full disk costs only the entry."""
    path, data = folder() / name, content.encode()
    with contextlib.suppress(OSError):
        if path.read_bytes() == data:
            return path
    with contextlib.suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        handle, draft = tempfile.mkstemp(dir=path.parent, prefix=".draft-")
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(data)
            os.replace(draft, path)
        except OSError:
            os.unlink(draft)
    return path


def remember(key: str, value: Any) -> None:
    write(f"{key}.json", json.dumps(value))


def recall(key: str) -> Any:
    """None if there is no entry, or it is corrupt. The caller checks that the value makes sense."""
    try:
        return json.loads((folder() / f"{key}.json").read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
