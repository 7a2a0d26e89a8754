"""What `register` adds to every model class, since transformers has no hook for building or calling a model."""

from __future__ import annotations

import functools
from typing import Any

from transformers import PreTrainedModel

from . import NAME, coverage, documents


@functools.cache
def extend() -> None:
    """Wrap the methods of `PreTrainedModel` and its subclasses, once. They do as before for other implementations."""
    base: Any = PreTrainedModel
    init_subclass, choose = base.__init_subclass__.__func__, base.get_correct_attn_implementation

    def watching_subclass(cls: type, **kwargs: Any) -> None:
        init_subclass(cls, **kwargs)
        documents.watch(cls)

    @functools.wraps(choose)
    def choosing(self: Any, *args: Any, **kwargs: Any) -> str:
        chosen = choose(self, *args, **kwargs)
        if chosen == NAME:
            coverage.add_to_class_tables(self)
        return chosen

    base.__init_subclass__, base.get_correct_attn_implementation = classmethod(watching_subclass), choosing
    base.post_init = _then_warning(base.post_init)
    base.set_attn_implementation = _then_warning(base.set_attn_implementation)
    for model_class in _subclasses(base):
        documents.watch(model_class)


def _then_warning(method: Any) -> Any:
    @functools.wraps(method)
    def warning(self: Any, *args: Any, **kwargs: Any) -> None:
        method(self, *args, **kwargs)
        coverage.warn_of_gaps(self)

    return warning


def _subclasses(cls: Any) -> set[type]:
    return {each for child in cls.__subclasses__() for each in (child, *_subclasses(child))}
