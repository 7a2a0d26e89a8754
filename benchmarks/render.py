"""Write every figure of benchmarks/results into the pages that show it, and draw the charts."""

import json
import math
import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from foveal._bench import results
from foveal._bench.row import Row
from foveal._bench.rows import ROWS

ROOT = Path(__file__).resolve().parent.parent
RESULTS, CHART = ROOT / "benchmarks" / "results", ROOT / "docs" / "speed.svg"
TRADE_OFF = ROOT / "docs" / "pictures" / "adaptive.svg"
_SECTION = re.compile(r"(<!-- benchmarks/render\.py writes the ([a-z ]+)\. -->\n).*?(<!-- To here\. -->)", re.DOTALL)

_PASSES = "forward", "backward"
_PEERS = {
    "flash3": "FlashAttention 3",
    "flash4": "FlashAttention 4",
    "natten": "NATTEN",
    "flex": "FlexAttention",
    "cudnn": "cuDNN",
    "pytorch": "PyTorch",
}
"""By their names in a pass's `ms`."""
_LABELS = results.LABELS | _PEERS
_PACKAGES = {
    "torch": "PyTorch",
    "triton": "Triton",
    "cudnn": "cuDNN",
    "natten": "NATTEN",
} | {name: name for name in ("flash-attn-3", "fa3-fwd", "flash-attn-4")}
_COLOURS = {
    "foveal": "#d1495b",
    "flash3": "#6a4c93",
    "flash4": "#b79ced",
    "cudnn": "#30638e",
    "flex": "#9db4c0",
    "natten": "#edae49",
    "pytorch": "#5b8e7d",
}

_HEADLINE = {
    "dense": "Dense, {tokens} tokens",
    "causal": "Causal, {tokens} tokens",
    "short": "Dense, {tokens} tokens",
    "window": "Sliding window",
    "documents": "Long packed documents",
    "fine-tune": "Short packed documents",
    "blocks": "Block-sparse",
    "image": "{tokens} image, window {window}",
    "video": "{tokens} video, window {window}",
    "small": "{tokens} images, window {window}",
    "decode": "Decoding",
    "decode-ragged": "Decoding over ragged caches",
    "host": "A small call's host time (backward with its forward)",
}
_HEADLINE_ERRORS = {
    "normal": "Normal",
    "both means": "Keys and values with a large mean",
    "GPT-2": "GPT-2's activations",
    "GPT-2's worst head": "Its worst head",
}
_SUMMARY = {
    "Dense and causal": ("dense", "causal", "short", "dim64", "dim256", "wide"),
    "Other head dims, and few keys": ("dim96", "latent-prefill", "cross"),
    "Deterministic mode": ("deterministic",),
    "Dropout": ("dropout",),
    "float32": ("float32",),
    "Windows, documents, blocks, masks": ("window", "documents", "blocks", "cubes", "causal-mask"),
    "Images and video": ("image", "image-strided", "video", "video-strided", "video-extra", "small"),
    "Swin's windows and small maps": ("swin", "small-map", "last-stage"),
    "The same in float32": ("swin-float32", "small-map-float32", "last-stage-float32"),
    "A window beside class tokens, against dense": ("on-grid",),
    "8 bits, against bfloat16": ("8bit",),
    "8 bits, against a float8 kernel alone": ("8bit-kernel",),
    "A fifth of the blocks, against dense": ("adaptive", "adaptive-8bit"),
    "Softcap, tensor bias": ("causal-softcap", "dense-bias"),
    "Short packed sequences": ("fine-tune", "encoder"),
    "Decoding and chunks": ("decode", "decode-cache", "decode-one", "decode-graph", "decode-ragged", "chunk"),
    "Paged caches, beside contiguous ones": ("paged-16", "paged-1", "paged-prefill"),
    "A float8 cache, beside bfloat16": ("float8-cache",),
    "Forward with tangents, beside a plain one": ("jvp",),
    "Head dims above 256": ("latent-decode", "dim512"),
    "Scores and masks as functions": ("score-mod", "score-table", "predicate"),
    "A training step": ("model",),
    "A sparse product": ("sparse-matmul",),
    "Morphology": ("morph", "dilation", "dilation-cold"),
    "The tile examples": ("tile-matmul", "tile-attention", "tile-add"),
    "A neighborhood on a CPU": ("cpu",),
    "A padded batch on a CPU": ("cpu-varlen",),
}


def _recorded() -> list[results.Results]:
    """Per device, those with more rows first."""
    files = [results.load(path) for path in sorted(RESULTS.glob("*.json"))]
    return sorted(({name: rows[name] for name in ROWS if name in rows} for rows in files), key=len, reverse=True)


def _latest() -> results.Results:
    """Return each row's newest record on any device. Of one day's, that with the most contenders is taken."""
    records = [(name, row) for rows in _recorded() for name, row in rows.items()]
    return dict(sorted(records, key=lambda item: (item[1]["setting"].get("date", ""), len(_ms(item[1], "forward")))))


def _ms(row: dict[str, Any], which: str) -> dict[str, float]:
    return row[which]["ms"] if which in row else {}


def _table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *lines])


def _versions(setting: dict[str, str]) -> str:
    return ", ".join(f"{label} {setting[name]}" for name, label in _PACKAGES.items() if name in setting)


def _provenance(rows: results.Results) -> str:
    """Say with which packages, and when, these rows were recorded."""
    settings = [row["setting"] for row in rows.values()]
    versions = "; ".join(dict.fromkeys(map(_versions, settings)))
    dates = sorted(setting["date"] for setting in settings if "date" in setting)
    return f"{versions}. Recorded {' to '.join(dict.fromkeys(dates[:1] + dates[-1:]))}."


def _devices(rows: Iterable[dict[str, Any]]) -> list[str]:
    return sorted({row["setting"]["device"] for row in rows})


def _speed(row: dict[str, Any], peer: str) -> str:
    """Return foveal's speed over a peer's in each pass, with a loss in bold."""
    ratios = [ms[peer] / ms["foveal"] if peer in ms else None for which in _PASSES if (ms := _ms(row, which))]
    cells = ("-" if ratio is None else f"**{ratio:.2f}**" if ratio < 0.995 else f"{ratio:.2f}" for ratio in ratios)
    return " / ".join(cells) if any(ratios) else ""


def headline() -> str:
    """Return the README's table, which has a column for each peer that any of its rows was timed against."""
    latest = _latest()
    rows = {name: latest[name] for name in _HEADLINE if name in latest}
    peers = [peer for peer in _PEERS if any(_speed(row, peer) for row in rows.values())]
    devices, lines = _devices(rows.values()), []
    for name, row in rows.items():
        problem = ROWS[name]
        window = problem.window if "{window}" in _HEADLINE[name] else ()
        title = _HEADLINE[name].format(tokens="×".join(map(str, problem.tokens)), window="×".join(map(str, window)))
        place = f" ({row['setting']['device']})" if len(devices) > 1 else ""
        times = " / ".join(f"{ms['foveal']:#.3g}".rstrip(".") for which in _PASSES if (ms := _ms(row, which)))
        lines.append((title + place, times, *(_speed(row, peer) for peer in peers)))
    text = (
        f"Forward / backward in bfloat16 on an {' or '.join(devices)}. Under each peer is its time over foveal's, so "
        f"the bold figures are losses.\n\n{_table(('Problem', 'foveal, ms', *map(_PEERS.get, peers)), lines)}"
    )
    untimed = [label for peer, label in _PEERS.items() if peer not in peers]
    return text + (f"\nThese runs did not include {', '.join(untimed)}.\n" if untimed else "")


def _rows_in(folder: str) -> list[tuple[str, dict[str, Any]]]:
    return [item for path in sorted(RESULTS.glob(f"{folder}/*.json")) for item in results.load(path).items()]


def summary() -> str:
    """Return the manual's table: for each kind of row, the range of foveal's speed over the fastest peer's."""
    latest = _latest()
    kinds = {kind: [latest[name] for name in names if name in latest] for kind, names in _SUMMARY.items()}
    models, shapes = (_rows_in(folder) for folder in ("models", "sweep"))
    kinds["Whole models in transformers"] = [row for name, row in models if not name.startswith("wan-")]
    kinds["Other shapes"] = [row for _, row in shapes]
    for size in "large", "small":
        calls = [row for name, row in _rows_in("interfaces") if name.endswith(size)]
        kinds[f"Other interfaces and options, in {size} calls"] = calls
    lines = []
    for kind, rows in kinds.items():
        peers, ranges = set(), []
        for which in _PASSES:
            ratios = []
            for ms in (_ms(row, which) for row in rows):
                if peer := min(ms.keys() & _LABELS.keys() - {"copy"}, key=ms.get, default=None):
                    peers.add(_LABELS[peer])
                    ratios.append(ms[peer] / ms["foveal"])
            ends = (min(ratios), max(ratios)) if ratios else ()
            ranges.append(" to ".join(dict.fromkeys(f"{ratio:.2f}" for ratio in ends)))
        if peers:
            lines.append((kind, *ranges, ", ".join(sorted(peers))))
    devices = "; ".join(_devices(row for rows in kinds.values() for row in rows))
    table = _table(("Problems", "Forward", "Backward", "Fastest peers"), lines)
    return f"This is foveal's speed over that of the fastest peer that was timed ({devices}).\n\n{table}"


def _sweep(shapes: results.Results) -> str:
    def ratio(shape: dict[str, Any], which: str) -> float:
        return shape.get(which, {}).get("ratio") or math.inf

    def cell(shape: dict[str, Any], which: str) -> str:
        if ratio(shape, which) == math.inf:
            return "-"
        timed = shape[which]
        verdict = "" if timed["ratio"] >= timed["target"]["ratio"] else ", **short of the target**"
        return f"{timed['ms']['foveal']:#.3g} ms, {timed['ratio']:.2f}× {results.LABELS[timed['peer']]}{verdict}"

    ordered = sorted(shapes.items(), key=lambda item: min(ratio(item[1], which) for which in _PASSES))
    lines = ((name, *(cell(shape, which) for which in _PASSES)) for name, shape in ordered)
    table = _table(("Batch × tokens, heads, dim", "Forward", "Backward"), lines)
    (device,) = _devices(shapes.values())
    return f"## Other shapes on an {device}\n\n{_provenance(shapes)} The worst come first.\n\n{table}"


def _interfaces(rows: results.Results) -> str:
    def cell(name: str) -> str:
        timed = [rows[name][which] for which in _PASSES]
        ratios = (f"**{each['ratio']:.2f}**" if each["ratio"] < 0.9 else f"{each['ratio']:.2f}" for each in timed)
        peers = dict.fromkeys(results.LABELS[each["peer"]] for each in timed)
        times = " / ".join(f"{each['ms']['foveal']:#.3g}" for each in timed)
        return f"{times} ms, {' / '.join(ratios)}× {' / '.join(peers)}"

    for row in rows.values():
        row["setting"].pop("natten", None)  # It is the drop-in's.
    names = [name.removesuffix("-small") for name in rows if name.endswith("-small")]
    lines = ((rows[f"{n}-small"]["problem"].rsplit(", ", 4)[0], cell(f"{n}-small"), cell(f"{n}-large")) for n in names)
    table = _table(("Call", "Small", "Large"), lines)
    return f"## Interfaces and options on an {_devices(rows.values())[0]}\n\n{_provenance(rows)}\n\n{table}"


def _models(rows: results.Results) -> str:
    lines = ((f"`{name}`: {rows[name]['problem']}", ms, *rest) for name, _, ms, _, _, *rest in results.cells(rows))
    table = _table(("Row", "foveal, ms", *results.COLUMNS[5:]), lines)
    return f"## Whole models on an {_devices(rows.values())[0]}\n\n{_provenance(rows)}\n\n{table}"


def figures() -> str:
    """Return the full tables of times and costs."""
    recorded = _recorded()
    problems = ((name, str(row)) for name, row in ROWS.items() if any(name in rows for rows in recorded))
    sections = ["## Rows\n\n" + _table(("Row", "Problem; for attention, batch × tokens, heads, dim"), problems)]
    for rows in recorded:
        table = _table(results.COLUMNS, results.cells(rows))
        sections.append(f"## {_devices(rows.values())[0]}\n\n{_provenance(rows)}\n\n{table}")
    sections += [_models(results.load(path)) for path in sorted(RESULTS.glob("models/*.json"))]
    sections += [_interfaces(results.load(path)) for path in sorted(RESULTS.glob("interfaces/*.json"))]
    sections += [_sweep(results.load(path)) for path in sorted(RESULTS.glob("sweep/*.json"))]
    records = [json.loads(path.read_text(encoding="utf-8")) for path in sorted(RESULTS.glob("costs/*.json"))]
    costs = ((name, value, each["setting"]["device"]) for each in records for name, value in each["costs"].items())
    return "\n".join([*sections, "## Other costs\n\n" + _table(("Cost", "Measured", "On"), costs)])


def _accuracy_records(folder: str = "accuracy") -> list[dict[str, Any]]:
    """Return the records of errors, the newest last."""
    records = [json.loads(path.read_text(encoding="utf-8")) for path in sorted(RESULTS.glob(f"{folder}/*.json"))]
    return sorted(records, key=lambda record: record["setting"]["date"])


def _error_cells(record: dict[str, Any]) -> dict[str, dict[str, list[str]]]:
    """Return the query's and the key's error, by inputs and contender."""
    cases = {name: (by_name, "all heads") for name, by_name in record["errors"].items()}
    cases["GPT-2's worst head"] = record["errors"]["GPT-2"], "worst head"
    return {
        case: {name: [f"{error:.{2 if error < 10 else 0}f}" for error in each[over]] for name, each in by_name.items()}
        for case, (by_name, over) in cases.items()
    }


def _errors(record: dict[str, Any]) -> str:
    cases, setting = _error_cells(record), record["setting"]
    lines = ((case, *map(" / ".join, by_name.values())) for case, by_name in cases.items())
    title = f"Errors of the query's / key's gradient in bfloat16, in %. {setting['device']}, {_versions(setting)}."
    return f"{title}\n\n{_table(('Inputs', *cases['GPT-2']), lines)}"


def errors() -> str:
    return "\n".join(map(_errors, _accuracy_records()))


def headline_of_errors() -> str:
    record = _accuracy_records()[-1]
    cases = _error_cells(record)
    names = [name for name in cases["GPT-2"] if name != "portable"]
    lines = ((title, *(f"{cases[case][name][0]}%" for name in names)) for case, title in _HEADLINE_ERRORS.items())
    title = f"This is the error of the query's gradient in bfloat16 on an {record['setting']['device']}:"
    return f"{title}\n\n{_table(('Inputs', *names), lines)}"


def lossy_errors() -> str:
    """Return the errors in 8 bits. For a model they are the range over its layers."""
    record = _accuracy_records("lossy")[-1]

    def cell(errors: list[float]) -> str:
        return " to ".join(dict.fromkeys(f"{error:.1f}%" for error in (min(errors), max(errors))))

    lines = ((case, cell(each["foveal"]), cell(each["flash3"])) for case, each in record["8bit"].items())
    return _table(("Inputs", "foveal", "FlashAttention 3's float8"), lines)


def denoising_steps() -> str:
    rows, modes = dict(_rows_in("models")), ("dense", "8bit", "adaptive", "adaptive-8bit")
    lines = []
    for size in "480p", "720p":
        steps = [rows[f"wan-{size}-{mode}"]["forward"] for mode in modes]
        lines.append((size, f"{steps[0]['ms']['pytorch']:.0f} ms", *(f"{each['ratio']:.2f}×" for each in steps)))
    return _table(("81 frames at", "Stock", "Dense", "8 bits", "`Adaptive`", "Both"), lines)


def pages() -> dict[Path, str]:
    """Return each page with its marked sections filled in. A mark names the function that writes its section."""
    functions = headline, headline_of_errors, summary, figures, errors, lossy_errors, denoising_steps
    writers = {each.__name__: each for each in functions}

    def fill(section: re.Match[str]) -> str:
        return f"{section[1]}\n{writers[section[2].replace(' ', '_')]()}\n{section[3]}"

    names = "README.md", "docs/performance.md", "docs/lossy.md", "docs/diffusers.md", "benchmarks/README.md"
    paths = (ROOT / name for name in names)
    return {path: _SECTION.sub(fill, path.read_text(encoding="utf-8")) for path in paths}


def _save(figure: Any, path: Path) -> None:
    import matplotlib

    with matplotlib.rc_context({"svg.hashsalt": "foveal", "svg.fonttype": "none"}):
        figure.savefig(path, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))


def draw_trade_off() -> None:
    """Draw `Adaptive`'s error against its speed: the mean over the layers, and their range."""
    from matplotlib.figure import Figure

    record, figure = _accuracy_records("lossy")[-1], Figure(figsize=(6.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, colour, offset in ("keep", _COLOURS["foveal"], (-14, 7)), ("mass", _COLOURS["cudnn"], (4, -12)):
        points = {key.split()[1]: each for key, each in record["adaptive"].items() if key.startswith(name)}
        speeds, errors = ([each[field] for each in points.values()] for field in ("speed", "errors"))
        means = [statistics.mean(each) for each in errors]
        axes.plot(speeds, means, "o-", color=colour, label=name)
        axes.fill_between(speeds, list(map(min, errors)), list(map(max, errors)), color=colour, alpha=0.12, linewidth=0)
        for share, *place in zip(points, speeds, means, strict=True):
            axes.annotate(share, place, offset, textcoords="offset points", color=colour, fontsize=8)
    speed = f"speed over dense cuDNN, on an {record['setting']['device']}"
    axes.set(xlabel=speed, ylabel="error of the output, %", xlim=1, ylim=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    _save(figure, TRADE_OFF)


def draw_chart() -> None:
    from matplotlib.figure import Figure

    # An arithmetic rate says little of rows that are bound by memory.
    attention = (
        row for row in ROWS.values() if isinstance(row, Row) and row.clock == "gpu" and row.dtype.itemsize == 2
    )
    drawn = {row.name for row in attention if "copy" not in row.peers and not row.is_decoding}
    latest = _latest()
    rows = {name: latest[name] for name in ROWS if name in drawn and name in latest}
    figure = Figure(figsize=(9, 1.1 + 0.35 * len(rows)), layout="constrained")
    for axes, which in zip(figure.subplots(1, 2, sharex=True, sharey=True), _PASSES, strict=True):
        for place, row in enumerate(rows.values()):
            ms = row[which]["ms"]
            names = [name for name in _COLOURS if name in ms]
            height = 0.81 / max(len(names), 3)
            for rank, name in enumerate(names):
                rate = row[which]["useful_tflops"] * ms["foveal"] / ms[name]
                offset = (rank - (len(names) - 1) / 2) * height
                axes.barh(place + offset, rate, height, color=_COLOURS[name], label=_LABELS.get(name, name))
        axes.set(title=which.capitalize(), xlabel="useful TFLOP/s", yticks=range(len(rows)), yticklabels=list(rows))
        axes.set_ylim(len(rows) - 0.4, -0.6)
        axes.spines[["top", "right"]].set_visible(False)
    legend = {label: bar for bar, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend), frameon=False)
    figure.suptitle(f"{' or '.join(_devices(rows.values()))}, bfloat16")
    _save(figure, CHART)


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
    draw_chart()
    draw_trade_off()
