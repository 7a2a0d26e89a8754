"""Where tests run. Without a GPU, the portable kernels run in Triton's interpreter."""

import collections
import contextlib
import hashlib
import importlib.util
import os
import tempfile

import numpy as np
import pytest
import torch

from foveal import _runtime
from foveal._core import dispatch
from foveal._morphology import dilation_passes
from foveal._runtime import binding
from foveal.sparse import _passes as sparse_passes
from tests.support.interpreter import quicken
from tests.support.sparse_cases import Maker
from tests.support.targets import on

HAS_GPU = torch.cuda.is_available()
HAS_HOPPER = HAS_GPU and not torch.version.hip and torch.cuda.get_device_capability() == (9, 0)
HAS_TRITON = importlib.util.find_spec("triton") is not None
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
if HAS_TRITON:  # A kernel keeps the mode in which it was imported, and some tests turn the interpreter off.
    for backend, names in ("hopper", "forward backward halos"), ("portable", "forward backward decoding"):
        for name in names.split():
            importlib.import_module(f"foveal._core.kernels.{backend}.{name}")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
_CACHE = tempfile.TemporaryDirectory(prefix="foveal-tests-")  # Removed at exit.
os.environ["FOVEAL_CACHE_DIR"] = _CACHE.name

_USUAL = [
    on("eager", "cpu", "float32"),
    on("portable", "cpu", "float32"),
    on("portable", "cuda", "bfloat16"),
    on("hopper", "cuda", "bfloat16"),
]
_OTHERS = [
    *(on("eager", "cpu", dtype) for dtype in ("float16", "bfloat16", "float64")),
    *(on("eager", "cuda", dtype) for dtype in ("bfloat16", "float32", "float64")),
    *(on("portable", "cuda", dtype) for dtype in ("float16", "float32")),
    on("portable", "cpu", "float16"),
    on("hopper", "cuda", "float16"),
]


@pytest.fixture(params=_USUAL)
def target(request):
    """Every backend, in one dtype."""
    return request.param


@pytest.fixture(params=_USUAL + _OTHERS)
def any_target(request):
    """Every backend, device and dtype."""
    return request.param


@pytest.fixture(params=[_USUAL[0], _USUAL[3]])
def native(request):
    """The first choice on each device, for what does not depend on the backend."""
    return request.param


@pytest.fixture(params=_USUAL[1:3])
def portable(request):
    return request.param


@pytest.fixture(params=_USUAL[2:])
def gpu(request):
    return request.param


@pytest.fixture(
    params=[pytest.param("cpu", marks=pytest.mark.interpreter), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def device(request):
    """For kernels in the tile language, which Triton's interpreter runs on CPU tensors."""
    return request.param


@pytest.fixture
def serve_by():
    """`serve_by(backend, *operations)` has that backend serve those operations, or all, until the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda backend, *operations: stack.enter_context(dispatch.override(backend, *operations))


def _dilating(request, serve_by):
    serve_by(request.param.backend, dilation_passes.KERNELS)
    return request.param


@pytest.fixture(params=_USUAL[:3])
def dilating(request, serve_by):
    """Has each of dilation's backends serve it, in one dtype."""
    return _dilating(request, serve_by)


@pytest.fixture(params=_USUAL[:3] + _OTHERS[:-1])
def any_dilating(request, serve_by):
    """The same in every dtype."""
    return _dilating(request, serve_by)


_SPARSE = _USUAL[:3]
_OTHER_SPARSE = [
    *(on("eager", "cpu", dtype) for dtype in ("float16", "bfloat16", "float64")),
    *(on("portable", "cuda", dtype) for dtype in ("float16", "float32")),
    on("portable", "cpu", "float16"),
    on("eager", "cuda", "float64"),
]


def _sparse_maker(request, serve_by):
    serve_by(request.param.backend, sparse_passes.SUMMING, sparse_passes.MOVING, sparse_passes.SCATTERING)
    return Maker(*request.param)


@pytest.fixture(params=_SPARSE)
def make(request, serve_by):
    """Makes operands for `foveal.sparse`, and has each of its backends serve them, in one dtype."""
    return _sparse_maker(request, serve_by)


@pytest.fixture(params=_SPARSE + _OTHER_SPARSE)
def make_any(request, serve_by):
    """The same in every dtype."""
    return _sparse_maker(request, serve_by)


@pytest.fixture(params=_SPARSE[::2])
def make_native(request):
    """The same for the first choice on each device."""
    return Maker(*request.param)


@pytest.fixture(autouse=True)
def _isolate():
    torch.manual_seed(0)
    _runtime.clear()  # Tests change how calls are planned.
    yield
    if HAS_GPU and torch.cuda.memory_reserved() > 1 << 30:  # Workers share the GPU.
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def _symmetric_products(request, monkeypatch):
    """A GPU rounds `a @ b.T` and `(b @ a.T).T` alike, which float32 backward relies on. NumPy's BLAS does not."""
    if request.node.get_closest_marker("interpreter"):
        matmul = np.matmul
        monkeypatch.setattr(np, "matmul", lambda a, b, dtype: matmul(a, b, dtype=np.float64).astype(dtype))


def _types(argument):
    if isinstance(argument, _runtime.Descriptor):
        return argument.base.dtype, tuple(argument.form.block_shape)
    if isinstance(argument, tuple):
        return tuple(map(_types, argument))
    return getattr(argument, "dtype", None) or type(argument) is float


@pytest.fixture(autouse=True, scope="session")
def _configs_settle_types():
    """A kernel is compiled once per config, and would misread a later argument of another type."""
    if not HAS_TRITON:
        yield
        return
    launch, seen = _runtime.Planner.launch, {}

    def checked(planner, kernel, programs, config, *arguments):
        types = _types(arguments)
        assert seen.setdefault((kernel, config), types) == types, config
        launch(planner, kernel, programs, config, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_runtime.Planner, "launch", checked)
        if not HAS_GPU:
            quicken(patch)
        yield


@pytest.fixture
def matmul():
    """PyTorch's switches for products, with TF32's put back afterwards."""
    before = torch.backends.cuda.matmul.fp32_precision
    yield torch.backends.cuda.matmul
    torch.backends.cuda.matmul.fp32_precision = before


@pytest.fixture
def deterministic(monkeypatch):
    """Also fills new tensors with NaN, which shows any element that is left unwritten."""

    def filling(device):
        return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)

    monkeypatch.setattr(binding, "allocator_for", filling)
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run what would take CI past 15 minutes")


_ALWAYS_INTERPRETED = {
    "test_extreme_sinks[portable-cpu-float16-50.0-1e+30]",
    "test_no_keys_at_all[portable-cpu-float32-extras]",
    "test_relative_bias[portable-cpu-float32-23-]",
    "test_results_are_those_of_one_mask[portable-cpu-float32-causal]",
    "test_softcaps[portable-cpu-float32-10000.0-1]",
    "test_views_of_a_bias[portable-cpu-float32-transposed]",
}
"""Their tests skip most other cases as too slow, and could otherwise be left with none."""


def _digest(item):
    return hashlib.sha256(item.name.encode()).digest()


TOO_SLOW_FOR_CI = (
    "test_each_family_compiles[extra-tokens]",
    "test_each_family_compiles[latent]",
    "test_each_family_compiles[portable-on-amd]",
    "test_each_family_compiles[unfused-and-dilation]",
    "test_what_is_not_finite_stays_in_its_sequence[portable-cpu-float16-Lengths-plann",
    "test_the_flash_backends_of_diffusers[cpu",
    "test_ring_flash_attn[",
    "test_a_broken_need_is_excused_only_if_there_is_nothing_to_write",
    "test_a_launcher_is_copied_as_a_function_is",
    "test_many_processes_start_at_once",
    "test_attention_at_random_lengths",
    "test_a_package_gives_the_eager_results",
    "test_sources_compile_as_c_and_as_cpp_with_the_shared_header",
    "test_the_default_is_in_the_home_and_is_made_private",
    "test_a_table_and_extra_tokens[eager-cpu-float32-window]",
    "test_each_family_compiles[decoding-and-listing]",
    "test_a_mask_from_compiled_code_may_be_edited_between_calls[compiled",
    "test_a_table_and_extra_tokens[eager-cpu-float32-s",
    "test_one_launch_plans_the_blocks_and_windows[portable-cpu",
    "test_cpu_memory[grouped-heads]",
    "test_a_moved_sequence_with_options_that_read_token_numbers[portable-cpu",
    "test_causal_builders_and_patterns_agree[portable-cpu",
    "test_a_module_in_onnx_runtime[partition-static]",
    "test_what_is_not_finite_stays_in_its_sequence[portable-cpu-float16-Lengths-alone]",
    "test_each_document_has_its_own_means[portable-cpu",
    "test_of_processes_that_build_at_once_one_compiles",
    "test_a_kernel_that_needs_32_bits_refuses_larger_tensors",
    "test_the_morphological_classifier_learns_digits",
    "test_a_home_that_cannot_be_written",
    "test_compile_before_any_layout_is_derived",
)
"""The starts of names that count as marked `thorough`."""


def pytest_collection_modifyitems(items):
    """Leaves most of `portable`'s interpreted cases to a thorough run, as the interpreter is slow.

    The digest of a case's name decides, so other cases and their order do not matter, except that a test always keeps
    the case with its lowest digest. A test that names a `sample` keeps that instead.
    """
    tests = collections.defaultdict(list)
    for item in items:
        if item.name.startswith(TOO_SLOW_FOR_CI):
            item.add_marker(pytest.mark.thorough)
        if "portable-cpu" not in item.name or item.get_closest_marker("thorough") or item.get_closest_marker("skip"):
            continue
        if item.get_closest_marker("sample"):
            item.add_marker(pytest.mark.thorough)
        else:
            tests[item.path, item.originalname].append(item)
    for cases in tests.values():
        for item in sorted(cases, key=_digest)[1:]:
            if _digest(item)[0] >= 256 // 16 and item.name not in _ALWAYS_INTERPRETED:
                item.add_marker(pytest.mark.thorough)


def _is_sampled(item):
    return any(item.callspec.id in sample.args for sample in item.iter_markers("sample"))


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Refuses a `sample` that names no case, since its test would leave CI unnoticed."""
    made = yield
    if isinstance(made, list) and made and (sample := made[0].get_closest_marker("sample")) and sample.args:
        runnable = (item for item in made if not item.get_closest_marker("skip"))
        assert any(map(_is_sampled, runnable)), f"{made[0].originalname} has no case to run among {sample.args}"
    return made


def pytest_runtest_setup(item):
    if item.get_closest_marker("hopper") and not HAS_HOPPER:
        pytest.skip("needs a Hopper GPU")
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("interpreter") and (HAS_GPU or not HAS_TRITON):
        pytest.skip("the kernels run on the GPU instead" if HAS_GPU else "needs Triton")
    if item.get_closest_marker("thorough") and not (item.config.getoption("thorough") or _is_sampled(item)):
        pytest.skip("runs with --thorough")
