"""foveal inside other libraries. None of them is imported until its `register` is called."""

from . import transformers

__all__ = ["transformers"]
