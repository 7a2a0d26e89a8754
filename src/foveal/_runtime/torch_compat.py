"""PyTorch's private names. No other module uses one, so a new release of PyTorch can only break this file.

Most are aliases, which cost no Python call and which Dynamo traces as it does the originals.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._functorch import utils as _functorch_utils
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, _pytree

_C: Any = torch._C

# Devices and switches

# The public spellings of these take several times as long, which shows in a small call. Builds without CUDA lack some.
current_device = getattr(_C, "_cuda_getDevice", None)
current_raw_stream = getattr(_C, "_cuda_getCurrentRawStream", None)
is_current_stream_capturing = getattr(_C, "_cuda_isCurrentStreamCapturing", None)
is_deterministic = _C._get_deterministic_algorithms
fp32_precision = _C._get_fp32_precision_getter
empty_strided_cuda = getattr(_C._dynamo.guards, "_empty_strided_cuda", None)
"""Inductor's way to the current GPU's allocator. No dispatch mode sees it, and deterministic mode does not fill it."""
is_any_autocast_enabled = _C._is_any_autocast_enabled
disable_autocast = _C._DisableAutocast
"""A context that turns autocast off on every device."""

# Tensors

has_storage = _C._has_storage
is_zero_tensor = torch.Tensor._is_zerotensor
"""Whether it is one of autograd's tensors of zeros, which have no memory."""
any_requires_grad = _C._any_requires_grad
pytree = _pytree

# Modes, tracers and transforms

dispatch_mode_count = _C._len_torch_dispatch_stack
disable_dispatch_modes = _python_dispatch._disable_current_modes
is_jit_tracing = _C._is_tracing
are_transforms_active = _C._are_functorch_transforms_active
"""Whether the call runs under a `torch.func` transform."""

# Autograd

forward_ad_level: Callable[[], int] = functools.partial(getattr, forward_ad, "_current_level")
"""The innermost `dual_level`, or -1 outside forward mode."""
set_forward_ad_enabled = forward_ad._set_fwd_grad_enabled
SingleLevelFunction: Any = torch.autograd.function._SingleLevelFunction
"""An `autograd.Function` that records at the current level of `torch.func` only, as PyTorch's own operators do."""
allow_single_level_functions = _functorch_utils.enable_single_level_autograd_function


def strip_wrappers(function: Any) -> Callable[..., Any]:
    """Take PyTorch's Python wrappers off an `autograd.Function`'s backward, and return its `apply` without one.

    The first only chooses between `backward` and `vjp`. The second looks for `torch.func` and its tensors.
    """
    function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


# Operators


def redispatch_below_autograd(operator: Any, keys: Any, *arguments: Any) -> Any:
    """Go on from an operator's autograd kernel, which got the dispatch `keys`, to its next kernel."""
    # An autograd function turns both modes off, but the outer levels of `torch.func` have yet to see the call.
    with torch.enable_grad(), set_forward_ad_enabled(True), _C._AutoDispatchBelowAutograd():
        return operator.redispatch(keys & _C._after_autograd_keyset, *arguments)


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
