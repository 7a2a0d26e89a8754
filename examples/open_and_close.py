"""Open and close a speckled photograph with morphological attention.

    python examples/open_and_close.py

With its gates shut every score is 0, and at a low temperature dilation and erosion are then a window's maximum and
minimum. Opening, an erosion and then a dilation, removes bright specks. Closing is the reverse, and removes dark ones.
"""

import argparse
from pathlib import Path

import matplotlib
import torch
from matplotlib.figure import Figure
from matplotlib.image import imread
from torch import Tensor

import foveal


def morph(image: Tensor, aggregates: tuple[str, ...], size: int, tau: float) -> Tensor:
    """`image` is `[height, width, channels]`."""
    channels, x = image.shape[-1], image[None]
    w_phi, gate, w_v = image.new_zeros(channels, 1), image.new_zeros(1, 1), torch.eye(channels).to(image)
    for aggregate in aggregates:
        x = foveal.morphological_attention(
            x, w_phi, gate, gate, w_v, foveal.Neighborhood(size), aggregate=aggregate, tau=tau
        )
    return x[0]


def pictures(size: int, tau: float, device: str) -> dict[str, Tensor]:
    photograph = torch.tensor(imread(Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")))
    chance = torch.rand(300, 300, 1, generator=torch.Generator().manual_seed(0))
    speckled = (
        (photograph[50:350, 110:410] / 255).masked_fill(chance < 0.02, 0).masked_fill(chance > 0.98, 1).to(device)
    )
    opening, closing = ("erosion", "dilation"), ("dilation", "erosion")
    steps = {"opened": opening, "closed": closing, "opened, then closed": opening + closing}
    return {"speckled": speckled} | {name: morph(speckled, each, size, tau) for name, each in steps.items()}


def main(arguments: list[str] | None = None) -> dict[str, Tensor]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=3, help="of the square window")
    parser.add_argument("--tau", type=float, default=1e-3)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("-o", "--output", type=Path, default=Path("open-and-close.png"))
    options = parser.parse_args(arguments)
    try:
        images = pictures(options.size, options.tau, options.device)
    except ValueError as error:
        parser.error(str(error))
    figure = Figure(figsize=(12, 3.3), layout="constrained")
    for axes, (name, image) in zip(figure.subplots(1, len(images)), images.items(), strict=True):
        axes.imshow(image.clamp(0, 1).cpu())
        axes.set_title(name)
        axes.set_axis_off()
    figure.savefig(options.output)
    print(f"wrote {options.output}")
    return images


if __name__ == "__main__":
    main()
