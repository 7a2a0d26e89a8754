"""Rewrite the pictures of morphology.md: `python docs/draw_morphology.py`."""

import runpy
from pathlib import Path

import torch
from matplotlib.figure import Figure

import foveal

DOCS = Path(__file__).parent


def aggregated(signal: torch.Tensor, gate: float, **options: object) -> torch.Tensor:
    """One channel, whose embedding says whether a token is high or low."""
    one = torch.ones(1, 1)
    x, window = signal.view(1, -1, 1), foveal.Neighborhood(15)
    return foveal.morphological_attention(x, 8 * one, gate * one, one, one, window, **options).flatten()


def main() -> None:
    noise = torch.randn(120, generator=torch.Generator().manual_seed(0))
    signal = torch.where((torch.arange(120) - 60).abs() < 22, 1.0, -1.0) + 0.15 * noise
    figure = Figure(figsize=(11, 3.3), layout="constrained")
    titles = {0: "Gates at 0: all 15 neighbours count alike", 8: "Gates above 0: only similar neighbours count"}
    for axes, (gate, title) in zip(figure.subplots(1, 2, sharey=True), titles.items(), strict=True):
        axes.plot(signal, ".", color="0.6", label="values")
        for aggregate, tau, style in (
            ("dilation", 0.2, "C3--"),
            ("dilation", 0.001, "C3"),
            ("softmax", 1, "k"),
            ("erosion", 0.001, "C0"),
            ("erosion", 0.2, "C0--"),
        ):
            label = aggregate if aggregate == "softmax" else f"{aggregate}, τ = {tau}"
            axes.plot(aggregated(signal, gate, aggregate=aggregate, tau=tau), style, label=label, linewidth=1.3)
        axes.set(title=title, xlabel="token")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(DOCS / "pictures/aggregates.png")
    runpy.run_path(str(DOCS.parent / "examples/open_and_close.py"))["main"](["-o", str(DOCS / "pictures/opening.jpg")])


if __name__ == "__main__":
    main()
