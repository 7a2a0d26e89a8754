"""`foveal run` puts this folder first on `PYTHONPATH`, so that every Python below it starts with the replacements.

PyTorch is not imported here: scripts set variables such as `CUDA_VISIBLE_DEVICES` before they import it.
"""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _replace() -> None:
    spec = importlib.util.spec_from_file_location("_foveal_finder", os.path.join(os.path.dirname(_HERE), "_finder.py"))
    assert spec is not None
    assert spec.loader is not None
    finder = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(finder)
    for request in os.environ.get("FOVEAL_REPLACE", "").split():
        name, _, version = request.partition("==")
        finder.install("foveal.compat", name, version or None)


def _run_the_hidden_one() -> None:
    """The environment may have a `sitecustomize` of its own."""
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec(__name__)
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


if __name__ == "sitecustomize":
    _replace()
    _run_the_hidden_one()
