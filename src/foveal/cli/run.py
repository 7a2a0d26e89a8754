"""`foveal run`: a Python program, and the Pythons that it starts, with packages replaced by foveal."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from pathlib import Path

from ..compat import _finder
from .errors import CommandError

_SITE = str(Path(_finder.__file__).parent / "_site")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --replace NAME[==VERSION] [--replace ...] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.add_argument(
        "--replace",
        action="append",
        required=True,
        metavar="NAME[==VERSION]",
        help=f"one of {', '.join(_finder.RELEASES)}; may be repeated",
    )
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")


def run(args: argparse.Namespace) -> int:
    requests = _by_name(os.environ.get("FOVEAL_REPLACE", "").split()) | _checked(args.replace)
    folders = [_SITE, *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"FOVEAL_REPLACE": " ".join(requests.values()), "PYTHONPATH": os.pathsep.join(folders)}
    command = [sys.executable, *_program(args)]
    if os.name != "posix":  # There, `execve` returns to the shell at once.
        return subprocess.run(command, env=environment, check=False).returncode
    os.execve(sys.executable, command, environment)


def _by_name(requests: list[str]) -> dict[str, str]:
    return {request.partition("==")[0]: request for request in requests}


def _checked(requests: list[str]) -> dict[str, str]:
    by_name = _by_name(requests)
    for request in requests:
        name, has_version, version = request.partition("==")
        try:
            _finder.release_of(name, version if has_version else None)
        except ValueError as error:
            raise CommandError(f"--replace takes NAME or NAME==VERSION: {error}") from None
        if by_name[name] != request:
            raise CommandError(f"--replace names both {request} and {by_name[name]}, but a process has one {name}")
    return by_name


def _program(args: argparse.Namespace) -> list[str]:
    if args.module:
        return ["-m", *args.module, *args.script]  # argparse cuts them apart at a `--`.
    words = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not words:
        raise CommandError("run needs a script, or -m and a module")
    if not os.path.exists(words[0]):
        raise CommandError(f"there is no script {words[0]}; for a command such as torchrun, give -m and its module")
    return ["--", *words]
