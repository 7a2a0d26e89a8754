"""What PyTorch learns of a launch: which tensors it wrote, and that it happened."""

import gc
import io

import pytest
import torch
import triton
import triton.language as tl
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from foveal import tile
from foveal.tile import Symbol, Tensor
from foveal.tile import language as ntl
from foveal.tile.auto_tuner import AutoTuner
from tests.support.tile_cases import assert_equal, blockwise, interpreted, numbers, poisoned, result

WIDTH = Symbol("width", constexpr=True)


def double(x, out):
    out = 2 * x


def changes(kernel, *arguments):
    """Which tensors get a new version, at the first launch and at one that was prepared."""
    tensors, seen = [each for each in arguments if isinstance(each, torch.Tensor)], []
    for _ in range(2):
        before = [each._version for each in tensors]
        kernel(*arguments)
        seen.append([each._version > version for each, version in zip(tensors, before, strict=True)])
    assert seen[0] == seen[1]
    return seen[0]


def test_autograd_notices_what_a_kernel_overwrites(device):
    weight = torch.ones(6, device=device, requires_grad=True)
    source, saved = numbers(6, device=device), numbers(8, device=device)
    reads_source, reads_saved = (weight * source).sum(), (weight * saved[:6]).sum()
    blockwise(double)(source, saved[2:])
    reads_source.backward()
    assert_equal(weight.grad, source)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        reads_saved.backward()


@triton.jit
def fetch(pointers):
    return tl.sum(tl.load(pointers)[None, :], 0)


@triton.jit
def put(pointers, value):
    tl.store(pointers, value)


@triton.jit
def put_through_another(pointers, value):
    put(pointers, value)


def an_element(x, out):
    out[1] += x[0]


def the_source(x, out):
    out.source[0] = x.source[1]


def raw_accesses(x, out):
    start, end = x.source.data_ptr(), out.source.data_ptr()
    for _ in range(2):
        end += 1
    ntl.store(end, ntl.load(start).to(x.dtype))


def an_atomic_whose_result_is_used(x, out):
    old = ntl.atomic_add(out.source.data_ptr(), ntl.load(x.source.data_ptr()))
    ntl.atomic_add(out.source.data_ptr() + 1, old)


def triton_functions(x, out):
    put_through_another(out.source.data_ptr() + out.offsets(), x)
    ntl.store(out.source.data_ptr() + out.offsets(), fetch(x.source.data_ptr() + x.offsets()))


@pytest.mark.parametrize(
    "application", [double, an_element, the_source, raw_accesses, an_atomic_whose_result_is_used, triton_functions]
)
def test_only_what_is_written_gets_a_new_version(application, device):
    assert changes(blockwise(application), *(numbers(4, device=device) for _ in range(2))) == [False, True]


def test_an_atomic_inside_a_store_counts(device):
    def application(count, out):
        out = ntl.atomic_add(count.source.data_ptr(), 1.0)

    assert changes(blockwise(application), *(numbers(4, device=device) for _ in range(2))) == [True, True]


def either(x, is_in_place, out):
    if is_in_place:
        x = 2 * x
    else:
        out = 2 * x


def test_a_write_that_is_switched_off_changes_no_version(device):
    kernel = blockwise(either, Tensor(1), Tensor(0, constexpr=True), Tensor(1))
    x, out = numbers(4, device=device), poisoned(4, device=device)
    assert changes(kernel, x, True, out) == [True, False]
    assert changes(kernel, x, False, out) == [False, True]


def test_tuning_changes_only_the_outputs_version(device):
    kernel = blockwise(double, width=tile.block_size(32, 64))
    assert changes(kernel, numbers(99, device=device), poisoned(99, device=device)) == [False, True]


def test_a_refused_launch_changes_no_version(device):
    out = poisoned(4, device=device)
    with pytest.raises(ValueError, match="grids disagree"):
        blockwise(double)(numbers(9, device=device), out)
    assert out._version == 0


def test_inference_tensors_have_no_version_to_change(device):
    with torch.inference_mode():
        assert_equal(result(blockwise(double), numbers(3, device=device)), [2, 4, 6])


def jagged_kernel():
    return tile.make(lambda *each: [x.tile((1, 4)) for x in each], double, [Tensor(2, jagged_dim=1)] * 2)


def test_a_jagged_tensor_and_its_values_get_a_new_version(device):
    offsets, values = torch.tensor([0, 2, 5], device=device), poisoned(5, device=device)
    x, out = (torch.nested.nested_tensor_from_jagged(each, offsets) for each in (numbers(5, device=device), values))
    assert changes(jagged_kernel(), x, out) == [False, True]
    assert values._version > 0


def scale_and_add(x, factor, mode, bias, out):
    if mode == "biased":
        out += bias
    out += factor * x


@pytest.fixture(scope="module")
def function():
    """It updates a tensor that others read before and after, with every kind of argument."""
    tensors = Tensor(1), Tensor(0), Tensor(0, constexpr=True), Tensor(1), Tensor(1)
    kernel = blockwise(scale_and_add, *tensors, width=WIDTH)

    def run(x):
        out, twin = torch.ones_like(x), torch.ones_like(x)
        before = out + x
        kernel(x, 0.5, "biased", x, out, width=4)
        kernel(x, 3, None, torch.empty(0, device="meta"), twin[:], 2)
        return before + 10 * out + 100 * twin

    return run


def wanted(x):
    return 111 + 316 * x


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def exported(function, x):
    return torch.export.export(Module(function), (x,))


TRACERS = [
    pytest.param(lambda f, x: make_fx(f)(x), id="make_fx"),
    pytest.param(lambda f, x: make_fx(f, tracing_mode="symbolic")(x), id="symbolic"),
    pytest.param(lambda f, x: make_fx(f, pre_dispatch=True)(x), id="pre_dispatch"),
    pytest.param(lambda f, x: exported(f, x).module(), id="export"),
    pytest.param(lambda f, x: exported(f, x).run_decompositions().module(), id="functional"),
    pytest.param(lambda f, x: torch.compile(f, backend="aot_eager"), id="compile"),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trace", TRACERS)
def test_a_trace_keeps_the_launch(trace, function, device):
    traced = trace(function, torch.zeros(6, device=device))
    if isinstance(traced, torch.fx.GraphModule):
        traced.graph.eliminate_dead_code()
        traced.recompile()
    x = numbers(6, device=device)
    assert_equal(traced(x), wanted(x))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="PyTorch 2.16 has no TorchScript")
@pytest.mark.filterwarnings("ignore")
def test_torchscript_needs_a_custom_operator(function, device):
    x = numbers(6, device=device)
    with pytest.raises(RuntimeError, match=r"jit\.trace cannot keep the tile kernel scale_and_add"):
        torch.jit.trace(function, x)
    wrapped = torch.library.custom_op(
        f"tile_tests::on_{device}", function, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    assert_equal(torch.jit.trace(lambda x: wrapped(x), 0 * x)(x), wanted(x))


def test_modes_see_the_launch(function, device):
    class Dispatches(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(str(operator))
            return operator(*args, **(kwargs or {}))

    class Functions(TorchFunctionMode):
        __torch_function__ = Dispatches.__torch_dispatch__

    x = numbers(6, device=device)
    for mode in Dispatches, Functions:
        seen = []
        with mode():
            out = function(x)
        assert_equal(out, wanted(x))
        assert seen.count("foveal.tile_kernel.default") == 2


@pytest.mark.parametrize("mode", [lambda: FlopCounterMode(display=False), lambda: torch.device("cpu")])
def test_a_launch_under_a_mode_is_like_any_other(mode, device):
    x, out = numbers(5, device=device).requires_grad_(), poisoned(5, device=device)
    offsets, values = torch.tensor([0, 2, 5], device=device), poisoned(5, device=device)
    nested = [torch.nested.nested_tensor_from_jagged(each, offsets) for each in (x.detach(), values)]
    with mode():
        assert changes(blockwise(double), x, out) == changes(jagged_kernel(), *nested) == [False, True]
        with pytest.raises(ValueError, match="grids disagree"):
            blockwise(double)(x, out[:1])
        with pytest.raises(ValueError, match="out must be on a CPU or a GPU"):
            blockwise(double)(x, out.to("meta"))
        with pytest.raises(TypeError, match=r"out must be a torch\.Tensor"):
            blockwise(double)(x, 1)
    assert not out.requires_grad
    assert_equal(out, 2 * x.detach())
    assert_equal(values, out)


@interpreted
def test_fake_tensors_launch_nothing(function):
    with FakeTensorMode():
        assert function(torch.empty(2**40)).shape == (2**40,)


@interpreted
def test_a_symbolic_size_is_not_frozen_into_a_trace():
    def application(x, count, out):
        out = x / count

    kernel = blockwise(application, Tensor(1), Tensor(0), Tensor(1), width=WIDTH)
    with pytest.raises(TypeError, match=r"count must be .* got SymInt"):
        make_fx(lambda x: result(kernel, x, x.shape[0], width=4), tracing_mode="symbolic")(numbers(3))
    with pytest.raises(TypeError, match="width is compiled in"):
        make_fx(lambda x: result(kernel, x, 1, width=x.shape[0]), tracing_mode="symbolic")(numbers(3))


@interpreted
def test_transforms_that_hide_the_memory_are_refused():
    kernel = blockwise(double)
    with pytest.raises(TypeError, match="must hold its own values"):
        torch.func.functionalize(lambda x: result(kernel, x))(numbers(3))
    with pytest.raises(torch.fx.proxy.TraceError):
        torch.fx.symbolic_trace(lambda x, out: kernel(x, out))


@interpreted
def test_a_trace_that_outlives_its_kernel_says_so():
    kernels, file = [blockwise(double)], io.BytesIO()
    torch.export.save(exported(lambda x: result(kernels[0], x), numbers(3)), file)
    file.seek(0)
    loaded = torch.export.load(file).module()
    assert_equal(loaded(numbers(3)), [2, 4, 6])
    kernels[0] = blockwise(double)
    gc.collect()
    with pytest.raises(RuntimeError, match="tile kernel double that was traced no longer exists"):
        loaded(numbers(3))


def test_a_trace_holds_none_of_a_tuners_trials(device):
    def add(x, out):
        out += x

    kernels = [blockwise(add, width=width) for width in (2, 4)]
    tuner = AutoTuner(kernels, ["traced-2", "traced-4"])

    def run(x):
        out = torch.ones_like(x)
        tuner(x, out)
        return out

    traced = make_fx(run)(torch.zeros(3, device=device))
    assert_equal(traced(numbers(3, device=device)), [2, 3, 4])
    assert traced.code.count("foveal.tile_kernel") == 1
