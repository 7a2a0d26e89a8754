"""Keeps patterns in a model's `config.json`, which `save_pretrained` writes and `from_pretrained` reads."""

from __future__ import annotations

import base64
import functools
import json
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from ..._core.patterns import Pattern
from ..._core.patterns.encoding import decode, encode

Record = dict[str, Any]

_RECORD = "_foveal"
_NOTE = "foveal"
"""diffusers passes over unknown keys with an underscore. It prints the others, and so warns where foveal cannot."""
_ADVICE = "This model attends densely unless foveal.integrations.diffusers.register() is called before it is loaded."


@functools.cache
def extend(describe: Callable[[Module], Record | None], restore: Callable[[Module, Record], None]) -> None:
    """Have diffusers store what `describe` says of a model, and hand that to `restore` with the model it builds."""
    from diffusers import ConfigMixin

    to_json_string, from_config = ConfigMixin.to_json_string, ConfigMixin.from_config.__func__

    @functools.wraps(to_json_string)
    def describing(self: Any) -> str:
        text = to_json_string(self)
        record = describe(self) if isinstance(self, Module) else None
        if record is None:
            return text
        return json.dumps(json.loads(text) | {_RECORD: record, _NOTE: _ADVICE}, indent=2, sort_keys=True) + "\n"

    @functools.wraps(from_config)
    def restoring(cls: type, config: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(config, dict) or _RECORD not in config:
            return from_config(cls, config, *args, **kwargs)
        result = from_config(cls, {key: config[key] for key in config if key not in (_RECORD, _NOTE)}, *args, **kwargs)
        restore(result[0] if isinstance(result, tuple) else result, config[_RECORD])
        return result

    ConfigMixin.to_json_string, ConfigMixin.from_config = describing, classmethod(restoring)


def to_record(pattern: Pattern) -> Record | None:
    """Return a pattern as JSON's types, or None if it holds a function."""
    kind, numbers, tensors = encode(pattern)
    try:
        decode(kind, numbers, tensors)
    except ValueError:
        return None
    arrays = [tensor.detach().cpu().numpy() for tensor in tensors]
    held = [
        {
            "dtype": array.dtype.str,
            "shape": array.shape,
            "data": base64.b64encode(zlib.compress(array.tobytes())).decode(),
        }
        for array in arrays
    ]
    return {"kind": kind, "numbers": numbers, "tensors": held}


def from_record(record: Record) -> Pattern:
    """Its tensors are on the CPU."""
    arrays = [
        np.frombuffer(zlib.decompress(base64.b64decode(held["data"])), held["dtype"]).reshape(held["shape"])
        for held in record["tensors"]
    ]
    return decode(record["kind"], record["numbers"], [torch.from_numpy(array.copy()) for array in arrays])
