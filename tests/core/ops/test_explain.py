import random

import pytest
import torch

import foveal
from foveal import Causal, Lengths, Neighborhood, Packed, Prefix, Window
from foveal._core.kernels.eager import arithmetic, short
from tests.support.mask_cases import random_tree
from tests.support.reference import dense_mask
from tests.support.sequences import Shifted, make_sequences
from tests.support.targets import Target


def test_counts(target):
    inputs = target.inputs((40, 50))
    explanation = foveal.explain(*inputs, Neighborhood((7, 9)), backend=target.backend)
    assert explanation.backend == target.backend
    assert explanation.pairs_wanted == 40 * 50 * 7 * 9
    assert len(explanation.query_box) == len(explanation.key_box) == 2
    assert 0 < explanation.masked_boxes <= explanation.boxes
    assert 1 < explanation.computed_per_wanted < 10
    assert f"{explanation.computed_per_wanted:.2f} computed per pair wanted" in str(explanation)


def test_pairs_of_random_trees():
    for seed in range(60):
        pattern, (queries, keys, batch, heads, _) = random_tree(random.Random(seed))
        query, key = (torch.zeros(batch, *tokens, heads, 1) for tokens in (queries, keys))
        pairs = dense_mask(pattern, queries, keys, batch, heads).sum((2, 3)).double().mean()
        assert foveal.explain(query, key, key, pattern).pairs_wanted == round(pairs.item()), pattern


def test_long_sequences_are_counted_exactly():
    x, n = torch.empty(1, 2**20, 1, 64, device="meta"), 2**20
    assert foveal.explain(x, x, x, Causal()).pairs_wanted == n * (n + 1) // 2
    x, n = torch.zeros(1, 40_000, 1, 1), 40_000
    assert foveal.explain(x, x, x, Causal() | foveal.Prefix(4)).pairs_wanted == n * (n + 1) // 2 + 6


BANDS = [None, Causal("end"), Causal("start"), Window(70, 3, "end")]


@pytest.mark.interpreter
@pytest.mark.parametrize("band", BANDS, ids=str)
@pytest.mark.parametrize("kind", [Packed, Lengths, Shifted])
def test_the_boxes_of_sequences_are_those_that_a_kernel_visits(kind, band, monkeypatch):
    from foveal._core.kernels.common import block_schedule

    spans, band_span = {}, block_schedule.band_span

    def spy(schedule, cfg):
        span, (top, stop) = band_span(schedule, cfg), (schedule.band.top, schedule.rows[2])
        if top < stop:  # An unused slot has no rows.
            spans[tuple(interpreter_builder.grid_idx)] = int(span.boxes), 0 if span.has_padding else int(span.full)
        return span

    interpreter_builder = pytest.importorskip("triton.runtime.interpreter").interpreter_builder
    monkeypatch.setattr(block_schedule, "band_span", spy)
    target = Target("portable", "cpu", torch.float16)
    inputs, sequences, _ = make_sequences(target, kind, [70, 0, 135], [200, 5, 100], heads=1, dim=16)
    foveal.attention(*inputs, sequences & band, backend="portable")
    got, batch = foveal.explain(*inputs, sequences & band, backend="portable"), len(inputs[0])
    boxes, full = map(sum, zip(*spans.values(), strict=True))
    assert (got.boxes, got.masked_boxes) == (round(boxes / batch), round((boxes - full) / batch))
    assert got.pairs_computed == round(boxes * got.query_box[0] * got.key_box[0] / batch)


@pytest.mark.parametrize("band", [*BANDS, Causal("end") | Prefix(2)], ids=str)
@pytest.mark.parametrize("kind", [Packed, Lengths, Shifted, "short"])
def test_the_pairs_of_sequences_are_those_that_eager_computes(kind, band, monkeypatch):
    """Values narrower than the keys keep PyTorch's fused kernel out, so that all logits are exponentiated here."""
    target, sizes = Target("eager", "cpu", torch.float32), {"heads": 4, "kv_heads": 2, "dim": 4, "value_dim": 2}
    if kind == "short":
        inputs, sequences = target.inputs((9,), (30,), batch=3, **sizes), Lengths(torch.tensor([9, 21, 12]))
    else:
        inputs, sequences, _ = make_sequences(target, kind, [70, 0, 400, 3, 5], [200, 5, 300, 4, 0], **sizes)
    logits, exponentiate = [], arithmetic.exponentiate
    for module in arithmetic, short:
        monkeypatch.setattr(module, "exponentiate", lambda each: logits.append(each.numel()) or exponentiate(each))
    foveal.attention(*inputs, sequences & band)
    got, (batch, queries, heads, _) = foveal.explain(*inputs, sequences & band), inputs[0].shape
    assert got.pairs_computed == round(sum(logits) / batch / heads)
    visible = dense_mask(sequences & band, (queries,), inputs[1].shape[1:2], batch, heads)
    assert got.pairs_wanted == round(visible.sum((2, 3)).double().mean().item())


def test_documents_that_fill_their_tiles_waste_nothing():
    x, offsets = torch.zeros(1, 2**20, 1, 4), torch.arange(0, 2**20, 48)
    explanation = foveal.explain(x, x, x, Packed(offsets))
    assert (explanation.query_box, explanation.masked_boxes, explanation.computed_per_wanted) == ((48,), 0, 1)


def test_says_why_faster_backends_declined():
    x = torch.zeros(1, 10, 1, 8)
    explanation = foveal.explain(x, x, x, Causal())
    assert (explanation.backend, list(explanation.declined)) == ("eager", ["hopper", "portable"])
    assert "not hopper: needs a Hopper GPU (sm_90), got cpu" in str(explanation)


def test_nothing_to_do():
    x = torch.zeros(1, 0, 1, 8)
    explanation = foveal.explain(x, x, x)
    assert (explanation.boxes, explanation.computed_per_wanted) == (0, 1)
    x = torch.zeros(0, 10, 1, 8)
    assert foveal.explain(x, x, x, foveal.Prefix(3)).pairs_wanted == 0


def test_the_meta_device():
    x = torch.zeros(1, 10, 1, 8, device="meta")
    assert foveal.explain(x, x, x, Causal()).pairs_wanted == 55
    with pytest.raises(ValueError, match=r"explain needs data to count the pairs of Prefix\(n=3\)"):
        foveal.explain(x, x, x, foveal.Prefix(3))


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("dtype", "dim", "backend"),
    [
        (torch.bfloat16, 64, "hopper"),
        (torch.float16, 20, "portable"),
        (torch.float32, 64, "portable"),
        (torch.float64, 64, "eager"),
    ],
)
def test_the_fastest_backend_is_chosen(dtype, dim, backend):
    x = torch.zeros(1, 10, 1, dim, device="cuda", dtype=dtype)
    assert foveal.explain(x, x, x).backend == backend
