"""Launchers of kernels that only the mock driver can load."""

import functools
import itertools
import tempfile

from foveal import _export as export
from foveal._export import Launch, Launcher, Tensor, Variant
from foveal._export.calling import CTensor
from foveal._runtime import expressions as ex
from foveal._runtime.dtypes import DTYPES
from foveal._runtime.parameters import POINTER, TensorMap
from foveal._runtime.parameters import Parameter as Slot
from tests.support.c_program import STRICT, run
from tests.support.mock_cuda import build

VECTOR = (Tensor("fp32", 1),)


def fake(*types, shared=0, capability=90):
    """A kernel for the mock."""
    slots = tuple(each if isinstance(each, Slot) else Slot(each) for each in types)
    sizes = [
        [128, 4, 4, 8, 8] if isinstance(s.type, TensorMap) else [DTYPES.get(s.type, DTYPES["u64"]).size] for s in slots
    ]
    return export.Kernel("fake", capability, b"FAKE" + bytes(itertools.chain(*sizes)), 64, shared, slots, 0)


def built(launcher, **options):
    with tempfile.TemporaryDirectory() as folder:
        source = export.export(launcher, folder)[1]
        run("cc", "-std=c99", *STRICT, "-fsyntax-only", source)
        return build(folder, launcher.name, **options)


def values(event):
    return [int.from_bytes(each, "little", signed=True) for each in event["parameters"]]


def vector(size=8, stride=1, address=1024):
    return CTensor.of(address, [size], [stride])


STATEFUL = Launcher(
    "stateful",
    ("x",),
    (
        Variant(
            VECTOR,
            (
                Launch(
                    fake(POINTER, POINTER, shared=100 << 10),
                    ex.multiprocessors(),
                    (ex.address(ex.Table(b"abc", 2)), ex.counter()),
                ),
            ),
        ),
    ),
)


@functools.cache
def stateful():
    return built(STATEFUL)
