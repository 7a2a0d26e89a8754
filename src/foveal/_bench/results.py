"""Results as JSON, one file per device, and as table cells."""

from __future__ import annotations

import datetime
import importlib.metadata
import json
import platform
import re
import tempfile
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from .._errors import CommandError

Results = dict[str, dict[str, Any]]
"""By row."""

LABELS = {
    "bmm": "bmm",
    "copy": "copy",
    "cublas": "cuBLAS",
    "cudnn": "cuDNN",
    "flash2": "PyTorch's FA2",
    "flash3": "FA3",
    "flash4": "FA4",
    "flex": "Flex",
    "natten": "NATTEN",
    "pytorch": "PyTorch",
}
COLUMNS = ("Row", "Pass", "foveal, ms", "TFLOP/s", "portable, ms", "Peers, ms", "Ratio", "Target", "Met")


def setting(device: str) -> dict[str, str]:
    """Where and with what a row was measured."""
    facts = {"date": datetime.date.today().isoformat(), "foveal": __version__, "torch": str(torch.__version__)}
    if device == "cpu":
        return {"device": f"{_processor()}, {torch.get_num_threads()} threads", **facts}
    facts["cudnn"] = str(torch.backends.cudnn.version())
    for package in ("triton", "natten", "flash-attn-3", "fa3-fwd", "flash-attn-4"):
        if found := next(iter(importlib.metadata.distributions(name=package)), None):
            facts[package] = found.version
    return {"device": torch.cuda.get_device_name(), **facts}


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", listing.read_text()) if listing.exists() else None
    return re.sub(r"\((R|TM)\)", "", named[1]) if named else platform.processor() or platform.machine()


def file_for(folder: Path, device: str) -> Path:
    return folder / (re.sub(r"\W+", "-", device).strip("-").lower() + ".json")


def load(path: Path) -> Results:
    try:
        results = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise CommandError(f"cannot read the earlier results in {path}: {error}") from error
    if not (isinstance(results, dict) and all(isinstance(row, dict) and "setting" in row for row in results.values())):
        raise CommandError(f"{path} does not hold benchmark results; move it, or save to another folder")
    return results


def check_folder(folder: Path, devices: set[str]) -> None:
    """Before anything is measured that could then not be saved."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise CommandError(f"cannot save to {folder}: {error.strerror}") from error
    for device in devices:
        load(file_for(folder, setting(device)["device"]))


def save(folder: Path, name: str, result: dict[str, Any]) -> None:
    """Replace one row, and keep the others."""
    path = file_for(folder, result["setting"]["device"])
    draft = path.with_suffix(".partial")
    draft.write_text(json.dumps(load(path) | {name: result}, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    draft.replace(path)


def entry(
    ms: dict[str, float], flops: float | None, peer: str | None, unit: str, target: float | None
) -> dict[str, Any]:
    """One pass of a row, from its times."""
    return {
        "ms": {name: float(f"{time:.4g}") for name, time in ms.items()},
        "useful_tflops": None if flops is None else float(f"{flops / ms['foveal'] / 1e9:.3g}"),
        "peer": peer,
        "ratio": round(ms[peer] / ms["foveal"], 3) if peer in ms else None,
        "target": {} if target is None else {unit: round(target, 3)},
    }


def cells(results: Results) -> list[tuple[str, ...]]:
    """One line per row and pass, under `COLUMNS`."""
    return [
        (name, which, *_figures(result[which]))
        for name, result in results.items()
        for which in result
        if which.endswith(("forward", "backward"))
    ]


def _figures(timed: dict[str, Any]) -> tuple[str, ...]:
    ms, ratio, target = timed["ms"], timed["ratio"], timed["target"]
    if not target:
        goal, met = "-", None
    elif "ms" in target:
        goal, met = f"{target['ms']:g} ms", ms["foveal"] <= target["ms"]
    else:
        goal, met = f"{target['ratio']:.2f}×", ratio and ratio >= target["ratio"]
    return (
        _figure(ms["foveal"]),
        _figure(timed["useful_tflops"]),
        _figure(ms.get("portable")),
        ", ".join(f"{LABELS[name]} {_figure(time)}" for name, time in ms.items() if name in LABELS),
        "-" if ratio is None else f"{ratio:.2f}×",
        goal,
        "-" if met is None else "yes" if met else "no",
    )


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}" if value >= 100 else f"{value:#.3g}"
