"""Linking exports into a plain C program, and running that on tensors."""

import os
import struct
import subprocess
import tempfile
from pathlib import Path

import torch

SOURCES = Path(__file__).with_name("c")
STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
_ABSENT, _ON_HOST, _ON_DEVICE = range(3)
_AXES = 8


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def _file(argument):
    place, offset, contents, shape, strides = _ABSENT, 0, b"", (), ()
    if isinstance(argument, torch.Tensor):
        contents = _storage(argument).numpy().tobytes()
        place, shape, strides = _ON_DEVICE, argument.shape, argument.stride()
        offset = argument.storage_offset() * argument.itemsize
    elif argument is not None:
        place, contents = _ON_HOST, argument
    axes = [*[*shape, *[0] * _AXES][:_AXES], *[*strides, *[0] * _AXES][:_AXES]]
    return struct.pack(f"{3 + 2 * _AXES}q", place, offset, len(contents), *axes) + contents


def _storage(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


class Program:
    """Of the exports in `folder` that `counts` names, each with its number of parameters.

    `selectors` has the trailing values of those that take any.
    """

    def __init__(self, folder, counts, selectors=None):
        lines = [f'#include "{name}.h"' for name in counts]
        lines.append("static int launch(const char *name, NineToothedStream stream, NineToothedTensor *tensors) {")
        for name, count in counts.items():
            arguments = ["stream", *(f"tensors[{n}]" for n in range(count)), *map(str, (selectors or {}).get(name, ()))]
            lines.append(f'    if (!strcmp(name, "{name}")) return launch_{name}({", ".join(arguments)});')
        Path(folder, "launchers.h").write_text("\n".join([*lines, "    return -1;", "}", ""]))
        self.path = Path(folder, "program")
        sources = SOURCES / "program.c", *(Path(folder, f"{name}.c") for name in counts)
        run("cc", "-std=c99", *STRICT, "-I", folder, *sources, "-o", self.path, "-ldl", "-lpthread")

    def __call__(self, name, *arguments, **environment):
        """The launcher's result. CPU tensors go to the device and back; bytes are a scalar's; None is null."""
        with tempfile.TemporaryDirectory() as folder:
            files = [Path(folder, str(number)) for number in range(len(arguments))]
            for file, argument in zip(files, arguments, strict=True):
                file.write_bytes(_file(argument))
            result = int(run(self.path, name, *files, env=os.environ | environment, timeout=120))
            for file, argument in zip(files, arguments, strict=True):
                if isinstance(argument, torch.Tensor):
                    _storage(argument).copy_(torch.frombuffer(bytearray(file.read_bytes()), dtype=torch.uint8))
        return result
