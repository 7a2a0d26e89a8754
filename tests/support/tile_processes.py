"""Fresh processes, which have imported nothing of foveal or Triton.

They are spawned. A process has only one fork server, and that of the distributed tests has imported both.
"""

import concurrent.futures
import importlib
import multiprocessing
import os

CONTEXT = multiprocessing.get_context("spawn")


def _call(environment, module, function, arguments):
    for name, value in environment.items():
        os.environ.pop(name, None)
        if value is not None:
            os.environ[name] = str(value)
    return getattr(importlib.import_module(module), function)(*arguments)


def in_processes(function, *arguments, count=1, **environment):
    """The results of `count` simultaneous calls. `None` removes a variable, as happens to `TRITON_INTERPRET`."""
    call = {"TRITON_INTERPRET": None, **environment}, function.__module__, function.__name__, arguments
    pools = [concurrent.futures.ProcessPoolExecutor(1, CONTEXT) for _ in range(count)]
    try:
        return [future.result() for future in [pool.submit(_call, *call) for pool in pools]]
    finally:
        for pool in pools:
            pool.shutdown()
