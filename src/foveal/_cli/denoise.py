"""Non-local means as one neighborhood attention call.

Non-local means replaces each pixel by a mean of the pixels around it, each weighted by `exp(-scale * |q - k|² / 2)`,
where `q` and `k` are the patches at the two pixels. That exponent is `scale * (q·k - |k|² / 2 - |q|² / 2)`. Softmax
ignores the last term, which is the same for all keys, and the middle one joins the dot product as extra channels.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from .. import Neighborhood, attention, explain

PATCH = 5
WINDOW = 15
SCALE = 2.4
"""How sharply weights fall with the distance between patches, which is measured in units of the noise."""

_PATCH_FALLOFF = 1.3  # The standard deviation, in pixels, of the Gaussian that weighs a patch.


def denoise(noisy: Tensor, sigma: float, dtype: torch.dtype) -> Tensor:
    """Remove Gaussian noise of standard deviation `sigma` from a float32 `[height, width, channels]` image."""
    query, key, value, pattern = _operands(noisy, sigma, dtype)

    mean, lse = attention(query, key, value, pattern, scale=SCALE, return_lse=True)

    # A patch matches itself perfectly, noise included, whereas a true twin lies at |q - k|² = 2 and weighs
    # exp(-SCALE) times as much. `lse` tells what share of the mean each pixel gave itself; take back the excess.
    own_share = (SCALE * (query.float() * key.float()).sum(-1) - lse).exp()
    excess = (own_share * (1 - math.exp(-SCALE)))[..., None]
    mean = (mean - excess * value) / (1 - excess)
    return mean[0, :, :, 0, : noisy.shape[-1]] + 0.5


def backend_for(noisy: Tensor, sigma: float, dtype: torch.dtype) -> str:
    """The name of the backend that serves `denoise`."""
    return explain(*_operands(noisy, sigma, dtype), scale=SCALE, return_lse=True).backend


def _operands(noisy: Tensor, sigma: float, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor, Neighborhood]:
    pixels = noisy - 0.5  # Half precision is finest near zero.
    patches = _patches(pixels / sigma).to(dtype)

    # |k|² is far larger than the distances that matter, so a second channel holds what rounding drops from the first.
    offset = patches.float().square().sum(-1, keepdim=True) / -2
    high = offset.to(dtype)
    low = (offset - high).to(dtype)
    one = torch.ones_like(high)

    query = _as_head(torch.cat([patches, one, one], -1))
    key = _as_head(torch.cat([patches, high, low], -1))
    value = _as_head(pixels.to(dtype))
    return query, key, value, Neighborhood([min(WINDOW, size) for size in noisy.shape[:2]])


def _patches(image: Tensor) -> Tensor:
    """The patch at each pixel, `[height, width, features]`, weighted so that a sum of squares over it is a mean."""
    bell = torch.signal.windows.gaussian(PATCH, std=_PATCH_FALLOFF, device=image.device)
    weights = torch.outer(bell, bell) / (bell.sum() ** 2 * image.shape[-1])
    planes = functional.pad(image.permute(2, 0, 1), [PATCH // 2] * 4, mode="replicate")
    patches = planes.unfold(1, PATCH, 1).unfold(2, PATCH, 1) * weights.sqrt()
    return patches.permute(1, 2, 0, 3, 4).flatten(2)


def _as_head(features: Tensor) -> Tensor:
    """`[batch, height, width, heads, dim]`, with `dim` padded to the multiple of 8 that the `hopper` backend needs."""
    return functional.pad(features, [0, -features.shape[-1] % 8])[None, :, :, None].contiguous()
