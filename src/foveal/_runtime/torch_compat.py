"""PyTorch's private names. No other module uses one, so a new release of PyTorch can only break this file."""

from __future__ import annotations

from typing import Any

import torch

_C: Any = torch._C

# The public spellings of these take several times as long, which shows in a small call. Builds without CUDA lack some.
current_device = getattr(_C, "_cuda_getDevice", None)
current_raw_stream = getattr(_C, "_cuda_getCurrentRawStream", None)
is_current_stream_capturing = getattr(_C, "_cuda_isCurrentStreamCapturing", None)
is_deterministic = _C._get_deterministic_algorithms
fp32_precision = _C._get_fp32_precision_getter
empty_strided_cuda = getattr(_C._dynamo.guards, "_empty_strided_cuda", None)
"""Inductor's way to the current GPU's allocator. No dispatch mode sees it, and deterministic mode does not fill it."""
