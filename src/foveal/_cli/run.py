"""`foveal run`: a Python program, and the Pythons that it starts, with packages replaced by foveal."""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

from .._errors import CommandError
from ..compat import _finder

_SITE = str(Path(_finder.__file__).parent / "_site")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --replace NAME[==VERSION] [--replace ...] (SCRIPT | -m MODULE | COMMAND) [ARGS ...]"
    parser.add_argument(
        "--replace",
        action="append",
        required=True,
        metavar="NAME[==VERSION]",
        help=f"one of {', '.join(_finder.RELEASES)}; may be repeated",
    )
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a Python script or a command, and its arguments")


def run(args: argparse.Namespace) -> int:
    inherited = {_distribution(request): request for request in os.environ.get("FOVEAL_REPLACE", "").split()}
    requests = inherited | _checked(args.replace)
    folders = [_SITE, *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"FOVEAL_REPLACE": " ".join(requests.values()), "PYTHONPATH": os.pathsep.join(folders)}
    command = _command(args)
    try:
        if os.name != "posix":  # There, `execve` returns to the shell at once.
            return subprocess.run(command, env=environment, check=False).returncode
        with _default_signals():
            os.execve(command[0], command, environment)
    except OSError as error:
        raise CommandError(f"cannot run {command[0]}: {error.strerror}") from error


@contextlib.contextmanager
def _default_signals() -> Iterator[None]:
    """Python ignores these two, which a command would inherit: its pipelines would then not end with their reader."""
    before = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGPIPE, signal.SIGXFSZ)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _distribution(request: str) -> str:
    """The name of the distribution that a request replaces."""
    name, has_version, version = request.partition("==")
    try:
        return _finder.top_levels(name, _finder.release_of(name, version if has_version else None))[0]
    except ValueError as error:
        raise CommandError(f"--replace takes NAME or NAME==VERSION: {error}") from None


def _checked(requests: list[str]) -> dict[str, str]:
    by_name: dict[str, str] = {}
    for request in requests:
        name = _distribution(request)
        if by_name.setdefault(name, request) != request:
            raise CommandError(f"--replace names both {by_name[name]} and {request}, but a process has one {name}")
    return by_name


def _command(args: argparse.Namespace) -> list[str]:
    if args.module:
        return [sys.executable, "-m", *args.module, *args.script]  # argparse cuts them apart at a `--`.
    words = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not words:
        raise CommandError("run needs a script, a command, or -m and a module")
    if words[0].endswith(".sh"):
        raise CommandError(f"{words[0]} is no Python script; name its shell first, as in: bash {words[0]}")
    if os.path.exists(words[0]) and (words[0].endswith(".py") or not _is_program(words[0])):
        return [sys.executable, "--", *words]
    if (found := shutil.which(words[0])) is None:
        raise CommandError(f"there is no script or command {words[0]}")
    return [found, *words[1:]]


def _is_program(path: str) -> bool:
    """Whether it runs by itself, as a binary or by its first line. Files on some disks all count as executable."""
    if os.path.isdir(path) or shutil.which(path) is None:
        return False
    with open(path, "rb") as file:
        start = file.read(64)
    return start.startswith(b"#!") or (b"\0" in start and not zipfile.is_zipfile(path))
