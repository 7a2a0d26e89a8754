"""Which kernel serves a call. A Triton that cannot build one costs speed and one warning, never a result."""

import subprocess
import sys
import warnings

import pytest
import torch

import foveal
from foveal import Causal, Neighborhood, _runtime
from foveal._core import dispatch, passes
from foveal._core.patterns import Everything
from foveal._core.planning.problem import Hardware, describe
from foveal._errors import CompileError
from foveal._runtime import Kernel, binding
from tests.support.reference import compare

triton = pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def _forget_warnings(monkeypatch):
    monkeypatch.setattr(dispatch, "_warned", set())


@pytest.fixture
def pretended_hopper(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(Hardware, "of", lambda _: Hardware("sm_90", 132, 227 << 10))


def _break(monkeypatch, *kernels):
    for kernel in kernels:
        monkeypatch.setattr(kernel, "_loaded", {})
        monkeypatch.setattr(kernel, "compile", lambda *_: triton.language.warp_specialize)


def _warnings_of(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
        call()
    return [str(warning.message) for warning in caught if "foveal" in str(warning.message)]


@pytest.mark.usefixtures("pretended_hopper")
@pytest.mark.parametrize(
    ("queries", "keys", "pattern", "named", "backend", "kernel"),
    [
        ((1000,), (1000,), Causal(), None, "hopper", "hopper tiled"),
        ((1000,), (1000,), Causal(), "portable", "portable", "portable tiled"),
        ((1,), (1000,), None, None, "portable", "portable decoding"),
        ((1,), (1000,), None, "hopper", "hopper", "portable decoding"),
        ((256, 256), (256, 256), Neighborhood(7), None, "hopper", "hopper halo"),
        ((14, 14), (14, 14), Neighborhood(7), None, "portable", "portable small-window"),
        ((1000,), (1000,), None, "eager", "eager", "eager"),
    ],
)
def test_explain_names_the_kernel_that_runs(queries, keys, pattern, named, backend, kernel):
    query, key = (torch.zeros(2, *tokens, 4, 32, dtype=torch.bfloat16, device="meta") for tokens in (queries, keys))
    explanation = foveal.explain(query, key, key, pattern, backend=named)
    assert (explanation.backend, explanation.kernel) == (backend, kernel)
    assert f"kernel: {kernel}" in str(explanation)


def _load(error):
    def fail(*_):
        try:
            raise error
        except Exception as cause:
            raise triton.CompilationError("step(x)", None, repr(cause)) from None

    kernel = Kernel(None)
    kernel.compile = fail
    kernel.load(None, None, ())


def _raised(function):
    with pytest.raises((AttributeError, NameError)) as caught:
        function()
    return caught.value


def test_a_compile_error_names_its_root_cause():
    with pytest.raises(CompileError, match=r"AttributeError: .* no attribute 'warp_specialize'"):
        _load(_raised(lambda: triton.language.warp_specialize))


@pytest.mark.parametrize("typo", [lambda: row_mxa, lambda: Causal().aling], ids=["name", "attribute"])  # noqa: F821
def test_a_typo_in_a_kernel_is_no_reason_to_fall_back(typo):
    with pytest.raises(triton.CompilationError, match=r"row_mxa|aling"):
        _load(_raised(typo))


@pytest.mark.parametrize(
    ("source", "error"),
    [("import foveal\nfoveal.atention", AttributeError), ("from foveal import atention", ImportError)],
)
def test_nor_is_one_in_its_module(tmp_path, monkeypatch, source, error):
    (tmp_path / "_misspelt.py").write_text(source)
    monkeypatch.setattr(foveal, "__path__", [*foveal.__path__, str(tmp_path)])
    operation = dispatch.portable_or_eager("_misspelt", None, lambda _: None)
    with pytest.raises(error, match="atention"):
        operation.choose(dispatch.Site(torch.device("cpu"), torch.float32), "portable")


@pytest.mark.usefixtures("pretended_hopper")
@pytest.mark.parametrize("source", ["import triton\ntriton.gone", "from triton import gone", "import triton.gone"])
def test_a_name_that_triton_has_dropped_costs_one_warning(tmp_path, monkeypatch, source):
    (tmp_path / "_outdated.py").write_text(source)
    monkeypatch.setattr(foveal, "__path__", [*foveal.__path__, str(tmp_path)])
    operation, site = dispatch.portable_or_eager("_outdated", None, lambda _: None), dispatch.Site("cpu", None)
    (message,) = _warnings_of(lambda: operation.call(site, "forward"))
    assert "'portable' cannot be imported" in message
    assert "gone" in message


@pytest.mark.hopper
@pytest.mark.parametrize("which", ["forward", "backward"])
def test_portable_takes_over_on_a_hopper_gpu(monkeypatch, which):
    _break(monkeypatch, pytest.importorskip(f"foveal._core.kernels.hopper.{which}")._kernel)
    inputs = [torch.randn(2, 200, 2, 32, device="cuda", dtype=torch.bfloat16) for _ in range(3)]
    (message,) = _warnings_of(lambda: compare(inputs, Causal()))
    assert "'hopper' cannot compile" in message
    assert "warp_specialize" in message
    with pytest.raises(foveal.UnsupportedError, match="cannot compile"):
        foveal.attention(*inputs, Causal(), backend="hopper")
    assert foveal.explain(*inputs, Causal()).backend == "portable"
    assert foveal.explain(*(tensor.half() for tensor in inputs), Causal()).backend == "hopper"


@pytest.mark.usefixtures("pretended_hopper")
def test_each_backend_gives_way_with_one_warning(monkeypatch):
    modules = (pytest.importorskip(f"foveal._core.kernels.{name}.forward") for name in ("hopper", "portable"))
    _break(monkeypatch, *(module._kernel for module in modules))
    monkeypatch.setattr(binding, "compile_together", lambda *_: None)
    inputs = [torch.randn(1, 20, 1, 32).half() for _ in range(3)]
    first, second = _warnings_of(lambda: compare(inputs, Causal()))
    assert "'hopper' cannot compile" in first
    assert "'portable' cannot compile" in second
    assert foveal.explain(*inputs, Causal()).backend == "eager"
    _runtime.clear()
    with dispatch.override("portable"), pytest.raises(foveal.UnsupportedError, match="warp_specialize"):
        foveal.attention(*inputs, Causal())


@pytest.mark.usefixtures("pretended_hopper")
@pytest.mark.parametrize(
    ("dtype", "dim", "reason"), [(torch.float64, 8, "got torch.float64"), (torch.float32, 584, "to 576, got 584")]
)
def test_a_gpu_call_that_no_kernel_supports_warns_once_unless_it_names_eager(dtype, dim, reason):
    x = torch.ones(1, 5, 1, dim, dtype=dtype, requires_grad=True)
    assert _warnings_of(lambda: foveal.attention(x, x, x, backend="eager").sum().backward()) == []
    (message,) = _warnings_of(lambda: foveal.attention(x, x, x).sum().backward())
    assert "runs in PyTorch's operations" in message
    assert reason in message


def _fail_unless_eager(choice, problem):
    if choice.backend != "eager":
        raise CompileError("cannot compile")
    return choice.backend


@pytest.mark.usefixtures("pretended_hopper")
def test_a_failure_costs_other_operations_nothing():
    first, second = (dispatch.portable_or_eager(module, None, lambda _: None) for module in ("_errors", "_flops"))
    site = dispatch.Site("cpu", None)
    assert len(_warnings_of(lambda: first.serve(site, None, _fail_unless_eager))) == 1
    assert second.choose(site, None).backend == "portable"
    assert len(_warnings_of(lambda: second.serve(site, None, _fail_unless_eager))) == 1


@pytest.mark.usefixtures("pretended_hopper")
def test_forward_gives_way_with_its_backward():
    """It would go on saving only what the failed backward reads."""
    problem = describe((1, 20, 1, 32), (1, 20, 1, 32), torch.float16, torch.device("cpu"), Everything(), None)
    assert passes.FORWARD.choose(problem, None).backend == "hopper"
    assert len(_warnings_of(lambda: passes.BACKWARD.serve(problem, None, _fail_unless_eager))) == 2
    assert passes.FORWARD.choose(problem, None).backend == "eager"


def test_the_cpu_needs_no_triton():
    code = (
        f"import sys; sys.path = {sys.path}; sys.modules['triton'] = None; import foveal, torch;"
        "x = torch.ones(1, 5, 1, 4, requires_grad=True); "
        "foveal.attention(x, x, x).sum().backward(); print(x.grad.sum())"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "tensor(20." in result.stdout, result.stderr
