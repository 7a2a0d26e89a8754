"""Says which of a model's attention does not run on foveal.

transformers accepts a registered name for every model, whether or not its layers ever look that name up.
"""

from __future__ import annotations

import inspect
import sys
import warnings
from typing import Any

from transformers import PreTrainedModel

from . import NAME, dinat

_INTERFACE = "ALL_ATTENTION_FUNCTIONS"
_PRODUCTS = {"softmax", "Softmax", "scaled_dot_product_attention", "multi_head_attention_forward"}


def add_to_class_tables(model: Any) -> None:
    """Let a model that picks its attention class from a table by name, as SAM does, pick PyTorch's or eager's."""
    for cls in type(model).__mro__:
        for name, table in list(getattr(sys.modules.get(cls.__module__), "__dict__", {}).items()):
            if name.endswith("_ATTENTION_CLASSES") and isinstance(table, dict) and "eager" in table:
                table.setdefault(NAME, table.get("sdpa", table["eager"]))


def warn_of_gaps(model: Any) -> None:
    """Warn if a model that was asked to run on foveal has no layer that does, or has some that do not."""
    if not _is_asked(model) or _is_part_of_another(model):
        return
    names = {cls: _names(cls) for cls in _layer_classes(model)}
    served = {cls for cls in names if _INTERFACE in names[cls] or cls.forward is dinat.forward}
    own = {cls.__name__ for cls in names if cls not in served and _is_attention(cls) and names[cls] & _PRODUCTS}
    if not served:
        gap = "does not run on foveal: none of its layers uses transformers' attention interface"
    elif own:
        gap = f"runs only partly on foveal: attention in {', '.join(sorted(own))} is the model's own"
    else:
        return
    warnings.warn(f"{type(model).__name__} {gap}", stacklevel=2)


def _layer_classes(module: Any) -> set[Any]:
    """The classes of the modules within. Pooling heads and deformable sampling are no attention among tokens."""
    if type(module).__name__.endswith(("PoolingHead", "DeformableAttention")):
        return set()
    return {type(module)}.union(*map(_layer_classes, module.children()))


def _is_asked(model: Any) -> bool:
    return getattr(getattr(model, "config", None), "_attn_implementation", None) == NAME


def _is_part_of_another(model: Any) -> bool:
    """Whether the constructor of another model on foveal is building this one, and will speak for both."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "__init__":
            owner = frame.f_locals.get("self")
            if isinstance(owner, PreTrainedModel) and owner is not model and _is_asked(owner):
                return True
        frame = frame.f_back
    return False


def _is_attention(cls: type) -> bool:
    return "Attention" in cls.__name__ or "Attn" in cls.__name__


def _names(cls: type) -> set[str]:
    """The globals and attributes that the methods of a module's class mention."""
    bases = [base for base in cls.__mro__ if base not in PreTrainedModel.__mro__]
    methods = [inspect.unwrap(value) for base in bases for value in vars(base).values() if inspect.isfunction(value)]
    return {name for method in methods if inspect.isfunction(method) for name in method.__code__.co_names}
