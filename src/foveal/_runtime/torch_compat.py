"""PyTorch's private names. No other module uses one, so a new release of PyTorch can only break this file."""

from __future__ import annotations

import sys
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


def traced_operator() -> tuple[str, bool]:
    """Return the operator that Dynamo is handing to `__torch_function__`, and whether it has swapped the operands.

    The name is `operator`'s, such as "isub", or "" for a call of a function or method. Dynamo passes on neither fact,
    so they are read from its frames. It runs this function while it traces, and keeps the result as a constant.
    """
    from torch._dynamo.variables import BuiltinVariable

    handler = BuiltinVariable._handle_insert_op_in_graph.__code__
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code is not handler:
        frame = frame.f_back
    if frame is None:
        return "", False
    if "tmp" not in handler.co_varnames:  # Only the swap assigns this variable.
        raise NotImplementedError(
            f"PyTorch {torch.__version__} cannot compile an operator between a tensor and a sparse operand: "
            "call torch.matmul, torch.sub and so on, or upgrade foveal"
        )
    return frame.f_locals["self"].fn.__name__.strip("_"), "tmp" in frame.f_locals


traced_operator._dynamo_marked_constant = True  # type: ignore[attr-defined]  # The decorator would import Dynamo.
