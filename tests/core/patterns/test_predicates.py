"""A `Predicate` means its function on one pair, in eager and in compiled code."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import foveal
from foveal import Causal, Mask, Predicate
from foveal._core import tracing
from foveal._core.ops import predicates
from foveal._core.patterns import Call
from tests.support.mask_cases import inputs_for
from tests.support.reference import dense_attention

SIZES = 2, 3, 5, 7
OF_ONE_PAIR = {
    "norm": lambda places, table: lambda b, h, i, j: (places[i] - places[j]).norm() < 4,
    "all": lambda places, table: lambda b, h, i, j: (j <= i) & ((places[i] - places[j]).abs() <= h).all(),
    "first axis": lambda places, table: lambda b, h, i, j: (places[i] * places[j]).sum(0) > 9,
    "coordinate": lambda places, table: lambda b, h, i, j: places[i][0] <= places[j][1],
    "unpacked": lambda places, table: lambda b, h, i, j: sum(places[i] - places[j]) > b,
    "rows": lambda places, table: lambda b, h, i, j: table[b][i] == table[b][j],
    "columns": lambda places, table: lambda b, h, i, j: (table[:, i] == table[:, j]).any(),
    "dot": lambda places, table: lambda b, h, i, j: torch.dot(places[i], places[j]) > 9,
    "softmax": lambda places, table: lambda b, h, i, j: (places[i].softmax(0) * places[j]).sum(-1) > 2.6,
    "sorted": lambda places, table: lambda b, h, i, j: (places[i].sort(dim=0).values <= places[j]).all(-1),
    "flipped": lambda places, table: lambda b, h, i, j: (places[i].flip(0) <= places[j]).all(-1),
    "last axis": lambda places, table: lambda b, h, i, j: (places[i] - places[j]).norm(dim=-1) < 4,
    "greatest": lambda places, table: lambda b, h, i, j: j < i.max(),
    "stacked": lambda places, table: lambda b, h, i, j: torch.stack([i, j]).diff()[0] > 1,
    "one element": lambda places, table: lambda b, h, i, j: places[i][:1] < j,
    "isin": lambda places, table: lambda b, h, i, j: torch.isin(j, places[i].long()),
    "isin of keys": lambda places, table: lambda b, h, i, j: torch.isin(i - h, places[j].int(), invert=True),
    "isin of floats": lambda places, table: lambda b, h, i, j: torch.isin(places[j], places[i]).any(),
    "isin a row": lambda places, table: lambda b, h, i, j: torch.isin(i - j, test_elements=table[b]),
    "isin one": lambda places, table: lambda b, h, i, j: torch.isin(j, table[b, i]),
    "isin nothing": lambda places, table: lambda b, h, i, j: torch.isin(j, table[b, :0]),
    "constant": lambda places, table: lambda b, h, i, j: True,
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def _case(name, device="cpu"):
    """The pattern, and the mask that calling its function on each pair gives."""
    places, table = torch.randint(6, (7, 2)).float(), torch.randint(3, (2, 7))
    fn, pairs = OF_ONE_PAIR[name](places, table), torch.cartesian_prod(*map(torch.arange, SIZES))
    mask = torch.tensor([bool(fn(*pair)) for pair in pairs], device=device).view(SIZES)
    return Predicate(OF_ONE_PAIR[name](places.to(device), table.to(device))), mask


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", OF_ONE_PAIR)
def test_it_means_what_it_does_for_one_pair(name, native):
    (pattern, mask), inputs = _case(name, native.device), inputs_for(native, (5,), (7,), heads=3, kv_heads=1)
    for each in pattern, foveal.prepare(pattern, *inputs[:2]):
        assert torch.equal(each.to_dense(5, 7, batch=2, heads=3, device=native.device).expand(SIZES), mask)
    torch.testing.assert_close(foveal.attention(*inputs, pattern), foveal.attention(*inputs, Mask(mask)))


@pytest.mark.parametrize("name", ["all", "rows", "isin", "constant"])
def test_compiled_code_takes_it_unprepared(name, native):
    (pattern, mask), inputs = _case(name, native.device), inputs_for(native, (5,), (7,), heads=3, kv_heads=1)
    compiled = torch.compile(lambda *inputs: foveal.attention(*inputs, pattern), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs), foveal.attention(*inputs, Mask(mask)))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.thorough)])
def test_new_sizes_and_captured_values_compile_nothing(backend):
    counter = CompileCounterWithBackend(backend)

    @torch.compile(fullgraph=True, dynamic=True, backend=counter)
    def attend(x, groups):
        return foveal.attention(x, x, x, Predicate(lambda b, h, i, j: groups[b, i] == groups[b, j]) & Causal())

    for tokens in 20, 20, 150:
        x, groups = torch.randn(2, tokens, 3, 8, requires_grad=True), torch.randint(3, (2, tokens))
        got = attend(x, groups)
        want = dense_attention(x, x, x, Mask((groups[:, :, None] == groups[:, None])[:, None]) & Causal())[0]
        torch.testing.assert_close(*((out, *torch.autograd.grad(out.square().sum(), x)) for out in (got, want)))
    assert counter.frame_count == 1


def test_compiled_code_runs_a_function_that_it_cannot_trace():
    x, pattern = torch.randn(1, 9, 2, 8), Predicate(torch.compiler.disable(lambda b, h, i, j: j <= i))
    compiled = torch.compile(lambda x: foveal.attention(x, x, x, pattern), backend="aot_eager")
    torch.testing.assert_close(compiled(x), foveal.attention(x, x, x, Causal()))


class Grouped(torch.nn.Module):
    def __init__(self, is_traceable=True):
        super().__init__()
        self.pick = (lambda pair: pair[0]) if is_traceable else (lambda pair: pair.sort().values[0])

    def forward(self, x, groups):
        pattern = Predicate(lambda b, h, i, j: (self.pick(groups[i]) == groups[j, 0]) & (j < x.shape[1] - 2))
        return foveal.attention(x, x, x, pattern)


@pytest.mark.parametrize("strict", [False, True])
def test_export_takes_it_unprepared(strict):
    tokens = torch.export.Dim("tokens", min=3, max=1000)
    examples = [(torch.randn(1, n, 2, 8), torch.randint(3, (n, 2))) for n in (200, 300)]
    exported = torch.export.export(Grouped(), examples[0], dynamic_shapes=({1: tokens}, {0: tokens}), strict=strict)
    torch.testing.assert_close(exported.module()(*examples[1]), Grouped()(*examples[1]))


def test_export_asks_to_prepare_one_that_no_kernel_can_run():
    with pytest.raises(ValueError, match=r"aten\.sort.*foveal\.prepare"):
        torch.export.export(Grouped(False), (torch.randn(1, 9, 2, 8), torch.zeros(9, 2)), strict=False)


@pytest.mark.parametrize("name", OF_ONE_PAIR)
def test_only_what_no_kernel_can_run_warns_and_only_once(name, native, recwarn, monkeypatch):
    monkeypatch.setattr(tracing, "_warned", set())
    pattern, inputs = _case(name, native.device)[0], inputs_for(native, (5,), (7,), heads=3, kv_heads=1)
    for _ in range(2):
        foveal.attention(*inputs, pattern)
    assert ["aten.sort" in str(each.message) for each in recwarn] == [True] * (name == "sorted")


@pytest.mark.parametrize("is_prepared", [False, True])
def test_its_kernel(portable, is_prepared, serve_by):
    queries, keys = (260, 130) if portable.is_interpreted else (1300, 1100)
    ids = (torch.arange(queries, device=portable.device) // 200).expand(2, -1)
    pattern = Predicate(
        lambda b, h, i, j: (ids[b, i] == ids[b, j]) & ((j <= i + 130) | (j % 3 == b)) | (j >= 128 * (keys // 128))
    )
    call = Call(1 if portable.is_interpreted else 2, 3, (queries,), (keys,), torch.device(ids.device))
    want = pattern.to_dense(queries, keys, batch=call.batch, device=ids.device)
    serve_by("portable", predicates.KERNELS)
    text, tensors = pattern._trace(ids.device)
    cells = predicates._evaluate(tracing.parse(text), tensors, call, keeps_all=not is_prepared)
    assert torch.equal(cells.to_dense(queries, keys, batch=call.batch, heads=3), want)
    assert cells.ids.unique()[:3].tolist()[:2] == [0, 1]
    assert len(cells.bits) == 2 + ((cells.ids > 1).sum() if is_prepared else cells.ids.numel())


def test_a_bad_index_fails():
    x, ids = torch.randn(1, 9, 2, 8), torch.zeros(8)
    with pytest.raises(IndexError, match="Predicate's fn reads a tensor at an index that is out of range"):
        foveal.attention(x, x, x, Predicate(lambda b, h, i, j: ids[i] == 0))


def test_it_is_prepared_for_any_batch_that_it_does_not_read():
    x = torch.randn(3, 9, 2, 8)
    prepared = foveal.prepare(Predicate(lambda b, h, i, j: (i - j).sum() >= 0), x[:2, :, :1], x[:2, :, :1])
    torch.testing.assert_close(foveal.attention(x, x, x, prepared), foveal.attention(x, x, x, Causal()))


def test_it_may_change_its_indices():
    lengths = torch.tensor([5, 9])

    def changing(b, h, i, j):
        h *= 2
        i += 7
        return (j <= i - h) & (j < lengths[b])

    b, h, i, j = torch.meshgrid(*map(torch.arange, (2, 4, 3, 10)), indexing="ij")
    want = (j <= i + 7 - h * 2) & (j < lengths[b])
    assert torch.equal(Predicate(changing).to_dense(3, 10, batch=2, heads=4), want)
