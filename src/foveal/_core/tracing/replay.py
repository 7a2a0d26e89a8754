"""`Replay`: a function that cannot be lowered, as the operators that it called. `torch.vmap` maps them over the pairs.

Like a `Program` it is stored as text, and so keeps the Python values that the function had when it was called.
"""

from __future__ import annotations

import base64
import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .recording import Call, Traced
from .torch_compat import operator_name

PREFIX = "replay:"
_NAMED = torch.dtype, torch.layout, torch.memory_format


@dataclass(frozen=True)
class Replay:
    text: str
    obstacle: str = field(compare=False)
    """What kept it from being lowered."""
    calls: list[Any] = field(compare=False)
    """The last gives the result."""

    def check_tensors(self, tensors: Sequence[Any]) -> None:
        """Do nothing, since the operators check their own arguments."""

    def __call__(self, arguments: Sequence[Tensor], tensors: Sequence[Tensor]) -> Tensor:
        """Return the result for one pair."""
        results: list[Any] = []

        def read(item: Any) -> Any:
            if not isinstance(item, dict):
                return [read(each) for each in item] if isinstance(item, list) else item
            if "complex" in item:
                return complex(*item["complex"])
            if "torch" in item:
                return getattr(torch, item["torch"])
            return results[item["call"]] if "call" in item else arguments[0].device

        for name, given, options, output in self.calls:
            if name in ("argument", "tensor"):
                results.append((arguments if name == "argument" else tensors)[output])
                continue
            if name == "subscript":
                results.append(read(given[0])[tuple(read(given[1:]))])
                continue
            name = "aten.reshape.default" if name == "aten.view.default" else name  # Strides differ from the trace's.
            options = {key: read(item) for key, item in options.items()}
            result = functools.reduce(getattr, name.split("."), torch.ops)(*read(given), **options)  # type: ignore[operator]
            results.append(result if isinstance(result, Tensor) else result[output])
        return results[-1]


def _path_to(value: Traced) -> tuple[Traced, list[Any]]:
    """Return the tensor that a value is part of, and its indices. One by one, they would copy rows for each pair."""
    if isinstance(call := value.origin, Call):
        name, (source, *rest) = operator_name(call.operator)[:2], call.arguments or (None,)
        is_index = name == ("aten", "index") and all(each is not None and not each.shape for each in rest[0])
        if is_index or (name == ("aten", "select") and rest[0] == 0):
            base, path = _path_to(source)
            return base, path + (list(rest[0]) if is_index else rest[1:])
    return value, []


def replay_of(result: Traced, obstacle: str) -> Replay:
    """List the calls that a value came from."""
    calls: list[Any] = []

    @functools.cache
    def number(value: Traced) -> int:
        base, path = _path_to(value)
        if path:
            calls.append(["subscript", written([base, *path]), {}, 0])
        elif isinstance(call := value.origin, Call):
            options = {key: written(item) for key, item in call.options.items()}
            calls.append([".".join(operator_name(call.operator)), written(call.arguments), options, call.output])
        else:
            calls.append([call[0], [], {}, call[1]])
        return len(calls) - 1

    def written(item: Any) -> Any:
        if isinstance(item, (list, tuple)):
            return [written(each) for each in item]
        if isinstance(item, complex):
            return {"complex": [item.real, item.imag]}
        if isinstance(item, _NAMED):
            return {"torch": str(item).removeprefix("torch.")}
        return {"call": number(item)} if isinstance(item, Traced) else {} if isinstance(item, torch.device) else item

    number(result)
    return parse(PREFIX + base64.b64encode(json.dumps([obstacle, calls]).encode()).decode())


@functools.lru_cache(maxsize=256)
def parse(text: str) -> Replay:
    """Return the replay that has this text."""
    return Replay(text, *json.loads(base64.b64decode(text.removeprefix(PREFIX))))
