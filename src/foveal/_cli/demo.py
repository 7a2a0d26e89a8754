"""`foveal demo`: add noise to a photograph, take it out again, and show both. The attention is in `denoise`."""

from __future__ import annotations

import argparse
import os
import time
from pathlib import Path

import torch
from torch import Tensor

from .denoise import PATCH, WINDOW, backend_for, denoise

SIGMA = 0.1
"""The standard deviation of the added noise, where white is 1."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "image", nargs="?", type=_path, metavar="IMAGE", help="a picture to add noise to (default: a sample photograph)"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=_path,
        default="foveal-demo.png",
        metavar="PATH",
        help="where to write the before/after picture (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    from . import comparison, images  # They need foveal[cli].

    source = args.image or images.sample()
    comparison.check_destination(args.output, source)
    pixels, notices = images.read(source)
    clean = torch.from_numpy(pixels)
    height, width, channels = clean.shape
    _report("image", f"{source.name}, {width}x{height}, {'grey' if channels == 1 else 'colour'}")
    for notice in notices:
        _report("notice", notice)
    _report("method", f"non-local means, {PATCH}x{PATCH} patches in a {WINDOW}x{WINDOW} neighborhood")

    noisy = add_noise(clean)
    denoised = _denoise_and_report(noisy)

    before, after = psnr(noisy, clean), psnr(denoised, clean)
    _report("PSNR", f"{before:.2f} dB noisy, {after:.2f} dB denoised")
    panels = {f"Noisy: {before:.1f} dB": noisy.numpy(), f"Denoised: {after:.1f} dB": denoised.numpy()}
    comparison.write(args.output, panels)
    _report("wrote", str(args.output))
    return 0


def add_noise(clean: Tensor) -> Tensor:
    return clean + SIGMA * torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))


def psnr(image: Tensor, clean: Tensor) -> float:
    """The peak signal-to-noise ratio, in dB, of an image as a screen shows it."""
    return -10 * (image.clamp(0, 1) - clean).square().mean().log10().item()


def _denoise_and_report(noisy: Tensor) -> Tensor:
    if torch.cuda.is_available():
        noisy, dtype, place = noisy.cuda(), torch.float16, torch.cuda.get_device_name()
    else:
        dtype, place = torch.float32, "the CPU"
    denoised, seconds = _timed(noisy, dtype)
    if noisy.is_cuda:
        denoised, warm = _timed(noisy, dtype)
        duration = f"{warm * 1e3:.1f} ms warm, {seconds:.1f} s for the first call, which compiles"
    else:
        duration = f"{seconds:.2f} s"
    # Asked afterwards, because a backend that fails to compile hands the call to the next one.
    _report("backend", f"{backend_for(noisy, SIGMA, dtype)}, {str(dtype).removeprefix('torch.')} on {place}")
    _report("time", duration)
    return denoised.cpu()


def _timed(noisy: Tensor, dtype: torch.dtype) -> tuple[Tensor, float]:
    start = time.perf_counter()
    denoised = denoise(noisy, SIGMA, dtype)
    if denoised.is_cuda:
        torch.cuda.synchronize()
    return denoised, time.perf_counter() - start


def _report(label: str, text: str) -> None:
    print(f"{label:<9}{text}", flush=True)


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # `make demo IMAGE=~/photo.jpg` arrives unexpanded from most shells.
