"""Time foveal beside the peers that are installed."""

from __future__ import annotations

import argparse
import json
import traceback
from pathlib import Path

import torch

from .._errors import CommandError
from . import results
from .rows import ROWS, AnyRow


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)} (default: all that can run)")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="also record the rows there, one file per device")


def _chosen(names: list[str]) -> list[AnyRow]:
    for name in names:
        if name not in ROWS:
            raise CommandError(f"there is no row {name!r}; the rows are {', '.join(ROWS)}")
        if ROWS[name].device == "cuda" and not torch.cuda.is_available():
            raise CommandError(f"row {name!r} needs a GPU, and PyTorch finds none")
    runnable = (name for name, row in ROWS.items() if row.device == "cpu" or torch.cuda.is_available())
    return [ROWS[name] for name in dict.fromkeys(names or runnable)]


def run(args: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.table import Table

    from .measure import measure

    rows = _chosen(args.rows)
    if args.save:
        results.check_folder(args.save, {row.device for row in rows})
    progress = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    if not args.rows and len(rows) < len(ROWS):
        progress.print("PyTorch finds no GPU, so only the CPU's rows run.")
    measured: results.Results = {}
    for number, row in enumerate(rows, 1):
        label = f"[{number}/{len(rows)}] {row.name}"
        try:
            result = measure(row, lambda step, label=label: progress.print(f"{label}: {step}"))  # type: ignore[misc]
        except Exception as failure:  # The other rows still run.
            progress.print(f"{label}: {failure if isinstance(failure, CommandError) else traceback.format_exc()}")
            continue
        measured[row.name] = result | {"setting": results.setting(row.device)}
        for peer, reason in result["missing"].items():
            progress.print(f"{label}: {peer} is left out: {reason}")
        if args.save:
            results.save(args.save, row.name, measured[row.name])
    # A failure of `portable` is ours too.
    status = int(len(measured) < len(rows) or any("portable" in result["missing"] for result in measured.values()))
    if args.json:
        print(json.dumps(measured, indent=1))
        return status
    devices = dict.fromkeys(result["setting"]["device"] for result in measured.values())
    table = Table(*results.COLUMNS, title="; ".join(devices), caption="Ratio is a peer's time over ours.", box=None)
    for line in results.cells(measured):
        table.add_row(*line)
    Console(width=None if Console().is_terminal else 140).print(table)
    return status
