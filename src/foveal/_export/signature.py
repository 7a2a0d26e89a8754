"""What a caller must know of a launcher. A built library carries it, as JSON."""

from __future__ import annotations

import dataclasses
import json
from typing import NamedTuple

from .header import FORMAT
from .model import Ignored, Kind, Launcher, Scalar, Tensor

_KINDS = {"tensor": Tensor, "scalar": Scalar, "ignored": Ignored}


class Signature(NamedTuple):
    parameters: tuple[str, ...]
    selectors: tuple[str, ...]
    forms: dict[tuple[int, ...], tuple[Kind, ...]]


def symbol_of(name: str) -> str:
    """Of the function that returns it."""
    return f"foveal_signature_{name}"


def encode(launcher: Launcher) -> bytes:
    names = {kind: name for name, kind in _KINDS.items()}
    forms = [
        [selection, [[names[type(kind)], *dataclasses.astuple(kind)] for kind in kinds]]
        for selection, kinds in launcher.forms.items()
    ]
    fields = {"format": FORMAT, "parameters": launcher.parameters, "selectors": launcher.selectors, "forms": forms}
    return json.dumps(fields).encode()


def decode(text: bytes) -> Signature:
    fields = json.loads(text)
    if fields["format"] != FORMAT:
        raise ValueError(f"the library was exported in format {fields['format']}, and this foveal reads {FORMAT}")
    forms = {
        tuple(selection): tuple(_KINDS[name](*rest) for name, *rest in kinds) for selection, kinds in fields["forms"]
    }
    return Signature(tuple(fields["parameters"]), tuple(fields["selectors"]), forms)
