"""Measuring one row."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._functorch import config as compiler_config

from ...ops.explain import explain
from ..errors import CommandError
from .contenders import MAKERS, Attend, names_for, pytorch_call
from .reference import error_on_a_slice
from .rows import Row
from .timing import Run, race

_OURS = ("foveal", "portable")
_MOST_ERROR = {torch.bfloat16: 1e-2, torch.float32: 1e-5}
_FLOPS = {"forward": 4, "backward": 10}  # Per visible pair, head and dim.


def _checked(row: Row, name: str, inputs: list[Tensor]) -> Attend:
    attend = MAKERS[name](row)
    error = error_on_a_slice(row, attend, inputs)
    if not error <= _MOST_ERROR[row.dtype]:
        raise CommandError(f"{name} is wrong on row {row.name}: relative error {error:.2g} against float64")
    return attend


def _run(row: Row, which: str, name: str, attend: Attend, inputs: list[Tensor], grad: Tensor) -> Run:
    if row.clock == "host":
        if name == "pytorch":  # Its time must not include changing the layout.
            return functools.partial(pytorch_call(row), *(tensor.transpose(1, 2) for tensor in inputs))
        return functools.partial(attend, *inputs)
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    if which == "forward":
        return functools.partial(attend, *leaves)
    return functools.partial(torch.autograd.grad, attend(*leaves), leaves, grad, retain_graph=True)


@compiler_config.patch(donated_buffer=False)  # Or a compiled peer could run its backward only once.
def measure(row: Row, report: Callable[[str], None]) -> dict[str, Any]:
    """A peer that cannot run is left out with its reason; a failure of ours ends the benchmark."""
    torch.manual_seed(0)
    shape = row.batch, *row.tokens, row.heads, row.dim
    query, key, value, grad = (torch.randn(shape, device=row.device, dtype=row.dtype) for _ in range(4))
    inputs, contenders, missing = [query, key, value], {}, {}
    for name in names_for(row):
        report(f"checking {name}")
        try:
            contenders[name] = _checked(row, name, inputs)
        except Exception as error:
            if name in _OURS:
                raise
            missing[name] = str(error).strip().partition("\n")[0] or type(error).__name__
    explanation = explain(query, key, value, row.pattern)
    result: dict[str, Any] = {"problem": str(row), "backend": explanation.backend, "missing": missing}
    result["computed_per_wanted"] = round(explanation.computed_per_wanted, 3)
    for which, target in zip(row.passes, row.target, strict=True):
        report(f"timing {which}")
        runs = {name: _run(row, which, name, attend, inputs, grad) for name, attend in contenders.items()}
        ms = race(runs, row.clock)
        flops = _FLOPS[which] * row.batch * row.heads * row.dim * explanation.pairs_wanted
        result[which] = {
            "ms": {name: float(f"{time:.4g}") for name, time in ms.items()},
            "useful_tflops": float(f"{flops / ms['foveal'] / 1e9:.3g}"),
            "peer": row.peers[0],
            "ratio": round(ms[row.peers[0]] / ms["foveal"], 3) if row.peers[0] in ms else None,
            "target": {row.unit: round(target, 3)},
        }
    return result
