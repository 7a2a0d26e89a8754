"""A replay launches what its call would. Without a GPU it launches into the mock driver."""

import contextlib
import ctypes
import struct
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import foveal
from foveal import sparse
from foveal._runtime import replay
from foveal._runtime.replay import Address, replayed, steps, this_thread
from tests.support import mock_cuda
from tests.support.mock_cuda import driver_fixture  # noqa: F401
from tests.support.replaying import OFTEN, replays

triton = pytest.importorskip("triton")

from foveal._runtime.replay import driver as launching  # noqa: E402

pytestmark = [*mock_cuda.pytestmark, pytest.mark.unreplayed]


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


@pytest.fixture
def launch(driver, monkeypatch):
    """Stands for a normal launch, which the driver does not hear of."""
    monkeypatch.setattr(launching, "_driver", lambda: driver.library)
    monkeypatch.setattr(replay, "_place", lambda tensor: (0, 0))
    monkeypatch.setattr(replay, "_PATIENCE", 1)
    monkeypatch.setattr(steps, "allocate", torch._C._dynamo.guards._empty_strided_cpu)
    compiled = Compiled(driver.library)

    def launch(source, result, scale=1.0):
        descriptor = SimpleNamespace(base=result, shape=[3, 8], strides=[8, 1], padding="zero")
        if this_thread.recorder is not None:
            this_thread.recorder.note(compiled, 5, (source, (result, -7), scale, descriptor))
        return result

    return launch


@pytest.fixture
def matmul():
    before = torch.backends.cuda.matmul.fp32_precision
    yield torch.backends.cuda.matmul
    torch.backends.cuda.matmul.fp32_precision = before


def recorded(function, *arguments):
    for _ in range(2):
        replayed(function, *arguments)


def source_of(driver):
    """None if nothing was replayed."""
    launches = driver.take("launch")
    return int.from_bytes(launches[0]["parameters"][0], "little") if launches else None


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_parameters_follow_the_new_tensors(driver, launch, mode):
    def function(x, scale):
        return None, launch(x.reshape(2, -1)[1], x.new_empty(3, 8), scale)

    with mode():
        recorded(function, torch.empty(40), 0.5)
        assert not driver.take("launch")
        kept = [torch.empty(40) for _ in range(2)]
        for x in kept[:]:
            nothing, result = replayed(function, x, 0.5)
            kept.append(result)
            encoded, started = driver.take("encode", "launch")
            assert (nothing, result.shape, result.dtype) == (None, (3, 8), torch.float32)
            described = [encoded[name] for name in ("address", "shape", "strides", "box", "codes")]
            assert described == [result.data_ptr(), [8, 3], [32], [8, 2], [7, 0, 1, 2, 0]]
            assert [started[name] for name in ("programs", "threads", "shared")] == [5, 128, 256]
            before, after = b"".join(started["parameters"][:4]), b"".join(started["parameters"][5:])
            assert before == struct.pack("QQif", x.data_ptr() + 80, result.data_ptr(), -7, 0.5)
            assert after == struct.pack("iiqqQQ", 3, 8, 8, 1, 0, 0)


def _freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


CHANGES = {
    "shape": lambda: (torch.empty(4, 8)[:3], 0.0),
    "strides": lambda: (torch.empty(8, 4).t(), 0.0),
    "dtype": lambda: (torch.empty(4, 8, dtype=torch.int32), 0.0),
    "alignment": lambda: (torch.empty(33)[1:].view(4, 8), 0.0),
    "freed": lambda: (_freed(torch.empty(4, 8)), 0.0),
    "option": lambda: (torch.empty(4, 8), -0.0),
}


@pytest.mark.parametrize("name", CHANGES)
def test_another_call_is_not_replayed(driver, launch, name):
    def function(x, scale):
        return launch(x, x.new_empty(3, 8), scale)

    recorded(function, torch.empty(4, 8), 0.0)
    replayed(function, *CHANGES[name]())
    assert source_of(driver) is None
    replayed(function, x := torch.empty(4, 8), 0.0)
    assert source_of(driver) == x.data_ptr()


ELSEWHERE = torch.empty(8)
REFUSED = {
    "fills": lambda launch, x: launch(x, x.new_zeros(3, 8)),
    "copies": lambda launch, x: launch(x.t().reshape(-1), x.new_empty(3, 8)),
    "converts": lambda launch, x: launch(x.to(torch.int32), x.new_empty(3, 8)),
    "computes": lambda launch, x: launch(x, x.new_empty(3, 8)).mul_(2),
    "reads": lambda launch, x: launch(x, x.new_empty(3, 8), x[0, 0].item()),
    "uses other memory": lambda launch, x: launch(ELSEWHERE, x.new_empty(3, 8)),
    "returns a view": lambda launch, x: launch(x, x.new_empty(3, 8)).t(),
    "returns its input": lambda launch, x: launch(x, x),
    "launches nothing": lambda launch, x: x.new_empty(3, 8),
}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("name", REFUSED)
def test_a_call_that_does_more_is_left_as_it_is(driver, launch, name, mode):
    with mode():
        for _ in range(4):
            replayed(REFUSED[name], launch, torch.zeros(4, 8))
    assert source_of(driver) is None


def test_a_tensor_given_twice_is_not_taken_for_two(driver, launch):
    def function(x, y):
        return launch(y, x.new_empty(3, 8))

    x, y = torch.empty(8), torch.empty(8)
    recorded(function, x, x)
    recorded(function, x, y)
    assert source_of(driver) is None
    replayed(function, x, y)
    assert source_of(driver) == y.data_ptr()


def test_fixed_tensors_are_followed_too_and_go_with_their_owner(driver, launch):
    def function(x, tables):
        return launch(tables[1], x.new_empty(3, 8))

    owner, groups = set(), [(torch.empty(4), torch.empty(length)) for length in (8, 8, 9)]
    for tables in groups:
        replay.fix(owner, tables)
    recorded(function, x := torch.empty(8), groups[0])
    for tables, wanted in zip(groups, [groups[0][1].data_ptr(), groups[1][1].data_ptr(), None], strict=True):
        replayed(function, x, tables)
        assert source_of(driver) == wanted
    del owner
    assert not replay._fixed.keys() & map(id, groups)


def test_a_replay_ends_with_its_plan(driver, launch):
    def function(x):
        address = Address(plans[0].data_ptr())
        address.memory = plans[0]
        return launch(address, x.new_empty(3, 8))

    for _ in range(2):
        plans = [torch.empty(8, dtype=torch.int32)]
        recorded(function, torch.empty(8))
        assert source_of(driver) is None
        replayed(function, torch.empty(8))
        assert source_of(driver) == plans[0].data_ptr()


def test_a_profiler_of_tritons_sees_every_launch(driver, launch, monkeypatch):
    def function(x):
        return launch(x, x.new_empty(3, 8))

    recorded(function, torch.empty(8))
    monkeypatch.setattr(triton.knobs.runtime.launch_enter_hook, "calls", [print])
    replayed(function, torch.empty(8))
    assert source_of(driver) is None


@pytest.mark.parametrize("call", ["cuTensorMapEncodeTiled", "cuLaunchKernel"])
def test_the_drivers_error_is_raised_and_leaves_no_trace(driver, launch, call):
    def function(x):
        return launch(x, x.new_empty(3, 8))

    recorded(function, x := torch.empty(8))
    driver.fail(call, 700)
    with pytest.raises(RuntimeError, match=r"CUDA error 700 .*mocked"):
        replayed(function, x)
    result = replayed(function, x)
    assert driver.take("encode")[-1]["address"] == result.data_ptr()


def test_a_switch_that_flips_meanwhile_spoils_the_recording(driver, launch, matmul):
    def function(x):
        if this_thread.recorder is not None:
            matmul.fp32_precision = "tf32"
        return launch(x, x.new_empty(3, 8))

    for _ in range(3):
        matmul.fp32_precision = "ieee"
        replayed(function, torch.empty(8))
    assert source_of(driver) is None


def test_an_error_ends_the_recording(launch):
    for _ in range(2):
        with pytest.raises(RuntimeError, match="invalid"):
            replayed(torch.Tensor.view, torch.empty(8), 3)
    assert this_thread.recorder is None
    assert torch._C._len_torch_dispatch_stack() == 0


def _sparse_step(x, *_):
    layout = sparse.Layout((torch.randperm(8, device=x.device, generator=_seeded(x)) < 5).view(4, 2))
    return sparse.BlockSparse.from_dense(x.view(256, 128), layout, 64).softmax().to_dense()


def _seeded(x):
    """So that each input has a layout of its own, with as many blocks."""
    return torch.Generator(x.device).manual_seed(x.argmax().item())


WINDOW = foveal.Neighborhood(5)
STEPS = {
    "attention": lambda *t: foveal.attention(*t, foveal.Causal()),
    "small window": lambda *t: foveal.attention(*t, WINDOW),
    "halves": lambda q, k, v: foveal.neighborhood_apply(foveal.neighborhood_scores(q, k, WINDOW), v, WINDOW),
    "sparse": _sparse_step,
}


def _leaves():
    return list(torch.randn(3, 1, 16, 16, 4, 32, device="cuda", dtype=torch.bfloat16).requires_grad_())


def _with_gradients(step, leaves):
    out = step(*leaves)
    return out, *torch.autograd.grad(out, leaves, out.detach(), materialize_grads=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", STEPS)
def test_a_repeated_step_gives_what_a_first_one_does(name):
    for _ in range(OFTEN):
        _with_gradients(STEPS[name], _leaves())
    assert replays() >= 2
    inputs = [_leaves() for _ in range(3)]
    got = [_with_gradients(STEPS[name], leaves) for leaves in inputs]
    replay._known.clear()
    want = [_with_gradients(STEPS[name], leaves) for leaves in inputs]
    assert all(torch.equal(first[0], second[0]) for first, second in zip(got, want, strict=True))
    torch.testing.assert_close(got, want)  # Sums into the query's gradient land in any order.


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_table_that_is_converted_is_replayed_with_its_new_values(dtype):
    def step(query, key, value, table):
        return foveal.attention(query, key, value, WINDOW, bias=foveal.RelativeBias(table))

    inputs = [[*_leaves(), torch.randn(4, 9, 9, device="cuda", dtype=dtype).requires_grad_()] for _ in range(OFTEN)]
    *_, got = (_with_gradients(step, leaves) for leaves in inputs)
    assert replays() == 2
    replay._known.clear()
    assert all(map(torch.equal, got, _with_gradients(step, inputs[-1])))


@pytest.mark.gpu
@pytest.mark.parametrize("own_streams", [False, True])
def test_threads(own_streams):
    def work(tensors):
        with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream() if own_streams else None):
            return [STEPS["attention"](*tensors) for _ in range(10 * OFTEN)]

    inputs = [_leaves() for _ in range(4)]
    wanted = [STEPS["attention"](*tensors) for tensors in inputs]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, inputs))
    torch.cuda.synchronize()
    assert replays() >= 1
    assert all(torch.equal(got, want) for many, want in zip(results, wanted, strict=True) for got in many)


@pytest.mark.gpu
def test_the_tf32_switch_is_followed(matmul):
    tensors, results = [tensor.detach().float() / 3 for tensor in _leaves()], []
    for precision in "ieee", "tf32", "ieee":
        matmul.fp32_precision = precision
        first, *_, last = (foveal.attention(*tensors) for _ in range(OFTEN))
        assert torch.equal(first, last)
        results.append(last)
    assert torch.equal(results[0], results[2])
    assert not torch.equal(results[0], results[1])


@pytest.mark.gpu
def test_graphs_modes_and_deterministic_mode_are_left_alone():
    class Passing(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            return operation(*args, **(kwargs or {}))

    x = torch.zeros(8, device="cuda")
    assert replay._place(x) is not None
    with Passing():
        assert replay._place(x) is None
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        assert replay._place(x + 1) is None
    torch.use_deterministic_algorithms(True)
    try:
        assert replay._place(x) is None
    finally:
        torch.use_deterministic_algorithms(False)
