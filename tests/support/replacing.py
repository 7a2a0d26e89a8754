"""A replaced package for the length of a test."""

import contextlib
import importlib
import sys

from foveal import compat
from foveal.compat._finder import RELEASES, installed, release_of, top_levels


def remove(name):
    """With all its distributions."""
    for tops in {top_levels(name, release) for release in RELEASES.get(name, [None])}:
        if finder := installed(tops[0]):
            sys.meta_path.remove(finder)
        for path in [path for path in sys.modules if path.partition(".")[0] in tops]:
            del sys.modules[path]


@contextlib.contextmanager
def replaced(name, version=None):
    compat.install(name, version)
    try:
        yield importlib.import_module(top_levels(name, release_of(name, version))[-1])
    finally:
        remove(name)
