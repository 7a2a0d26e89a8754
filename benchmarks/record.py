"""As `foveal bench --save`, but sooner, as rows compile side by side: `python benchmarks/record.py FOLDER [ROW...]`.

Up to 16 rows are on the GPU at once. If a peer fails, perhaps for lack of memory, its row is recorded without it, and
the exit status is 1.
"""

import functools
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from turns import Turn, in_turns

from foveal._bench import results
from foveal._bench.measure import measure
from foveal._bench.rows import ROWS, AnyRow


def record(folder: Path, row: AnyRow, turn: Turn) -> None:
    result = measure(row, lambda step: turn() if step.startswith("timing") else None)
    result["setting"] = results.setting(row.device)
    results.save(folder, row.name, result)
    for line in results.cells({row.name: result}):
        print(*line, sep=" | ", flush=True)
    if result["missing"]:
        raise RuntimeError(f"the row is recorded without some contenders: {result['missing']}")


def record_some(
    part: str, rows: Mapping[str, AnyRow], folder: str, *names: str, job: Callable[..., None] = record
) -> int | str:
    """Record another script's rows, or those that are named, in its `part` of the results."""
    if others := [name for name in names if name not in rows]:
        return f"there is no row {', '.join(others)}; the rows are {', '.join(rows)}"
    if not torch.cuda.is_available():
        print(f"PyTorch finds no GPU, so the {part} do not run.")
        return 0
    results.check_folder(Path(folder, part), {"cuda"})
    return in_turns(functools.partial(job, Path(folder, part)), [rows[name] for name in names or rows])


def main(folder: str, *names: str) -> int | str:
    runnable = [name for name, row in ROWS.items() if row.device == "cpu" or torch.cuda.is_available()]
    if others := [name for name in names if name not in runnable]:
        return f"cannot run {', '.join(others)}; the rows for this machine are {', '.join(runnable)}"
    results.check_folder(Path(folder), {ROWS[name].device for name in names or runnable})
    return in_turns(functools.partial(record, Path(folder)), [ROWS[name] for name in names or runnable])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
