"""`BlksprsTensor`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._runtime import torch_compat


def _is_real(tensor: Tensor) -> bool:
    return not (torch.compiler.is_compiling() or isinstance(tensor, torch_compat.FakeTensor))


class BlksprsTensor(Tensor):
    """Marks a tensor as compressed blocks. It holds nothing else."""

    @staticmethod
    def wrap(t: Tensor) -> Tensor:
        """The same data and autograd history. Compiled code gets `t` itself."""
        if is_dynamo_compiling() or (type(t) is not Tensor and not _is_real(t)):
            return t
        return t.as_subclass(BlksprsTensor)

    def new_empty(self, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        """`copy.deepcopy` needs it to give this class even while `__torch_function__` is off."""
        return wrap(plain(self).new_empty(*args, **kwargs))

    def __coerce_same_metadata_as_tangent__(self, metadata: Any, kind: type | None = None) -> Tensor:
        """For a compiled backward, which expects plain gradients."""
        return plain(self)


wrap = BlksprsTensor.wrap


def plain(tensor: Any) -> Any:
    """A subclass would slow every attribute, and take operators through the dispatcher."""
    if type(tensor) is not BlksprsTensor:
        return tensor
    if not is_dynamo_compiling():
        return tensor.as_subclass(Tensor)
    with torch_compat.disable_subclass_functions():  # Dynamo cannot trace the line above.
        return tensor.view_as(tensor)
