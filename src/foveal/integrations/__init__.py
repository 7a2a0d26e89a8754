"""foveal inside other libraries. None of them is imported until its integration is used."""

from . import diffusers, transformers

__all__ = ["diffusers", "transformers"]
