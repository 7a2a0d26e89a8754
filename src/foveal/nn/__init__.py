"""Modules. The names in `__all__` are public."""

from ._attention import Attention

__all__ = ["Attention"]

# Pickles name a class by its module, and must not depend on the private one.
Attention.__module__ = __name__
