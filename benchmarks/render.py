"""Write the figures in docs/performance.md and docs/accuracy.md, and the README's chart, from benchmarks/results."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from foveal._bench import results
from foveal._bench.row import Row
from foveal._bench.rows import ROWS

ROOT = Path(__file__).resolve().parent.parent
RESULTS, CHART = ROOT / "benchmarks" / "results", ROOT / "docs" / "speed.svg"
START, END = "<!-- From here, benchmarks/render.py writes. -->\n", "<!-- To here. -->\n"

_PASSES = "forward", "backward"
_PACKAGES = {"torch": "PyTorch", "triton": "Triton", "cudnn": "cuDNN", "natten": "NATTEN"}
_COLOURS = {"foveal": "#d1495b", "cudnn": "#30638e", "flex": "#9db4c0", "natten": "#edae49", "pytorch": "#5b8e7d"}


def _recorded() -> list[results.Results]:
    """Per device, those with more rows first."""
    files = [results.load(path) for path in sorted(RESULTS.glob("*.json"))]
    return sorted(({name: rows[name] for name in ROWS if name in rows} for rows in files), key=len, reverse=True)


def _table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *lines])


def _versions(setting: dict[str, str]) -> str:
    return ", ".join(f"{label} {setting[name]}" for name, label in _PACKAGES.items() if name in setting)


def _sweep(shapes: results.Results) -> str:
    def cell(timed: dict[str, Any]) -> str:
        verdict = "" if timed["ratio"] >= timed["target"]["ratio"] else ", **short of the target**"
        return f"{timed['ms']['foveal']:#.3g} ms, {timed['ratio']:.2f}× {results.LABELS[timed['peer']]}{verdict}"

    setting = next(iter(shapes.values()))["setting"]
    ordered = sorted(shapes.items(), key=lambda item: min(item[1][which]["ratio"] for which in _PASSES))
    lines = ((name, *(cell(shape[which]) for which in _PASSES)) for name, shape in ordered)
    table = _table(("Batch × tokens, heads, dim", "Forward", "Backward"), lines)
    return f"## Other shapes on an {setting['device']}\n\n{_versions(setting)}. The worst come first.\n\n{table}"


def figures() -> str:
    recorded = _recorded()
    problems = ((name, str(row)) for name, row in ROWS.items() if any(name in rows for rows in recorded))
    sections = ["## Rows\n\n" + _table(("Row", "Problem; for attention, batch × tokens, heads, dim"), problems)]
    for rows in recorded:
        settings = [row["setting"] for row in rows.values()]
        versions = "; ".join(dict.fromkeys(map(_versions, settings)))
        sections.append(f"## {settings[0]['device']}\n\n{versions}.\n\n{_table(results.COLUMNS, results.cells(rows))}")
    sections += [_sweep(results.load(path)) for path in sorted(RESULTS.glob("sweep/*.json"))]
    records = [json.loads(path.read_text(encoding="utf-8")) for path in sorted(RESULTS.glob("costs/*.json"))]
    costs = ((name, value, each["setting"]["device"]) for each in records for name, value in each["costs"].items())
    return "\n".join([*sections, "## Other costs\n\n" + _table(("Cost", "Measured", "On"), costs)])


def _errors(record: dict[str, Any]) -> str:
    cases = {name: (by_name, "all heads") for name, by_name in record["errors"].items()}
    cases["GPT-2's worst head"] = record["errors"]["GPT-2"], "worst head"
    lines = (
        (
            name,
            *(" / ".join(f"{error:.{2 if error < 10 else 0}f}" for error in each[over]) for each in by_name.values()),
        )
        for name, (by_name, over) in cases.items()
    )
    setting = record["setting"]
    title = f"Errors of the query's / key's gradient in bfloat16, in %. {setting['device']}, {_versions(setting)}."
    return f"{title}\n\n{_table(('Inputs', *record['errors']['GPT-2']), lines)}"


def errors() -> str:
    files = sorted(RESULTS.glob("accuracy/*.json"))
    return "\n".join(_errors(json.loads(path.read_text(encoding="utf-8"))) for path in files)


def pages() -> dict[Path, str]:
    written = {}
    for name, text in (("performance.md", figures()), ("accuracy.md", errors())):
        before, rest = (ROOT / "docs" / name).read_text(encoding="utf-8").split(START)
        written[ROOT / "docs" / name] = f"{before}{START}\n{text}\n{END}{rest.split(END)[1]}"
    return written


def draw_chart() -> None:
    import matplotlib
    from matplotlib.figure import Figure

    # An arithmetic rate says little of rows that are bound by memory.
    attention = (row for row in ROWS.values() if isinstance(row, Row) and row.clock == "gpu")
    drawn = {row.name for row in attention if "copy" not in row.peers and not row.decoding_heads}
    rows = {name: row for name, row in _recorded()[0].items() if name in drawn}
    figure = Figure(figsize=(9, 1.1 + 0.35 * len(rows)), layout="constrained")
    for axes, which in zip(figure.subplots(1, 2, sharex=True, sharey=True), _PASSES, strict=True):
        for place, row in enumerate(rows.values()):
            ms = row[which]["ms"]
            names = [name for name in _COLOURS if name in ms]
            for rank, name in enumerate(names):
                rate = row[which]["useful_tflops"] * ms["foveal"] / ms[name]
                offset = (rank - (len(names) - 1) / 2) * 0.27
                axes.barh(place + offset, rate, 0.27, color=_COLOURS[name], label=results.LABELS.get(name, name))
        axes.set(title=which.capitalize(), xlabel="useful TFLOP/s", yticks=range(len(rows)), yticklabels=list(rows))
        axes.set_ylim(len(rows) - 0.4, -0.6)
        axes.spines[["top", "right"]].set_visible(False)
    legend = {label: bar for bar, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend), frameon=False)
    figure.suptitle(f"{next(iter(rows.values()))['setting']['device']}, bfloat16")
    with matplotlib.rc_context({"svg.hashsalt": "foveal", "svg.fonttype": "none"}):
        figure.savefig(CHART, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
    draw_chart()
