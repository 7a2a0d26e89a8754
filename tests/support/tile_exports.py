"""The tile kernels that the export tests share, and the processes that export them for sm_90."""

import functools
import importlib
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch

from foveal import tile
from foveal.tile import Tensor
from foveal.tile import language as ntl
from tests.support.paths import ROOT
from tests.support.tile_processes import in_processes

EXAMPLES = ROOT / "examples" / "tile"


def example(name):
    with mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]):
        return importlib.import_module(name)


def addmm():
    module = example("addmm")
    return functools.partial(module.arrangement, m=64, n=64, k=32), module.application, module.tensors(torch.float16)


def attention():
    """The example's block sizes are globals, which must be integers while it is made."""
    heads = Tensor(4, dtype=tile.bfloat16, shape_options=(None, None, None, {"constexpr": True}))
    heads.shape = (*heads.shape[:3], 32)
    tensors = heads, heads, heads, Tensor(0, dtype=tile.float32), Tensor(0, constexpr=True, value=True), heads
    return example("attention").arrangement, example("attention").application, tensors


def spread(half, brain, byte, word, long, flag, double, out, is_large):
    at = out.offsets(0)
    floats = ntl.where(at == 0, half, brain).to(ntl.float64)
    integers = ntl.where(at == 2, byte, ntl.where(at == 3, word, long)).to(ntl.float64)
    value = ntl.where(at < 2, floats, ntl.where(at < 5, integers, ntl.where(flag, double, -double)))
    out = value
    is_large = value * 256


def scalars():
    dtypes = tile.float16, torch.bfloat16, tile.int8, tile.uint16, tile.int64, torch.bool, tile.float64
    outputs = Tensor(shape=(6,), dtype=tile.float64), Tensor(shape=(6,), dtype=torch.bool)
    return lambda *tensors: tensors, spread, (*(Tensor(0, dtype=each) for each in dtypes), *outputs)


def doubled(x, is_negated, out):
    if is_negated:
        out = x * -2
    else:
        out = x * 2


def premake(dtype, is_negated=False, block=256):
    def arrangement(x, is_negated, out):
        return x.tile((block,)), is_negated, out.tile((block,))

    vector = Tensor(1, dtype=dtype)
    return arrangement, doubled, (vector, Tensor(0, constexpr=True, value=is_negated), vector)


def first_of_each(x, out):
    out = x[0]


def windows():
    """Its middle level is one shorter than a row, and needs an element unless the output is empty."""

    def arrangement(x, out):
        x = x.tile((1, 1)).tile((1, x.shape[1] - 1), floor_mode=True)[:, 0]
        x.dtype = x.dtype.squeeze(0)
        return x, out.tile((1, 1)).squeeze(1)

    return arrangement, first_of_each, (Tensor(2, dtype=tile.int32), Tensor(shape=(None, 1), dtype=tile.int32))


def last_start(out: Tensor(1, dtype=tile.int32)):
    """Triton does not let a loop change the type of `start`, so indices must be int32."""
    start = 0
    for _ in range(3):
        start = out.offsets(0)
    out = start


SELECTED = [((tile.float16,), {}, {"num_warps": 4}), ((torch.float32,), {"is_negated": True}, {})]
TUNED = [((tile.float16,), {"block": block}, {"num_warps": 4}) for block in (2**21, 128, 256)]
"""Triton has no block as large as the first."""


def build_tuned(folder, arch="sm_90", configs=TUNED):
    return tile.build(premake, configs, meta_parameters=["block"], kernel_name="twice", output_dir=folder, arch=arch)


def _make(recipe, folder, **options):
    return tile.make(*recipe(), "cuda", recipe.__name__, folder, arch="sm_90", **options)


def _export_shared(folder):
    warnings.simplefilter("error")
    _make(addmm, folder, num_warps=4)
    _make(scalars, folder, num_warps=1)
    with mock.patch.multiple(example("attention"), QUERIES=64, KEYS=32):
        _make(attention, folder, num_warps=4, num_stages=2)
    tile.build(functools.partial(premake, block=256), SELECTED, kernel_name="twice", output_dir=folder, arch="sm_90")


@functools.cache
def _made():
    folder = tempfile.TemporaryDirectory()
    in_processes(_export_shared, folder.name)
    return folder


def exported():
    """The folder that has `addmm`, `scalars`, `attention` and `twice`."""
    return Path(_made().name)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def export_variously(root):
    """Scenes that need Triton's compiler, in one process. Each has a folder, and what it saw is returned."""
    from foveal.tile._aot import tuning, variants

    def folder(name):
        Path(root, name).mkdir()
        return Path(root, name)

    seen = {}
    _make(windows, folder("windows"), num_warps=1)

    vector = Tensor(shape=(2**31,), dtype=tile.int8).tile((1024,))

    def fill(out: vector):
        out = 1

    with mock.patch.dict("os.environ", CC="no-such-compiler"):
        function = tile.aot.aot(fill, output_dir=folder("sources"), arch="sm_80")
    with pytest.raises(RuntimeError) as caught:
        function(None)
    seen["no compiler"] = str(caught.value)

    with pytest.raises(ValueError, match="shared memory") as caught:
        _make(addmm, folder("large"), num_warps=4, num_stages=30)
    seen["too large"] = str(caught.value)

    def winner():
        return Path(root, "tuned", "twice.csv").read_text(), Path(root, "tuned", "twice.fingerprint").read_text()

    with mock.patch.object(tuning, "device_for", return_value=None):
        build_tuned(folder("tuned"), configs=[TUNED[0], TUNED[2], TUNED[1]])
    seen["untimed"] = winner()
    with mock.patch.multiple(tuning, device_for=lambda _: torch.device("cpu"), race=lambda *_: [2.0, 1.0]):
        build_tuned(Path(root, "tuned"), configs=[TUNED[0], TUNED[2], TUNED[1]])
    seen["timed"] = winner()
    with mock.patch.object(tuning, "device_for", return_value=None):
        with mock.patch.object(variants, "variants_of", side_effect=AssertionError("it was built again")):
            build_tuned(Path(root, "tuned"), configs=[TUNED[0], TUNED[2], TUNED[1]])
        build_tuned(Path(root, "tuned"), configs=[TUNED[2], TUNED[1]])
    seen["recorded"] = winner()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        tile.aot.aot(last_start, output_dir=folder("narrow"), arch="sm_90")
    seen["narrow"] = [str(each.message) for each in warned]
    seen["helpers"] = _fingerprints_of_helpers()
    return seen


def fingerprint(make, configs, arch="sm_90", name="twice"):
    from foveal import _export as export
    from foveal.tile._aot.configs import Configs
    from foveal.tile._aot.fingerprint import fingerprint_of

    checked = Configs(make, configs, None)
    return fingerprint_of(name, checked, checked.choices(name)[1], export.architecture_of(arch))


def _fingerprints_of_helpers():
    import triton

    def helper(x):
        return x + 1

    first = helper

    def helper(x):
        return x + 2

    def calling(function):
        def application(out):
            out = function(out)

        return lambda: (lambda out: out.tile((32,)), application, [Tensor(1, dtype=tile.int32)])

    return [fingerprint(calling(triton.jit(each)), [((), {}, {})]) for each in (first, first, helper)]


def build_together(folder, barrier):
    """Whether this process was the one that compiled."""
    from foveal.tile._aot import variants

    with mock.patch.object(variants, "variants_of", wraps=variants.variants_of) as compiling:
        barrier.wait(120)
        function = tile.build(premake, SELECTED[:1], kernel_name="twice", output_dir=folder, arch="sm_90")
    return function.__name__, compiling.called
