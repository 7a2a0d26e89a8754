"""Writing an export's files without losing anyone's work.

Beside them lies a record, `.N.foveal`, of the digests of what was written. A file is replaced only if that vouches for
its present contents, so one that was there before or has been edited since stays.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from .model import check_name

_HEADING = "# What foveal's export wrote here, and may replace.\n"

Folder = str | os.PathLike[str]
_Record = set[tuple[str, str]]
"""Digests and suffixes."""


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()


def _refusal(path: Path, reason: str) -> FileExistsError:
    return FileExistsError(f"{path} {reason}, and is left as it is; move it, or export under another name")


def _contents(path: Path) -> bytes | None:
    """None if nothing is there."""
    if path.is_symlink():
        raise _refusal(path, "is a symbolic link")
    if path.exists() and not path.is_file():
        raise _refusal(path, "is not a regular file")
    return path.read_bytes() if path.exists() else None


def _record_path(folder: Folder, name: str) -> Path:
    check_name(name)
    if not Path(folder).is_dir():
        error = NotADirectoryError if Path(folder).exists() else FileNotFoundError
        raise error(f"the output directory must be an existing directory, got {str(folder)!r}")
    return Path(folder, f".{name}.foveal")


def _read_record(path: Path) -> _Record:
    contents = _contents(path)
    if contents is not None and not contents.startswith(_HEADING.encode()):
        raise _refusal(path, "was not written by foveal")
    return set(re.findall(r"^([0-9a-f]{64}) (\S+)$", (contents or b"").decode(errors="replace"), re.MULTILINE))


def _check(folder: Folder, name: str, suffix: str, record: _Record, wanted: bytes | None = None) -> bytes | None:
    """Returns what the file holds."""
    if not re.fullmatch(r"(\.\w+)+", suffix, re.ASCII):
        raise ValueError(f"a suffix must be like '.csv', got {suffix!r}")
    path = Path(folder, name + suffix)
    found = _contents(path)
    if found not in (None, wanted) and (_digest(found or b""), suffix) not in record:
        is_known = any(each == suffix for _, each in record)
        raise _refusal(path, "has changed since foveal wrote it" if is_known else "is not on record as foveal's")
    return found


@contextlib.contextmanager
def _locked(folder: Folder) -> Iterator[None]:
    """Against other processes that export there."""
    import fcntl

    handle = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems cannot lock a directory.
            fcntl.flock(handle, fcntl.LOCK_EX)
        yield
    finally:
        os.close(handle)


@contextlib.contextmanager
def _staged(path: Path, contents: bytes) -> Iterator[Path]:
    temporary = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with open(temporary, "xb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)


def _write_record(path: Path, record: _Record) -> None:
    lines = "".join(f"{digest} {suffix}\n" for digest, suffix in sorted(record))
    with _staged(path, (_HEADING + lines).encode()) as temporary:
        temporary.replace(path)


def check_writable(folder: Folder, name: str, suffixes: Iterable[str]) -> None:
    """Raise `FileExistsError` if one of these files is in the way. Call it before a long compilation."""
    path = _record_path(folder, name)
    with _locked(folder):
        record = _read_record(path)
        for suffix in suffixes:
            _check(folder, name, suffix, record)


def is_intact(folder: Folder, name: str, suffixes: Iterable[str]) -> bool:
    """Whether all these files are as one export left them."""
    path = _record_path(folder, name)
    with _locked(folder), contextlib.suppress(FileExistsError):
        record = _read_record(path)
        is_settled = len(record) == len({suffix for _, suffix in record})
        return is_settled and all(_check(folder, name, suffix, record) is not None for suffix in suffixes)
    return False


def write_files(folder: Folder, name: str, files: Mapping[str, bytes]) -> list[Path]:
    """Write `name + suffix` for each suffix, each atomically. If one of them is in the way, none is written.

    Untouched files of an earlier export that this one does not make are removed, as they would be stale.
    """
    path = _record_path(folder, name)
    with _locked(folder), contextlib.ExitStack() as stack:
        old, new = _read_record(path), {(_digest(contents), suffix) for suffix, contents in files.items()}
        changed = [suffix for suffix, wanted in files.items() if _check(folder, name, suffix, old, wanted) != wanted]
        staged = {each: stack.enter_context(_staged(Path(folder, name + each), files[each])) for each in changed}
        if changed or old != new:
            _write_record(path, old | new)  # Whichever files an interruption leaves are then on record.
            for suffix, temporary in staged.items():
                temporary.replace(Path(folder, name + suffix))
            for suffix in {suffix for _, suffix in old} - set(files):
                with contextlib.suppress(FileExistsError, ValueError):
                    if _check(folder, name, suffix, old) is not None:
                        Path(folder, name + suffix).unlink()
            _write_record(path, new)
    return [Path(folder, name + suffix) for suffix in files]
