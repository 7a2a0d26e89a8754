"""Print the names that two different constants of one kernel share. Run it without the interpreter."""

import gc
import importlib
import pkgutil
from collections import defaultdict

from triton.language import constexpr

import foveal
from foveal._runtime.kernel import Kernel, hash_of

if __name__ == "__main__":
    for module in pkgutil.walk_packages(foveal.__path__, "foveal."):
        if "kernels" in module.name:
            importlib.import_module(module.name)
    functions = [each.function for each in gc.get_objects() if type(each) is Kernel]
    assert functions
    for function in functions:
        hash_of(function)
        values = defaultdict(set)
        for (name, _), (value, _) in function.used_global_vals.items():
            if isinstance(value, constexpr):
                values[name].add(repr(value))
        for name in [name for name, own in values.items() if len(own) > 1]:
            print(function.__module__, name)
