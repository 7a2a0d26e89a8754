"""Measuring one row."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._functorch import config as compiler_config

from ...backends import halves
from ...ops.explain import explain
from ...patterns import Neighborhood
from ..errors import CommandError
from .contenders import MAKERS, Attend, arranged, names_for, pytorch_call
from .operands import options, random_grad, random_inputs
from .reference import error_on_a_slice
from .rows import Row
from .timing import Run, race

_OURS = ("foveal", "portable")
_MOST_ERROR = {torch.bfloat16: 1e-2, torch.float32: 1e-5}
_FLOPS = {"forward": 4, "backward": 10}  # Per visible pair, head and dim.
_HALF_FLOPS = {"forward": 2, "backward": 4}


def _checked(row: Row, name: str, inputs: list[Tensor]) -> Attend:
    attend = MAKERS[name](row)
    error = error_on_a_slice(row, lambda *leaves: attend(*arranged(row, name, leaves)), inputs)
    if not error <= _MOST_ERROR[row.dtype]:
        raise CommandError(f"{name} is wrong on row {row.name}: relative error {error:.2g} against float64")
    return attend


def _run(row: Row, which: str, name: str, attend: Attend, inputs: list[Tensor], grad: Tensor) -> Run:
    if row.clock == "host":
        if name == "pytorch":  # Its time must not include changing the layout.
            return functools.partial(pytorch_call(row), *(tensor.transpose(1, 2) for tensor in inputs))
        return functools.partial(attend, *inputs)
    leaves = [tensor.detach().requires_grad_() for tensor in arranged(row, name, inputs)]
    if which == "forward":
        return functools.partial(attend, *leaves)
    return functools.partial(torch.autograd.grad, attend(*leaves), leaves, grad, retain_graph=True)


def _copy(which: str, inputs: list[Tensor], grad: Tensor) -> Run:
    """Reads and writes as many bytes as the pass must: its inputs and the output, or their gradients as well."""
    moved = grad.nbytes + sum(tensor.nbytes for tensor in inputs) * (1 if which == "forward" else 2)
    source = grad.new_empty(moved // (2 * grad.element_size())).normal_()
    return functools.partial(torch.empty_like(source).copy_, source)


def _describe(row: Row, inputs: list[Tensor]) -> tuple[dict[str, Any], int]:
    """Facts to record, and the visible pairs per batch entry and head."""
    queries = math.prod(row.tokens)
    if row.call != "attention":
        assert isinstance(row.pattern, Neighborhood)
        return {"backend": halves.backend_name(inputs[1], inputs[1], row.pattern)}, queries * math.prod(row.window)
    explanation = explain(inputs[0], inputs[1], inputs[2], row.pattern, **options(row, inputs[3:]))
    facts = {"backend": explanation.backend, "computed_per_wanted": round(explanation.computed_per_wanted, 3)}
    return facts, explanation.pairs_wanted + queries * row.extras


@compiler_config.patch(donated_buffer=False)  # Or a compiled peer could run its backward only once.
def measure(row: Row, report: Callable[[str], None]) -> dict[str, Any]:
    """A peer that cannot run is left out with its reason; a failure of ours ends the benchmark."""
    result: dict[str, Any] = {"problem": str(row), "missing": {}}
    for part in row.parts:
        result |= _measure_part(part, report, result["missing"])
    return result


def _measure_part(row: Row, report: Callable[[str], None], missing: dict[str, str]) -> dict[str, Any]:
    torch.manual_seed(0)
    inputs, grad, contenders = random_inputs(row), random_grad(row), {}
    for name in names_for(row):
        report(f"checking {name}")
        try:
            contenders[name] = _checked(row, name, inputs)
        except Exception as error:
            if name in _OURS:
                raise
            missing[name] = str(error).strip().partition("\n")[0] or type(error).__name__
    result, pairs = _describe(row, inputs)
    for which, target in zip(row.passes, row.target, strict=True):
        label, per_pair = (which, _FLOPS) if row.call == "attention" else (f"{row.call} {which}", _HALF_FLOPS)
        report(f"timing {label}")
        runs = {name: _run(row, which, name, attend, inputs, grad) for name, attend in contenders.items()}
        if "copy" in row.peers:
            runs["copy"] = _copy(which, inputs, grad)
        ms = race(runs, row.clock)
        flops = per_pair[which] * row.batch * row.heads * row.dim * pairs
        result[label] = {
            "ms": {name: float(f"{ms[name]:.4g}") for name in (*_OURS, *row.peers) if name in ms},
            "useful_tflops": float(f"{flops / ms['foveal'] / 1e9:.3g}"),
            "peer": row.peers[0],
            "ratio": round(ms[row.peers[0]] / ms["foveal"], 3) if row.peers[0] in ms else None,
            "target": {} if target is None else {row.unit: round(target, 3)},
        }
    return result
