"""libdevice's mathematical functions for the interpreter, which has none."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import special
from triton.language.extra import libdevice
from triton.runtime import interpreter

from ..._runtime.triton_compat import numpy_dtype

_NAMESAKES = (
    "abs acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 expm1 floor fmod hypot"
    " isinf isnan ldexp lgamma log log10 log1p log2 nextafter pow rsqrt signbit sin sinh sqrt tan tanh trunc"
)
_FAST = "sin", "cos", "tan", "tanh", "log", "log2", "log10", "exp", "pow"
_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {name: getattr(torch, name) for name in _NAMESAKES.split()} | {
    **{f"fast_{name}f": getattr(torch, name) for name in _FAST},
    **{f"{name}_rn": getattr(torch, name) for name in ("add", "sub", "mul", "div", "sqrt", "rsqrt")},
    **{name: getattr(special, f"bessel_{name}") for name in ("j0", "j1", "y0", "y1")},
    **dict.fromkeys(("rint", "nearbyint"), torch.round),
    **dict.fromkeys(("finitef", "isfinited"), torch.isfinite),
    **dict.fromkeys(("exp10", "fast_exp10f"), lambda x: 10**x),
    **dict.fromkeys(("fma", "fma_rn"), lambda x, y, z: x * y + z),
    "cbrt": lambda x: (x.abs() ** (1 / 3)).copysign(x),
    "cospi": lambda x: (math.pi * x).cos(),
    "cyl_bessel_i0": special.i0,
    "cyl_bessel_i1": special.i1,
    "erfcx": special.erfcx,
    "fast_dividef": torch.div,
    "fdim": lambda x, y: (x - y).clamp(min=0),
    "normcdf": special.ndtr,
    "normcdfinv": special.ndtri,
    "round": lambda x: torch.where((x - x.trunc()).abs() == 0.5, x.trunc() + x.sign(), x.round()),
    "saturatef": lambda x: x.nan_to_num(0).clamp(0, 1),
    "sinpi": lambda x: (math.pi * x).sin(),
}


def replace(assign: Callable[[object, str, object], None]) -> None:
    for name, member in list(vars(libdevice).items()):
        if getattr(member, "__module__", None) == libdevice.__name__:
            assign(libdevice, name, functools.partial(_apply, name))


def _apply(name: str, *arguments: Any) -> Any:
    if name not in _FUNCTIONS:
        raise NotImplementedError(f"libdevice.{name} runs only on a GPU")
    tensors = [interpreter.interpreter_semantic.to_tensor(argument) for argument in arguments]
    dtype = tensors[0].dtype
    if dtype not in (tl.float32, tl.float64) and not (name == "abs" and dtype.is_int()):
        raise TypeError(f"libdevice.{name} takes float32 or float64, got {dtype}")
    result = _FUNCTIONS[name](*(torch.from_numpy(np.array(each.handle.data)) for each in tensors)).numpy()
    dtype = tl.int1 if result.dtype == np.bool_ else dtype
    handle = interpreter.TensorHandle(result.astype(numpy_dtype(dtype)), dtype)
    is_block = any(each.type.is_block() for each in tensors)
    return tl.tensor(handle, tl.block_type(dtype, list(result.shape)) if is_block else dtype)
