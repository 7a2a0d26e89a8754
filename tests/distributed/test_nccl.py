"""`distributed.attention` over NCCL, with ranks that share one GPU."""

import pytest
import torch

from foveal import Causal, Neighborhood
from foveal._bench.regimes import REGIMES, in_regime
from tests.support import distributed_pool
from tests.support.distributed_cases import assert_ring_is_accurate, check, moved, randn

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.distributed.is_nccl_available(), reason="needs NCCL"),
    pytest.mark.xdist_group("nccl"),
]


@pytest.fixture(scope="module", params=["nccl", "cpu:gloo,cuda:nccl"])
def run(request):
    pool = distributed_pool.Pool(4, request.param)
    yield pool.run
    pool.stop()


def _inputs(tokens, heads, dim=64):
    return moved(randn(tokens, batch=1, heads=heads, dim=dim, dtype=torch.bfloat16), "cuda")


@pytest.mark.parametrize(
    ("pattern", "tokens", "heads", "kind"),
    [(Neighborhood(101), (600,), 2, "points"), (Causal(), (600,), 3, "all"), (Causal(), (600,), 2, "points")],
    ids=["halos", "heads", "ring"],
)
def test_exchanges(run, pattern, tokens, heads, kind):
    assert check(_inputs(tokens, heads), pattern, (350, 0, 250), run=run).kinds == {kind}


@pytest.mark.parametrize("regime", REGIMES)
def test_the_rings_gradients_where_their_terms_cancel(run, regime):
    assert_ring_is_accurate(in_regime(regime, *_inputs((2048,), 1)), Causal(), (512,) * 4, run=run)


@pytest.mark.parametrize(("backend", "dim"), [("hopper", 256), ("portable", 64)])
def test_the_ring_with_a_pass_for_the_queries(run, backend, dim):
    if backend == "hopper" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    inputs = in_regime("both means", *_inputs((1024,), 1, dim))
    assert_ring_is_accurate(inputs, Causal(), (256,) * 4, run=run, backend=backend)


def test_the_ring_counts_keys_that_tie_under_huge_logits(run):
    query, key, value = _inputs((512,), 1)
    inputs = [query * 1e4, key[:, :128].repeat(1, 4, 1, 1) * 1e4, value]
    assert_ring_is_accurate(inputs, None, (256, 128, 128, 0), ["dv"], run=run)
