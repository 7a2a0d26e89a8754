"""Write attention's forward pass as C."""

from __future__ import annotations

import argparse
import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import torch

from ... import _export as export
from ..._core.patterns.base import PACKAGE
from ..._errors import CommandError, CompileError
from .attention import attention_launcher
from .parsing import parse_pattern
from .request import Request

_DTYPES = "bfloat16", "float16", "float32"


def _count(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,17}", text):
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def _tokens(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9][0-9]{0,17}(x[1-9][0-9]{0,17}){0,2}", text):
        raise argparse.ArgumentTypeError(f"must be one to three positive sizes, as in 4096 or 56x56, got {text!r}")
    return tuple(map(int, text.split("x")))


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", metavar="NAME", help="writes NAME.c and NAME.h, which declares launch_NAME")
    add("--tokens", type=_tokens, required=True, metavar="SHAPE", help="such as 4096, 56x56 or 8x32x32")
    add("--heads", type=_count, required=True, metavar="N", help="of the query")
    add("--dim", type=_count, required=True, metavar="N", help="the head dim of query and key")
    add("--pattern", default="None", help="such as 'Causal()' or 'Neighborhood((7, 7))' (default: every key)")
    add("--kv-heads", type=_count, metavar="N", help="of key and value (default: --heads)")
    add("--value-dim", type=_count, metavar="N", help="the head dim of value and output (default: --dim)")
    add("--dtype", choices=_DTYPES, default=_DTYPES[0], help="(default: %(default)s)")
    add("--scale", type=float, metavar="X", help="of the logits (default: dim ** -0.5)")
    add("--arch", help="such as sm_90, which then needs no GPU (default: the current GPU's)")
    add("--output-dir", type=Path, default=Path(), metavar="FOLDER", help="an existing one (default: the current one)")


def _run_without_interpreter(args: argparse.Namespace) -> int:
    """In a new process, since Triton settles on its interpreter as it is imported."""
    values = vars(args) | {"tokens": "x".join(map(str, args.tokens)), "command": None, "name": None}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value is not None]
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-m", PACKAGE, "export", args.name, *flags]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    sys.stdout.write(result.stdout)
    sys.stderr.write(result.stderr)
    return result.returncode


def _request(args: argparse.Namespace) -> Request:
    return Request(
        parse_pattern(args.pattern),
        args.tokens,
        args.heads,
        args.kv_heads or args.heads,
        args.dim,
        args.value_dim or args.dim,
        getattr(torch, args.dtype),
        args.scale,
        export.architecture_of(args.arch),
    )


def run(args: argparse.Namespace) -> int:
    try:
        export.check_writable(args.output_dir, args.name, (".h", ".c"))
        request = _request(args)
        request.check()
    except (ValueError, TypeError, OSError) as error:
        raise CommandError(str(error)) from error
    if importlib.util.find_spec("triton") is None:
        raise CommandError("export needs Triton, which PyTorch's GPU builds bring: pip install triton")
    if os.environ.get("TRITON_INTERPRET", "0") not in ("", "0"):
        return _run_without_interpreter(args)
    try:
        launcher = attention_launcher(args.name, request)
        paths = export.export(launcher, args.output_dir)
    except (ValueError, CompileError, OSError) as error:
        raise CommandError(str(error)) from error
    print(launcher.summary, f"Wrote {' and '.join(map(str, paths))}.", sep="\n")
    return 0
