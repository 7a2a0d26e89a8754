"""A replaced package for the length of a test."""

import contextlib
import importlib
import sys

from foveal import compat
from foveal.compat._finder import installed


def remove(name):
    if finder := installed(name):
        sys.meta_path.remove(finder)
    for path in [path for path in sys.modules if path.partition(".")[0] == name]:
        del sys.modules[path]


@contextlib.contextmanager
def replaced(name, version=None):
    compat.install(name, version)
    try:
        yield importlib.import_module(name)
    finally:
        remove(name)
