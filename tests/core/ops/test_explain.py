import random

import pytest
import torch

import foveal
from foveal import Causal, Neighborhood
from tests.support.mask_cases import random_tree
from tests.support.reference import dense_mask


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
