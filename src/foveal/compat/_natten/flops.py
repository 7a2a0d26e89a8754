"""Handles for fvcore's counter, which traces a model and counts a multiply-add as one operation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..._core.ops.operators import NAMESPACE
from ..._core.patterns import Neighborhood
from ..._core.patterns.slots import window
from ..._core.planning.scoring import EXTRA_KEY


def add_natten_handle(flop_ctr: Any) -> Any:
    """Teach a `FlopCountAnalysis` the two products of neighborhood attention, fused or not, and return it."""
    handles = {
        "attention_forward": _fused,
        "neighborhood_scores": _half,
        "neighborhood_apply": _half,
    }
    return flop_ctr.set_op_handle(**{f"{NAMESPACE}::{name}": handle for name, handle in handles.items()})


def get_flops(model: Any, input: Any, disable_warnings: bool = False) -> float:
    """The multiply-adds of `model(input)`."""
    if not hasattr(torch.jit, "trace"):
        raise ImportError(
            f"natten.flops.get_flops needs fvcore, which needs the TorchScript that PyTorch {torch.__version__} lacks:"
            " use torch.utils.flop_counter.FlopCounterMode"
        )
    try:
        from fvcore.nn import FlopCountAnalysis
    except ImportError as error:
        raise ImportError("natten.flops.get_flops needs fvcore: pip install fvcore") from error
    counter = add_natten_handle(FlopCountAnalysis(model, input))
    return counter.unsupported_ops_warnings(not disable_warnings).total()


def _shape(value: Any) -> list[int]:
    return value.type().sizes()


def _half(inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
    """Each has rows of slots on one side, and rows of channels on the other."""
    return math.prod(_shape(inputs[0])) * _shape(outputs[0])[-1]


def _fused(inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
    """Counts whole windows, as the unfused products do, and for any other pattern all keys."""
    query, value = _shape(inputs[0]), _shape(inputs[2])
    keys = math.prod(value[1:-2])
    if inputs[4].toIValue() == Neighborhood.__name__:
        pattern: Any = Neighborhood._from_numbers([number.toIValue() for number in inputs[5].node().inputs()])
        keys = math.prod(window(pattern, len(query) - 3))
    terms = dict(zip(inputs[9].toIValue().split(), inputs[3].node().inputs(), strict=True))
    keys += _shape(terms[EXTRA_KEY])[1] if EXTRA_KEY in terms else 0
    return math.prod(query[:-1]) * keys * (query[-1] + value[-1])
