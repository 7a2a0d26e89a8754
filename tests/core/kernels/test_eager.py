"""How `eager` gathers, pads and keeps its batches on a CPU."""

import pytest
import torch

import foveal
from foveal import Blocks, Causal, Mask, Neighborhood, Packed, Window
from foveal._core.kernels.eager import bands, batches, steps, varlen
from foveal._core.kernels.eager.tokens import Tokens
from foveal._runtime.cache import PlanCache
from tests.support.reference import compare
from tests.support.score_options import check
from tests.support.targets import Target

CPU = Target("eager", "cpu", torch.float32)
VIEWS = {
    "contiguous": lambda x: x[:, :, 0].contiguous(),
    "packed": lambda x: x[:, :, 1],
    "some heads": lambda x: x[1:, :, 2, 1:],
    "heads first": lambda x: x[:, :, 0].transpose(1, 2).contiguous().transpose(1, 2),
    "one entry": lambda x: x[2:, 1:, 2],
    "expanded": lambda x: x[:1, :, 0, :1].expand(3, -1, 4, -1),
    "one token": lambda x: x[:, :1, 0].expand(-1, 9, -1, -1),
    "part of each vector": lambda x: x[:, :, 0, :, 3:19],
    "uneven strides": lambda x: x[:, :, 0, :, :24],
}


@pytest.fixture
def kept(monkeypatch):
    monkeypatch.setattr(steps, "_kept", PlanCache())
    return steps._kept._entries


@pytest.mark.parametrize("by_head", [False, True])
@pytest.mark.parametrize("view", VIEWS)
def test_gathering_from_any_view(view, by_head, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    source, numbers = VIEWS[view](torch.randn(3, 9, 3, 4, 32)), torch.tensor([7, 0, 2, 2, 5, 7])
    got = Tokens(2, numbers).gather(source, torch.float64, by_head)
    assert torch.equal(got, source[:, numbers].unflatten(1, (2, 3)).flatten(0, 1).transpose(1, 2).double())


@pytest.mark.parametrize("names", ["", "tensor table alibi sink extras", "dropout"])
def test_spare_columns_are_hidden(names, kept, monkeypatch):
    monkeypatch.setattr(batches, "spare_columns", lambda columns, dims: 5)
    check(CPU, CPU.inputs((13, 18), kv_heads=1, dim=16), Neighborhood(5), names)


@pytest.mark.parametrize("names", ["", "tensor table alibi sink extras dropout"])
@pytest.mark.parametrize(
    ("tokens", "pattern"),
    [
        ((21, 26), Neighborhood(7)),
        ((19, 23), Neighborhood(5, dilation=(2, 1), stride=(1, 2))),
        ((5, 9, 10), Neighborhood((3, 5, 3), causal=(True, False, True))),
        ((301,), Window(70, 9)),
    ],
    ids=["image", "dilated", "volume", "window"],
)
def test_tiles_at_an_edge_take_fewer_keys(tokens, pattern, names, kept, monkeypatch):
    monkeypatch.setattr(steps, "_budget", lambda device: 20_000)
    monkeypatch.setattr(batches, "_WORTH_A_STEP", 0)
    check(CPU, CPU.inputs(tokens, batch=1, kv_heads=1, dim=16), pattern, names)
    made = list(kept.values())[-1].value
    assert len({batch.cost // batch.rows.tiles for batch in made}) > 1


def test_batches_that_were_kept_in_inference_mode_serve_training(kept):
    inputs = CPU.inputs((13, 18), dim=16)
    with torch.inference_mode():
        foveal.attention(*inputs, Neighborhood(5))
    check(CPU, inputs, Neighborhood(5), "table")
    assert len(kept) == 1


@pytest.mark.parametrize(
    ("queries", "keys", "pattern", "scale"),
    [
        (150, 140, Causal("start"), None),
        (150, 140, Causal("start"), 0.0),
        (150, 140, Causal("start"), -0.5),
        (270, 140, Causal("end"), None),
        (150, 160, Window(80, 3, "end"), None),
        (150, 150, Packed(torch.tensor([0, 140, 150])) & Causal(), None),
    ],
    ids=["causal", "zero scale", "negative scale", "rows without keys", "window", "packed"],
)
def test_bands_in_one_tile_and_in_several(queries, keys, pattern, scale, kept, monkeypatch):
    for module in bands, varlen:
        monkeypatch.setattr(module, "LONG_CAUSAL", 100)
    compare(CPU.inputs((queries,), (keys,), batch=1, kv_heads=1, dim=8), pattern, scale=scale)


def test_a_lone_tile_hides_its_spare_columns(kept, monkeypatch):
    monkeypatch.setattr(bands, "spare_columns", lambda *_: 5)
    compare(CPU._replace(dtype=torch.bfloat16).inputs((20,), (11,), dim=8))


@pytest.mark.parametrize("budget", [50_000, 1 << 20])
@pytest.mark.parametrize("name", ["heads alike", "heads apart", "keys", "queries", "blocks"])
def test_tiles_that_are_read_off_a_table(name, budget, monkeypatch):
    monkeypatch.setattr(steps, "_budget", lambda device: budget)
    pattern = {
        "heads alike": Mask((torch.rand(2, 4, 150, 40) < 0.7) & (torch.arange(40) % 3 > 0)),
        "heads apart": Mask(torch.rand(2, 4, 150, 40) < 0.01),
        "keys": Mask(torch.rand(2, 1, 1, 40) < 0.5),
        "queries": Mask(torch.rand(150, 1) < 0.5),
        "blocks": Blocks(torch.rand(2, 1, 5, 3) < 0.6, 32, key_block_shape=16),
    }[name]
    compare(CPU.inputs((150,), (40,), batch=2, heads=4, kv_heads=2, dim=8), pattern)


@pytest.mark.parametrize("size", [1, 1e9])
def test_row_statistics_keep_the_log_of_the_sum(size):
    """All 16 keys tie. A large lse rounds their number away, and another backend's backward needs it."""
    query, key = torch.full((1, 3, 1, 4), size * 1.0, requires_grad=True), torch.ones(1, 16, 1, 4)
    out, _ = foveal.attention(query, key, key, return_lse=True)
    row_max, log_sum = out.grad_fn.saved_tensors[2].unbind(-1)
    torch.testing.assert_close((2 * size - row_max - log_sum).exp(), torch.full((1, 3, 1), 1 / 16))


def test_large_batches_are_not_kept(kept, monkeypatch):
    monkeypatch.setattr(steps, "_MOST_KEPT_BYTES", 1000)
    check(CPU, CPU.inputs((13, 18), dim=16), Neighborhood(5))
    assert not kept
