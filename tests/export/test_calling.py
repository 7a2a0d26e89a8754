"""Building a launcher as a library, and calling that from Python."""

import contextlib
import enum
import functools
import math
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from foveal import _export as export
from foveal._export import Ignored, Launch, Launcher, Scalar, ScalarValue, Variant, calling
from foveal._runtime.dtypes import DTYPES
from tests.support.fake_launchers import STATEFUL, VECTOR, built, fake, stateful, vector
from tests.support.mock_cuda import driver_fixture, launch, library_path, pytestmark  # noqa: F401


@pytest.fixture
def as_if_on_a_gpu(driver, monkeypatch):
    stream = SimpleNamespace(cuda_stream=driver.new_stream().value, query=driver.new_context)
    monkeypatch.setattr(calling, "_device_of", lambda tensors: None)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    return stream


class Choice(enum.Enum):
    SOME = 5


CONVERSIONS = [(name, name) for name in DTYPES] + [("fp16", "fp32"), ("bf16", "fp32"), ("u32", "i64"), ("i1", "i32")]


@functools.cache
def scalars():
    variants = (
        Variant((*VECTOR, Scalar(read), Ignored()), (Launch(fake(passed), 1, (ScalarValue(1),)),), selection=(n,))
        for n, (read, passed) in enumerate(CONVERSIONS)
    )
    return built(Launcher("scalars", ("int", "stream", "class"), tuple(variants), ("NULL",), "*/ ??/ /* é\\"))


@pytest.mark.usefixtures("as_if_on_a_gpu")
@pytest.mark.parametrize(("read", "passed"), CONVERSIONS)
def test_scalars_reach_the_kernel_in_its_type(driver, read, passed):
    source, target = (getattr(torch, DTYPES[name].long_name) for name in (read, passed))
    for value in DTYPES[read].limits or (0.1, -3, -0.0, 3e-6, 65504.0, -math.inf):
        tensor = torch.tensor(value, dtype=source)
        for given in (value, tensor):
            scalars()(torch.zeros(3), given, object(), CONVERSIONS.index((read, passed)))
        wanted = tensor.to(target).reshape(1).view(torch.uint8).numpy().tobytes()
        assert [event["parameters"] for event in driver.take("launch")] == [[wanted]] * 2
    assert launch(scalars(), vector(), None, None, 0) == 1


def test_the_callable_uses_the_current_stream_also_in_a_new_thread(driver, as_if_on_a_gpu):
    stateful()(torch.zeros(3))
    wanted, as_if_on_a_gpu.cuda_stream = as_if_on_a_gpu.cuda_stream, 0
    with ThreadPoolExecutor(1) as pool:
        pool.submit(stateful(), torch.zeros(3)).result()
    assert [event["stream"] for event in driver.take("launch")] == [wanted, 0]
    driver.fail("cuLaunchKernel", 209)
    with pytest.raises(RuntimeError, match="launch_stateful returned 209: it was exported for another GPU") as caught:
        stateful()(torch.zeros(3))
    assert caught.value.code == 209


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.zeros(3), 1, None), TypeError, r"scalars\(int, stream, class, NULL\) got 3 arguments"),
        ((torch.zeros(3), 1, None, 0), ValueError, "int must be on a CUDA device, got cpu"),
        ((None, 1, None, 0), TypeError, "int must be a tensor"),
        ((torch.zeros(3).half(), 1, None, 0), TypeError, "int must be torch.float32, got torch.float16"),
        ((torch.zeros(3, 2), 1, None, 0), ValueError, "int must have 1 dimensions"),
        ((torch.zeros(3).to_sparse(), 1, None, 0), TypeError, "dense"),
        ((torch.zeros(3), 128, None, 0), ValueError, "stream must be from -128 to 127"),
        ((torch.zeros(3), 1.5, None, 0), TypeError, "stream must be an integer"),
        ((torch.zeros(3), "1", None, 10), TypeError, "stream must be a number"),
        ((torch.zeros(3), torch.ones(1), None, 10), ValueError, "0-dim CPU tensor"),
        ((torch.zeros(3), 1, None, 99), export.LaunchError, "returned 1"),
        ((torch.zeros(3), 1, None, 0.5), TypeError, "selector"),
        ((torch.zeros(3), 1, None, 2**32), ValueError, "selector"),
    ],
)
def test_the_callable_checks_what_c_cannot_see(arguments, error, message):
    with pytest.raises(error, match=message):
        scalars()(*arguments)


def test_selectors_are_encoded_as_the_header_numbers_them():
    given = True, False, None, -4, Choice.SOME, "i8", "u64", "fp16", "bf16", torch.float32, "fp64"
    assert list(map(export.encode_selector, given)) == [1, 0, 0, -4, 5, 0, 7, 8, 9, 10, 11]
    names = "INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 FLOAT16 BFLOAT16 FLOAT32 FLOAT64"
    assert re.findall(r"    NINETOOTHED_(\w+)", export.SHARED_HEADER) == names.split()


def test_a_rebuilt_library_is_loaded_anew(driver, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", f"""cc '-DFOVEAL_CUDA_DRIVER="{library_path()}"'""")
    functions = []
    for programs in (1, 2):
        launcher = Launcher("again", (), (Variant((), (Launch(fake(), programs, ()),)),))
        assert str(tmp_path).encode() not in export.export(launcher, tmp_path, library=True)[2].read_bytes()
        functions.append(export.load(tmp_path, "again"))
    assert [launch(function) for function in functions] == [0, 0]
    assert [event["programs"] for event in driver.take("launch")] == [1, 2]
    (tmp_path / "again.so").rename(tmp_path / "other.so")
    with pytest.raises(ValueError, match="no launcher named other"):
        export.load(tmp_path, "other")


@pytest.mark.parametrize(("compiler", "message"), [("no-such-cc", "name one in CC"), ("false", "failed")])
def test_nothing_is_written_without_a_compiler(tmp_path, monkeypatch, compiler, message):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(RuntimeError, match=message):
        export.export(STATEFUL, tmp_path, library=True)
    assert list(tmp_path.iterdir()) == []
