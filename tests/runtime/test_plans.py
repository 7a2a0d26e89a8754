"""A bound plan launches what its planning function said. Without a GPU it launches into the mock driver."""

import ctypes
import gc
import math
import multiprocessing
import struct
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import foveal
from foveal import _runtime, sparse
from foveal._runtime import Descriptor, Planner, cuda, run_function
from foveal._runtime.cache import PlanCache
from foveal._runtime.launchers import View, launch_of
from foveal._runtime.tables import make_tables
from tests.support import mock_cuda
from tests.support.mock_cuda import driver_fixture  # noqa: F401

triton = pytest.importorskip("triton")
pytestmark = mock_cuda.pytestmark


FORM = SimpleNamespace(block_shape=[2, 8])


class Compiled:
    """Of a kernel that takes `(source, (result, count), scale, descriptor)`."""

    name, sizes = "kernel", (8, 8, 4, 4, 128, 4, 4, 8, 8, 8, 8)
    src = SimpleNamespace(signature=dict(enumerate(["*fp32", ("*fp32", "i32"), "fp32", "tensordesc<>"])), attrs={})
    asm = {"ptx": f".entry kernel({', '.join(f'.param .b8 p[{size}]' for size in sizes)})"}  # noqa: RUF012
    form = {"elem_type": 7, "elem_size": 4, "swizzle": 1, "block_size": [2, 8], "fp4_padded": False}  # noqa: RUF012
    metadata = SimpleNamespace(num_warps=4, num_ctas=1, shared=256, tensordesc_meta=[form])

    def __init__(self, library):
        self._image, module, function = b"FAKE" + bytes(self.sizes), ctypes.c_void_p(), ctypes.c_void_p()
        library.cuModuleLoadData(ctypes.byref(module), self._image)
        library.cuModuleGetFunction(ctypes.byref(function), module, b"kernel")
        self.function = function.value

    def launch_metadata(self, grid, stream):
        return self.name


@pytest.fixture
def launch(driver, monkeypatch):
    """Adds a launch of that kernel to a plan, and returns its result."""
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(cuda, "library", lambda: driver.library)
    kernel = _runtime.Kernel(None)
    kernel._loaded[torch.device("cpu"), None] = Compiled(driver.library)

    def launch(source, result, scale=1.0):
        source.planner.launch(kernel, 5, None, source, (result, -7), scale, Descriptor(result, (3, 8), (8, 1), FORM))
        return result

    return launch


def address(parameter):
    return int.from_bytes(parameter, "little")


def test_a_float_past_float32_becomes_infinite(launch, driver):
    arguments = View(0), (View(0), 1), View(1), Descriptor(View(0), (3, 8), (8, 1), FORM)
    start, tensor = launch_of(Compiled(driver.library), 1, arguments).bind(), torch.zeros(3, 8)
    for given, wanted in (1e300, math.inf), (-0.0, -0.0), (-1e39, -math.inf), (0.5, 0.5):
        start((), [tensor.data_ptr(), given], 0)
        assert driver.take("launch")[-1]["parameters"][3] == struct.pack("f", wanted)


def source_of(driver):
    return address(driver.take("launch")[-1]["parameters"][0])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_parameters_follow_the_new_tensors(driver, launch, mode):
    def function(x, scale):
        planned.append(scale)
        return None, launch(x.view((2, -1))[1], x.new_empty((3, 8)), scale)

    planned, kept = [], [torch.empty(40) for _ in range(3)]
    for x in kept[:]:
        with mode():
            nothing, result = run_function(function, x, 0.5)
        kept.append(result)
        *encoded, started = driver.take("encode", "launch")
        assert (nothing, result.shape, result.dtype) == (None, (3, 8), torch.float32)
        described = [[each[name] for name in ("shape", "strides", "box", "codes")] for each in encoded]
        assert described == [[[8, 3], [32], [8, 2], [7, 0, 1, 2, 0]]] * (x is kept[0])
        assert [started[name] for name in ("programs", "threads", "shared")] == [5, 128, 256]
        before, after = b"".join(started["parameters"][:4]), b"".join(started["parameters"][5:])
        assert before == struct.pack("QQif", x.data_ptr() + 80, result.data_ptr(), -7, 0.5)
        assert address(started["parameters"][4][16:24]) == result.data_ptr()
        assert after == struct.pack("iiqqQQ", 3, 8, 8, 1, 0, 0)
    assert planned == [0.5]


CHANGES = {
    "shape": lambda: (torch.empty(4, 8)[:3], 0.0),
    "strides": lambda: (torch.empty(8, 4).t(), 0.0),
    "dtype": lambda: (torch.empty(4, 8, dtype=torch.int32), 0.0),
    "alignment": lambda: (torch.empty(33)[1:].view(4, 8), 0.0),
    "option": lambda: (torch.empty(4, 8), -0.0),
}


def _described(x, option):
    x.planner.compute(_seen.append, (x.shape, x.strides, x.dtype, x.is_aligned, repr(option), *_switches(x.planner)))


def _switches(planner):
    return planner.allows_tf32, planner.is_deterministic


_seen = []


@pytest.mark.parametrize("name", CHANGES)
def test_another_layout_gets_another_plan(name):
    for x, option in (torch.empty(4, 8), 0.0), CHANGES[name](), (torch.empty(4, 8), 0.0):
        run_function(_described, x, option)
        assert _seen.pop() == (x.shape, x.stride(), x.dtype, x.data_ptr() % 16 == 0, repr(option), False, False)


def test_so_does_another_switch(request, matmul):
    x = torch.empty(8)
    run_function(_described, x, 0)
    matmul.fp32_precision = "tf32"
    run_function(_described, x, 0)
    request.getfixturevalue("deterministic")
    run_function(_described, x, 0)
    assert [_seen.pop()[-2:] for _ in range(3)] == [(True, True), (True, False), (False, False)]


def test_a_tensor_without_memory_is_refused():
    x = torch.empty(4, 8)
    run_function(_described, x, 0)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"shape \(4, 8\) has no memory"):
        run_function(_described, x, 0)


def test_a_tensor_given_twice_is_not_taken_for_two(driver, launch):
    def function(x, y):
        return launch(y, x.new_empty((3, 8)))

    x, y = torch.empty(8), torch.empty(8)
    run_function(function, x, x)
    run_function(function, x, y)
    assert source_of(driver) == y.data_ptr()


def test_scratch_buffers_share_an_allocation_without_overlap(driver, launch):
    def function(x):
        launch(x.new_empty((65,)), x.new_empty((3, 8)))
        launch(x.new_empty((1,)), x.new_empty((3, 8)))

    run_function(function, torch.empty(8))
    starts = [address(each) for event in driver.take("launch") for each in event["parameters"][:2]]
    assert np.diff(starts).tolist() == [512, 256, 256]


def test_steps_of_pytorch_run_in_their_places_among_views():
    def function(x):
        doubled = x.mT[1:].apply(torch.mul, 2)
        zeros = x.new_full((4,), 0, torch.int32)
        return doubled.apply(torch.sum, 0), zeros.view(torch.int64), x.mT.contiguous()[::2]

    for x in torch.randn(2, 3, 5)[:, 1:]:
        total, zeros, rows = run_function(function, x)
        assert torch.equal(total, (x.mT[1:] * 2).sum(0))
        assert zeros.tolist() == [0, 0]
        assert torch.equal(rows, x.mT[::2])


def test_steps_of_pytorch_keep_their_planned_dtype_under_autocast():
    """Backward may run under autocast, which on a GPU widens sums. Later steps would misread such a result."""

    def function(x):
        return x.apply(lambda each: each @ each).mT

    x = torch.randn(4, 4)
    with torch.autocast("cpu"):
        result = run_function(function, x)
    assert torch.equal(result, (x @ x).mT)


def _numbers(count):
    return [np.arange(3), np.arange(count)]


def test_plans_share_their_tables_and_own_them(driver, launch):
    def function(x):
        return launch(x.planner.read(make_tables(_numbers, 5))[1], x.new_empty((3, 8)))

    starts = [run_function(function, torch.empty(size)) is not None and source_of(driver) for size in (8, 9)]
    assert starts[0] == starts[1]
    assert ctypes.string_at(starts[0], 20) == np.arange(5, dtype=np.int32).tobytes()
    tables = weakref.ref(make_tables(_numbers, 5))
    _runtime.clear()
    gc.collect()
    assert tables() is None


def test_a_profiler_of_tritons_sees_every_launch(launch, monkeypatch):
    def function(x):
        return launch(x, x.new_empty((3, 8)))

    run_function(function, torch.empty(8))
    monkeypatch.setattr(triton.knobs.runtime.launch_enter_hook, "calls", [(heard := []).append])
    monkeypatch.setattr(triton.knobs.runtime.launch_exit_hook, "calls", [heard.append])
    run_function(function, torch.empty(8))
    assert heard == ["kernel", "kernel"]


@pytest.mark.parametrize("call", ["cuTensorMapEncodeTiled", "cuLaunchKernel"])
def test_the_drivers_error_is_raised_and_leaves_no_trace(driver, launch, call):
    def function(x):
        return launch(x, x.new_empty((3, 8)))

    driver.fail(call, 700)
    with pytest.raises(RuntimeError, match=r"CUDA error 700 .*mocked"):
        run_function(function, torch.empty(8))
    result = run_function(function, torch.empty(8))
    assert address(driver.take("launch")[-1]["parameters"][4][16:24]) == result.data_ptr()


def test_a_cache_keeps_what_is_in_use_and_stays_within_its_bounds():
    cache = PlanCache(most_entries=8, most_bytes=100, least_entries=2)
    cache.put("hot", 0, 10)
    for number in range(50):
        assert cache.get("hot") == 0
        cache.put(number, number, 30 if number > 25 else 1)
        assert len(cache) <= (4 if number > 28 else 8)
    assert cache.get(49) == 49


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_child_can_use_a_cache_that_another_thread_was_changing_at_the_fork():
    cache, is_inside = PlanCache(), threading.Event()

    class SlowKey:
        def __hash__(self):
            is_inside.set()
            time.sleep(0.1)
            return 0

    thread = threading.Thread(target=cache.put, args=(SlowKey(), 0))
    thread.start()
    is_inside.wait()
    child = multiprocessing.get_context("fork").Process(target=cache.put, args=(1, 1))
    child.start()
    child.join(10)
    child.kill()
    thread.join()
    assert child.exitcode == 0


def _sparse_step(x, *_):
    generator = torch.Generator(x.device).manual_seed(x.argmax().item())  # Each input has a layout of its own.
    layout = sparse.Layout((torch.randperm(8, device=x.device, generator=generator) < 5).view(4, 2))
    return sparse.BlockSparse.from_dense(x.view(256, 128), layout, 64).softmax().to_dense()


WINDOW = foveal.Neighborhood(5)
STEPS = {
    "causal": lambda *t: foveal.attention(*t, foveal.Causal()),
    "table": lambda q, k, v: foveal.attention(
        q, k, v, WINDOW, bias=foveal.RelativeBias(v[0, :9, :9, :, 0].movedim(2, 0))
    ),
    "sink and slopes": lambda q, k, v: foveal.attention(
        q, k, v, sink=q[0, 0, 0, :, 0], bias=foveal.Alibi(k[0, 0, 0, :, 0])
    ),
    "packed": lambda *t: foveal.attention(*t, foveal.Packed(torch.tensor([0, 90, 256], device=t[0].device))),
    "unfused": lambda q, k, v: foveal.neighborhood_apply(foveal.neighborhood_scores(q, k, WINDOW), v, WINDOW),
    "sparse": _sparse_step,
}


def _leaves():
    return list(torch.randn(3, 1, 16, 16, 4, 32, device="cuda", dtype=torch.bfloat16).requires_grad_())


def _with_gradients(step, leaves):
    out = step(*leaves)
    return out, *torch.autograd.grad(out, leaves, out.detach(), materialize_grads=True)


@pytest.mark.gpu
@pytest.mark.parametrize("is_deterministic", [False, True])
@pytest.mark.parametrize("name", STEPS)
def test_a_second_step_plans_nothing_and_gives_what_a_first_one_does(name, is_deterministic, request, monkeypatch):
    if is_deterministic:
        request.getfixturevalue("deterministic")
    _with_gradients(STEPS[name], _leaves())
    inputs = [_leaves() for _ in range(3)]
    with monkeypatch.context() as patch:
        patch.setattr(Planner, "input", lambda *_: pytest.fail("planned again"))
        got = [_with_gradients(STEPS[name], leaves) for leaves in inputs]
    want = [_runtime.clear() or _with_gradients(STEPS[name], leaves) for leaves in inputs]
    assert all(torch.equal(first[0], second[0]) for first, second in zip(got, want, strict=True))
    torch.testing.assert_close(got, want)  # Sums into the query's gradient land in any order.


@pytest.mark.gpu
@pytest.mark.parametrize("own_streams", [False, True])
def test_threads(own_streams):
    def work(tensors):
        with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream() if own_streams else None):
            return [STEPS["causal"](*tensors) for _ in range(200)]

    inputs = [_leaves() for _ in range(4)]
    wanted = [STEPS["causal"](*tensors) for tensors in inputs]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, inputs))
    torch.cuda.synchronize()
    assert all(torch.equal(got, want) for many, want in zip(results, wanted, strict=True) for got in many)


@pytest.mark.gpu
def test_the_tf32_switch_is_followed(matmul):
    tensors, results = [tensor.detach().float() / 3 for tensor in _leaves()], []
    for precision in "ieee", "tf32", "ieee":
        matmul.fp32_precision = precision
        results.append(foveal.attention(*tensors))
    assert torch.equal(results[0], results[2])
    assert not torch.equal(results[0], results[1])
