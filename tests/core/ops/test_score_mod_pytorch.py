"""`score_mod` under PyTorch's compiler, exporter, transforms, checkpoints and CUDA graphs."""

import io
import os
import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import foveal
from foveal import Causal
from tests.core.tracing.test_tracing import FUNCTIONS
from tests.support.paths import ROOT


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.factor = torch.nn.Parameter(torch.randn(2, 9)), 0.5

    def forward(self, x, times):
        def score_mod(s, b, h, i, j):
            distance = (i - j + x.shape[1]) % 9
            return torch.tanh(s * self.factor) + self.table[h][distance] - (times[b, i] - times[b, j]).abs()

        return foveal.attention(x, x, x, Causal(), score_mod=score_mod)


def _inputs(target, tokens=21):
    return target.randn(3, tokens, 2, 32).requires_grad_(), torch.randn(
        3, tokens, device=target.device
    ).requires_grad_()


def _results(function, layer, inputs):
    out = function(*inputs)
    return out, *torch.autograd.grad(out.float().square().sum(), [*inputs, *layer.parameters()])


def _assert_same(function, layer, inputs, owner=None):
    tolerance = {"atol": 1e-2, "rtol": 2e-2} if inputs[0].is_cuda else {"atol": 1e-5, "rtol": 1e-5}
    torch.testing.assert_close(_results(function, owner or layer, inputs), _results(layer, layer, inputs), **tolerance)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.thorough)])
def test_new_sizes_and_values_compile_nothing_and_new_numbers_are_not_stale(native, backend):
    layer, counter = Layer().to(native.device), CompileCounterWithBackend(backend)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    counts = []
    for tokens in 21, 150:
        _assert_same(compiled, layer, _inputs(native, tokens))
        layer.table.detach().normal_()
        counts.append(counter.frame_count)
    assert counts[0] == counts[1]
    layer.factor = 2.0
    _assert_same(compiled, layer, _inputs(native))


@pytest.mark.sample("own derivative")
@pytest.mark.thorough
@pytest.mark.parametrize("name", FUNCTIONS)
def test_python_and_autograd_in_a_compiled_function(name):
    def attend(x):
        return foveal.attention(x, x, x, score_mod=FUNCTIONS[name])

    x, compiled = (
        torch.randn(2, 6, 2, 8, requires_grad=True),
        torch.compile(attend, fullgraph=True, backend="aot_eager"),
    )
    torch.testing.assert_close(*(_results(each, torch.nn.Module(), [x]) for each in (compiled, attend)))


def test_a_row_of_another_length_compiles_again():
    def attend(x, places):
        return foveal.attention(x, x, x, score_mod=lambda s, b, h, i, j: s + (places[i] * places[j]).sum())

    compiled, x = torch.compile(attend, fullgraph=True, dynamic=True, backend="eager"), torch.randn(2, 9, 2, 8)
    for places in torch.randn(9, 3), torch.randn(9, 5):
        torch.testing.assert_close(compiled(x, places), attend(x, places))


@pytest.mark.parametrize("breaks", [False, True])
def test_compiled_code_runs_what_no_kernel_can(breaks):
    def score_mod(s, b, h, i, j):
        if breaks:
            torch._dynamo.graph_break()
        return torch.stack([s, j - i]).sort().values[1]

    def attend(x):
        return foveal.attention(x, x, x, score_mod=score_mod, backend="eager")

    x, compiled = (
        torch.randn(2, 6, 2, 8, requires_grad=True),
        torch.compile(attend, fullgraph=not breaks, backend="aot_eager"),
    )
    torch.testing.assert_close(*(_results(each, torch.nn.Module(), [x]) for each in (compiled, attend)))


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_an_exported_program_is_saved_and_trained(native, strict):
    layer, tokens, file = Layer().to(native.device), torch.export.Dim("tokens", min=4, max=999), io.BytesIO()
    with torch.no_grad():
        exported = torch.export.export(layer, _inputs(native), dynamic_shapes=[{1: tokens}] * 2, strict=strict)
    torch.export.save(exported, file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    _assert_same(loaded, layer, _inputs(native, 40), loaded)


@pytest.mark.thorough
def test_aot_inductor(native, tmp_path):
    layer, inputs = Layer().to(native.device), tuple(each.detach() for each in _inputs(native))
    path = torch._inductor.aoti_compile_and_package(
        torch.export.export(layer, inputs), package_path=str(tmp_path / "a.pt2")
    )
    torch.testing.assert_close(torch._inductor.aoti_load_package(path)(*inputs), layer(*inputs))


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_a_checkpoint(native, compiles):
    layer = Layer().to(native.device)

    def checkpointed(*inputs):
        return checkpoint(layer, *inputs, use_reentrant=False)

    function = torch.compile(checkpointed, fullgraph=True, backend="aot_eager") if compiles else checkpointed
    _assert_same(function, layer, _inputs(native))


def test_a_checkpoint_around_an_autograd_function():
    def attend(x):
        return foveal.attention(x, x, x, score_mod=FUNCTIONS["own derivative"])

    x, functions = (
        torch.randn(2, 6, 2, 8, requires_grad=True),
        (attend, lambda x: checkpoint(attend, x, use_reentrant=False)),
    )
    torch.testing.assert_close(*(_results(each, torch.nn.Module(), [x]) for each in functions))


def test_grad_and_vmap_over_a_captured_tensor(native):
    layer, (x, times) = Layer().to(native.device), _inputs(native)

    def loss(times):
        return layer(x, times).float().square().sum()

    many = torch.stack([times, -2 * times]).detach()
    want = [torch.autograd.grad(loss(each.requires_grad_()), each)[0] for each in many.clone().unbind()]
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss))(many), torch.stack(want), atol=1e-3, rtol=1e-3)


def test_an_edit_before_backward_raises(native):
    layer, inputs = Layer().to(native.device), _inputs(native)
    out = layer(*inputs)
    layer.table.detach().zero_()
    with pytest.raises(RuntimeError, match="inplace"):
        out.sum().backward()


def test_modes_and_autocast(native):
    layer, inputs = Layer().to(native.device), _inputs(native)
    with torch.inference_mode():
        want = layer(*inputs)
    with FlopCounterMode(display=False) as counter, torch.device(native.device):
        torch.testing.assert_close(layer(*inputs), want)
    assert counter.get_total_flops() == 3 * 2 * (21 * 22 // 2) * 4 * 32
    with torch.autocast(native.device, torch.bfloat16):
        got = layer(*inputs)
    torch.testing.assert_close(got, layer(inputs[0].bfloat16(), inputs[1]))


@pytest.mark.gpu
def test_a_cuda_graph_reads_new_values_and_nothing_waits():
    x, ids, table = torch.randn(1, 300, 2, 64).cuda().bfloat16(), torch.arange(300).cuda() // 70, torch.randn(9).cuda()

    def attend():
        pattern = foveal.Predicate(lambda b, h, i, j: ids[i] == ids[j])
        return foveal.attention(x, x, x, pattern, score_mod=lambda s, b, h, i, j: s + table[ids[j] + i % 2])

    attend()
    torch.cuda.set_sync_debug_mode("error")
    try:
        attend()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attend()
    ids.floor_divide_(2)
    table.normal_()
    graph.replay()
    assert torch.equal(out, attend())


_BAD_INDEX = """
import torch, foveal
x, table = torch.randn(1, 200, 2, 64, device="cuda").bfloat16(), torch.randn(100, device="cuda")
foveal.attention(x, x, x, foveal.Window(99, 0), score_mod=lambda s, b, h, i, j: s + table[i - j]).sum().item()
print("hidden pairs pass", flush=True)
foveal.attention(x, x, x, foveal.Window(100, 0), score_mod=lambda s, b, h, i, j: s + table[i - j]).sum().item()
"""


@pytest.mark.gpu
def test_a_bad_index_fails_an_assertion():
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    done = subprocess.run([sys.executable, "-c", _BAD_INDEX], capture_output=True, text=True, env=environment)
    assert "hidden pairs pass" in done.stdout
    assert "device-side assert" in done.stderr
