"""The `foveal` command. Each subcommand is a module with `configure(parser)` and `run(args)`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from .. import __version__
from .. import _bench as bench
from .._errors import CommandError
from . import demo, export, info, run

_COMMANDS = {
    "demo": (demo, "denoise a photograph with one attention call"),
    "info": (info, "show versions, devices and which backends work"),
    "bench": (bench, "time foveal beside the other attention kernels that are installed"),
    "export": (export, "write attention for one pattern and token shape as self-contained C"),
    "run": (run, "run a Python program with natten, blksprs, ninetoothed or morphottention replaced by foveal"),
}
_EXTRA = {"matplotlib": "Matplotlib", "PIL": "Pillow", "rich": "rich"}
"""The modules of `foveal[cli]`, which commands import only when they run."""

# What a shell reports for a process that SIGINT or SIGPIPE ended.
_INTERRUPTED, _BROKEN_PIPE = 130, 141


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="foveal", description="Fused attention for PyTorch over sequences, images and video.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"foveal {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, title="commands")
    for name, (module, summary) in _COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        module.configure(commands.add_parser(name, help=summary, description=description, allow_abbrev=False))
    return parser


def _run(args: argparse.Namespace) -> int:
    module, _ = _COMMANDS[args.command]
    try:
        return module.run(args)
    except ModuleNotFoundError as error:
        package = _EXTRA.get((error.name or "").partition(".")[0])
        if package is None:
            raise
        raise CommandError(f"{args.command} needs {package}: pip install 'foveal[cli]'") from error


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    try:
        status = _run(_parser().parse_args(argv))
        sys.stdout.flush()
        return status
    except CommandError as error:
        print("foveal: error:", *str(error).splitlines(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits.
        return _BROKEN_PIPE
