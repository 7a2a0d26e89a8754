"""`torch.onnx.export`, run in ONNX Runtime. Random calls check the exported operations without the exporter."""

import math
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import foveal
from foveal import Alibi, Causal, Lengths, Mask, Neighborhood, OnGrid, Partition, Prefix, RelativeBias, Window
from foveal._core import onnx
from tests.support.reference import dense_attention
from tests.support.targets import Target

ON_CPU = Target("eager", "cpu", torch.float64)
thorough = pytest.mark.thorough


@pytest.fixture
def exporting(monkeypatch):
    monkeypatch.setattr(onnx, "is_exporting", lambda: True)
    with _Largest():  # As under the exporter, calls then take no shortcut.
        yield


def _random_grid(draw):
    queries, keys, windows = [], [], []
    for _ in range(draw.randint(1, 3)):
        size, dilation, edge = draw.randint(1, 4), draw.choice([1, 1, 2, 3]), draw.choice(["shift", "cut", "wrap"])
        members = draw.randint(1 if edge == "cut" else size, size + 3)
        keys.append(members * dilation + draw.randrange(1 if edge == "wrap" else dilation))
        queries.append(keys[-1] if draw.random() < 0.8 else draw.randint(1, 12))
        is_same = queries[-1] == keys[-1]
        causal = is_same and edge != "wrap" and draw.random() < 0.3
        windows.append((size, draw.randint(1, size) if is_same else 1, dilation, causal, edge))
    size, *rest = zip(*windows, strict=True)
    pattern = Neighborhood(size, **dict(zip(("stride", "dilation", "causal", "edge"), rest, strict=True)))
    if queries == keys and draw.random() < 0.3:
        pattern = Partition(size, draw.randint(-2, 5))
    fits = queries == keys and all(
        e != "wrap" or n + s - 1 <= k // d for (n, s, d, _, e), k in zip(windows, keys, strict=True)
    )
    return queries, keys, pattern, {"bias": RelativeBias(ON_CPU.randn(4, *(2 * n - 1 for n in size)))} if fits else {}


def _random_sequence(draw):
    (queries, keys), align = (draw.randint(1, 40) for _ in range(2)), draw.choice(["start", "end"])
    window, chunks = Window(draw.randint(0, 9), draw.randint(0, 4), align), Partition(draw.randint(1, 9), 2, align)
    patterns = [None, window, chunks, Window(5, None, align) & Causal(align), window | Prefix(3) | chunks]
    patterns += [(window | Prefix(0)) & Causal(align), window & Mask(torch.rand(2, 1, queries, keys) < 0.5)]
    options = {
        "bias": (ON_CPU.randn(4, 1, keys), Alibi(ON_CPU.randn(2, 4), align)),
        "softcap": 2.0,
        "sink": ON_CPU.randn(4),
        "scale": -0.3,
    }
    options = dict(draw.sample(list(options.items()), 2))
    if draw.random() < 0.3:
        options |= {"extra_key": ON_CPU.randn(2, 3, 2, 4), "extra_value": ON_CPU.randn(2, 3, 2, 4)}
        options["extra_mask"] = torch.rand(2, 3) < 0.5
    return [queries], [keys], draw.choice(patterns), options


@pytest.mark.parametrize("make", [_random_grid, _random_sequence])
def test_random_calls(exporting, make):
    for seed in range(100):
        queries, keys, pattern, options = make(random.Random(seed))
        if math.prod(keys) < 400:
            inputs = ON_CPU.inputs(queries, keys, heads=4, kv_heads=2, dim=4)
            got = foveal.attention(*inputs, pattern, return_lse=True, **options)
            torch.testing.assert_close(got, dense_attention(*inputs, pattern, **options), msg=f"{seed}: {pattern}")


class _Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, _types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        self.elements = max(self.elements, result.numel() if torch.is_tensor(result) else 0)
        return result


@pytest.mark.parametrize(
    ("shape", "pattern", "window"),
    [
        ((200, 200), Neighborhood(7, dilation=2), 49),
        ((200, 200), Partition(7, 3), 49),
        ((40001,), OnGrid(Neighborhood(7), (200, 200), 1), 49),
        ((40000,), (Window(99, 0) | Prefix(4)) & Causal(), 100),
    ],
    ids=["neighborhood", "partition", "on a grid", "sinks"],
)
def test_memory_follows_the_window(exporting, shape, pattern, window):
    query = torch.empty(1, *shape, 1, 16, device="meta")
    with _Largest() as largest:
        foveal.attention(query, query, query, pattern)
    assert largest.elements < 4 * window * math.prod(shape)


MODELS = {  # A pattern, whether it has a table, and two token shapes.
    "neighborhood": (Neighborhood((5, 3), dilation=(1, 2), edge=("shift", "wrap")), True, (17, 16), (6, 22)),
    "partition": (Partition((4, 4), 2), True, (12, 13), (3, 21)),
    "video": (Neighborhood((2, 4, 3), stride=(1, 2, 1), causal=(True, False, False)), False, (5, 9, 8), (2, 11, 4)),
    "on a grid": (OnGrid(Neighborhood(3), (6, 7), 1), True, (47,), (50,)),
    "sinks": ((Window(9, 0) | Prefix(2)) & Causal(), False, (50,), (7,)),
    "dense": (None, False, (20,), (9,)),
}


def _run(model, example, dynamic_shapes=None):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    proto = torch.onnx.export(model.eval(), example, dynamic_shapes=dynamic_shapes, verbose=False).model_proto
    assert {node.domain for node in proto.graph.node} == {""}
    session = runtime.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0])


@pytest.mark.parametrize("is_dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", [pytest.param(each, marks=() if each == "partition" else thorough) for each in MODELS])
def test_a_module_in_onnx_runtime(name, is_dynamic):
    pattern, has_table, shape, other = MODELS[name]
    model, x = foveal.nn.Attention(16, 4, pattern, kv_heads=2, relative_bias=has_table), torch.randn(2, *shape, 16)
    if has_table:
        torch.nn.init.normal_(model.rpb)
    run = _run(model, (x,), (dict.fromkeys(range(x.ndim - 1), torch.export.Dim.DYNAMIC),) if is_dynamic else None)
    for each in [x, torch.randn(1, *other, 16)][: 1 + is_dynamic]:
        torch.testing.assert_close(run(each), model(each))


class _Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@thorough
def test_options_in_onnx_runtime():
    def attend(x):
        options = {"sink": x[0, 0, :, 0], "extra_key": x[:, :2], "extra_value": x[:, 2:4], "softcap": 3.0}
        biases = x[:, :, 0, 0][:, None, None], Alibi(x[0, 1, :, 0], "end")
        out = foveal.attention(x[:, 3:], x, x, Partition(4, 1, "end"), bias=biases, **options)
        return foveal.scaled_dot_product_attention(out, out, out, x[0, :2, 0, :2] > 0)

    x = torch.randn(2, 14, 2, 8)
    torch.testing.assert_close(_run(_Calling(attend), (x,))(x), attend(x))


GRID = OnGrid(Neighborhood(3), (8, 9), 2)


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=thorough)], ids=["operations", "runtime"])
@pytest.mark.parametrize("name", ["causal", "prefix", "chunks", "prepared"])
def test_joins_with_a_grid_and_prepared_masks(request, name, is_real):
    x = torch.randn(2, 77, 2, 8)
    pattern = {"causal": GRID & Causal(), "prefix": GRID | Prefix(5), "chunks": GRID & Partition(30)}.get(name)
    pattern = foveal.prepare(Mask(torch.rand(2, 77, 77) < 0.5), x, x) if pattern is None else pattern
    model = _Calling(lambda x: foveal.attention(x, x, x, pattern))
    want = model(x)
    if not is_real:
        request.getfixturevalue("exporting")
    torch.testing.assert_close((_run(model, (x,)) if is_real else model)(x), want)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pattern": Lengths(torch.tensor([3]))}, "hold no tensor or function, got Lengths"),
        pytest.param({"pattern": foveal.Predicate(lambda b, h, i, j: i > j)}, "once it is prepared", marks=thorough),
        pytest.param({"pattern": foveal.Adaptive(2, keep=0.5)}, "got Adaptive", marks=thorough),
        pytest.param({"score_mod": lambda s, b, h, i, j: 2 * s}, "no score_mod, dropout", marks=thorough),
        pytest.param({"dropout_p": 0.5}, "no score_mod, dropout", marks=thorough),
        pytest.param({"return_max": True}, "no page_table or return_max", marks=thorough),
    ],
)
def test_the_exporters_error_says_what_is_not_exported(options, message):
    with pytest.raises(torch.onnx.OnnxExporterError, match=message):
        _run(_Calling(lambda x: foveal.attention(x, x, x, **options)), (torch.randn(1, 5, 2, 8),))
