"""The models whose order of tokens is known."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ..._runtime import torch_compat

Grid = tuple[int, ...]
Arguments = dict[str, Any]


def _image(model: Any, arguments: Arguments, given: Grid | None) -> Grid:
    height, width = arguments["hidden_states"].shape[-2:]
    return height // model.config.patch_size, width // model.config.patch_size


def _wan(model: Any, arguments: Arguments, given: Grid | None) -> Grid:
    frames, height, width = arguments["hidden_states"].shape[-3:]
    patch = model.config.patch_size
    return frames // patch[0], height // patch[1], width // patch[2]


def _cogvideox(model: Any, arguments: Arguments, given: Grid | None) -> Grid:
    return arguments["hidden_states"].shape[1] // (model.config.patch_size_t or 1), *_image(model, arguments, given)


def _hunyuan_video(model: Any, arguments: Arguments, given: Grid | None) -> Grid:
    return arguments["hidden_states"].shape[2] // model.config.patch_size_t, *_image(model, arguments, given)


def _flux(model: Any, arguments: Arguments, given: Grid | None) -> Grid:
    """Its latents come flattened, so only the values of `img_ids` tell the grid."""
    latents = arguments["hidden_states"]
    if not torch.compiler.is_compiling() and not (latents.is_cuda and torch.cuda.is_current_stream_capturing()):
        return _spanned_by(arguments["img_ids"])
    if given is None:
        if not torch.compiler.is_compiling():
            raise ValueError("a CUDA graph cannot capture reading Flux's grid from img_ids; pass grid= to apply")
        reason = "foveal reads Flux's grid from the values of img_ids; pass grid= to apply to compile one graph"
        return torch.compiler.disable(_spanned_by, reason=reason)(arguments["img_ids"])
    if len(given) != 2 or latents.shape[1] != math.prod(given):
        raise ValueError(f"the model's image of {latents.shape[1]} tokens does not fit grid={given}")
    _assert_spanning(arguments["img_ids"], given)
    return given


def _assert_spanning(ids: Tensor, grid: Grid) -> None:
    """Checks on the device, since a grid of the same size, such as the transposed one, would otherwise pass."""
    image, row, column = (ids[0] if ids.ndim == 3 else ids).unflatten(0, grid).unbind(-1)
    fits = (image == image[0, 0]) & (row == row[:, :1]) & (column == column[:1])
    torch_compat.assert_async(fits.all(), "img_ids do not list one image of the grid that apply was given, row by row")


def _spanned_by(ids: Tensor) -> Grid:
    """Each token's id is its image, row and column. Pipelines round ids to bfloat16, so those past 256 may repeat."""
    ids = (ids[0] if ids.ndim == 3 else ids).detach().cpu()
    width = max(1, int((ids[:, 1] == ids[:1, 1]).sum()))
    rows, columns = ids[::width, 1], ids[:width, 2]
    rising = all(len(axis) < 2 or (axis[0] < axis[-1] and (axis.diff() >= 0).all()) for axis in (rows, columns))
    if not rising or not torch.equal(ids, torch.cartesian_prod(ids[:1, 0], rows, columns)):
        counts = [len(axis.unique()) for axis in ids.unbind(1)]
        raise ValueError(
            f"img_ids must list the tokens of one image row by row, but its {len(ids)} tokens lie in "
            f"{counts[0]} images, {counts[1]} rows and {counts[2]} columns"
        )
    return len(rows), len(columns)


class Family(NamedTuple):
    layers: str
    """Matches the names of the layers that attend over the grid."""
    grid: Callable[[Any, Arguments, Grid | None], Grid]
    """From the model, the arguments of its `forward`, and the grid that the user gave."""
    text: str | None = None
    masks_only_text: bool = False
    needs: tuple[str, ...] = ("hidden_states",)
    """The arguments that `grid` reads."""


_SELF_ATTENTION = r"(transformer_)?blocks\.\d+\.attn1"
_JOINT_ATTENTION = r"(single_)?transformer_blocks\.\d+\.attn2?"
_FAMILIES = {
    "CogVideoXTransformer3DModel": Family(_SELF_ATTENTION, _cogvideox, "before"),
    "DiTTransformer2DModel": Family(_SELF_ATTENTION, _image),
    "FluxTransformer2DModel": Family(_JOINT_ATTENTION, _flux, "before", needs=("hidden_states", "img_ids")),
    "HunyuanVideoTransformer3DModel": Family(_JOINT_ATTENTION, _hunyuan_video, "after", masks_only_text=True),
    "PixArtTransformer2DModel": Family(_SELF_ATTENTION, _image),
    "SD3Transformer2DModel": Family(_JOINT_ATTENTION, _image, "after"),
    "WanTransformer3DModel": Family(_SELF_ATTENTION, _wan),
}


def recognised(model: Module) -> tuple[Module, Family]:
    """The transformer, which `torch.compile`, PEFT and the like may have wrapped."""
    found = [
        (module, _FAMILIES[cls.__name__])
        for module in model.modules()
        for cls in type(module).__mro__
        if cls.__name__ in _FAMILIES and cls.__module__.startswith("diffusers.")
    ]
    if len(found) > 1:
        raise TypeError(f"model must be one transformer, but {type(model).__name__} holds {len(found)}")
    if not found:
        raise TypeError(
            f"model must be one of {', '.join(_FAMILIES)}, got {type(model).__name__}; "
            "give the layers of any other a PatternProcessor each"
        )
    return found[0]


def named_modules(model: Module) -> dict[str, Any]:
    """By the names that they have without the wrappers that PyTorch puts around blocks."""
    wrappers = r"(_checkpoint_wrapped_module|_fsdp_wrapped_module|_orig_mod)\."
    return {re.sub(wrappers, "", name): module for name, module in model.named_modules()}


def layers_of(model: Module, family: Family) -> dict[str, Any]:
    return {name: module for name, module in named_modules(model).items() if re.fullmatch(family.layers, name)}
