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


def _mochi(model: Any, arguments: Arguments, given: Grid | None) -> Grid:
    return arguments["hidden_states"].shape[2], *_image(model, arguments, given)


def _ltx(model: Any, arguments: Arguments, given: Grid | None) -> Grid:
    sizes = [arguments.get(name) for name in ("num_frames", "height", "width")]
    if sizes[0] is not None and sizes[1] is not None and sizes[2] is not None:
        return sizes[0], sizes[1], sizes[2]
    if given is None:
        raise ValueError("this call of the model has no num_frames, height and width; pass grid= to apply")
    return given


def _qwen_image(model: Any, arguments: Arguments, given: Grid | None) -> Grid:
    """Like the model, it takes the first batch entry's shapes for all."""
    shapes: Any = arguments.get("img_shapes")
    shapes = shapes[0] if isinstance(shapes, list) else shapes
    shapes = shapes if isinstance(shapes, list) else [shapes]
    if len(shapes) != 1 or shapes[0] is None or shapes[0][0] != 1:
        raise ValueError(f"a pattern needs img_shapes to list one image of one frame, got {shapes}")
    return shapes[0][1], shapes[0][2]


def _z_image(model: Any, arguments: Arguments, given: Grid | None) -> Grid:
    images, patch = arguments["x"], arguments.get("patch_size", 2)
    for image in images:
        if not isinstance(image, Tensor) or image.shape != images[0].shape or image.shape[1] != 1:
            raise ValueError("a pattern needs x to list images of one size and one frame, without reference images")
    return images[0].shape[2] // patch, images[0].shape[3] // patch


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
    image, row, column = (ids[0] if ids.ndim == 3 else ids)[:, :3].unflatten(0, grid).unbind(-1)
    fits = (image == image[0, 0]) & (row == row[:, :1]) & (column == column[:1])
    torch_compat.assert_async(fits.all(), "img_ids do not list one image of the grid that apply was given, row by row")


def _spanned_by(ids: Tensor) -> Grid:
    """A token's id starts with its image, row and column. Pipelines round ids to bfloat16, so some may repeat."""
    ids = (ids[0] if ids.ndim == 3 else ids)[:, :3].detach().cpu()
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
    """The tensors that `grid` reads."""
    timestep: tuple[str, int] = "timestep", 1
    """The argument that holds it, and its sign: 1 if it falls from step to step."""


def _unknown(model: Any, arguments: Arguments, given: Grid | None) -> Grid:
    raise ValueError(f"the grid of {type(model).__name__} is unknown; give its layers a PatternProcessor each")


OTHER = Family(r".*", _unknown, needs=())
"""Of any other model, whose layers can only be dense."""


_SELF_ATTENTION = r"(transformer_|vace_)?blocks\.\d+\.attn1"
_JOINT_ATTENTION = r"(single_)?transformer_blocks\.\d+\.attn2?"
_FLUX = Family(_JOINT_ATTENTION, _flux, "before", needs=("hidden_states", "img_ids"))
_HUNYUAN = Family(_JOINT_ATTENTION, _hunyuan_video, "after", masks_only_text=True)
_LTX, _WAN = Family(_SELF_ATTENTION, _ltx), Family(_SELF_ATTENTION, _wan)
_FAMILIES = {
    "ChromaTransformer2DModel": _FLUX,
    "ChronoEditTransformer3DModel": _WAN,
    "CogVideoXTransformer3DModel": Family(_SELF_ATTENTION, _cogvideox, "before"),
    "CosmosTransformer3DModel": _WAN,
    "DiTTransformer2DModel": Family(_SELF_ATTENTION, _image),
    "Flux2Transformer2DModel": _FLUX,
    "FluxTransformer2DModel": _FLUX,
    "HunyuanVideo15Transformer3DModel": _HUNYUAN,
    "HunyuanVideoTransformer3DModel": _HUNYUAN,
    "LTX2VideoTransformer3DModel": _LTX,
    "LTXVideoTransformer3DModel": _LTX,
    "MochiTransformer3DModel": Family(_SELF_ATTENTION, _mochi, "after"),
    "PixArtTransformer2DModel": Family(_SELF_ATTENTION, _image),
    "QwenImageTransformer2DModel": Family(_JOINT_ATTENTION, _qwen_image, "before", masks_only_text=True),
    "SD3Transformer2DModel": Family(_JOINT_ATTENTION, _image, "after"),
    "SkyReelsV2Transformer3DModel": _WAN,
    "WanAnimateTransformer3DModel": _WAN,
    "WanTransformer3DModel": _WAN,
    "WanVACETransformer3DModel": _WAN,
    "ZImageTransformer2DModel": Family(
        r"(noise_refiner|layers)\.\d+\.attention", _z_image, "after", True, (), ("t", -1)
    ),
}


def recognised(model: Module, is_dense: bool) -> tuple[Module, Family]:
    """The transformer, which `torch.compile`, PEFT and the like may have wrapped."""
    found = [
        (module, _FAMILIES[cls.__name__])
        for module in model.modules()
        for cls in type(module).__mro__
        if cls.__name__ in _FAMILIES and cls.__module__.startswith("diffusers.")
    ]
    if len(found) > 1:
        raise TypeError(f"model must be one transformer, but {type(model).__name__} holds {len(found)}")
    if not found and is_dense:
        return model, OTHER
    if not found:
        raise TypeError(
            f"model must be one of {', '.join(_FAMILIES)}, got {type(model).__name__}; "
            "any other takes pattern=None, or a PatternProcessor on each of its layers"
        )
    return found[0]


def named_modules(model: Module) -> dict[str, Any]:
    """By the names that they have without the wrappers that PyTorch puts around blocks."""
    wrappers = r"(_checkpoint_wrapped_module|_fsdp_wrapped_module|_orig_mod)\."
    return {re.sub(wrappers, "", name): module for name, module in model.named_modules()}


def layers_of(model: Module, family: Family) -> dict[str, Any]:
    modules = named_modules(model).items()
    return {name: each for name, each in modules if re.fullmatch(family.layers, name) and hasattr(each, "processor")}
