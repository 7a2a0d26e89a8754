"""The drop-in beside the real FlashAttention 3 and 4, where those are installed.

It is not installed here, since it would hide them. All cases share a dtype and a head dim, to compile few kernels.
"""

import importlib

import pytest
import torch

from foveal._bench.contenders import installed
from foveal.compat._flash_attn import three as ours
from tests.support.flash_reference import assert_close, offsets, tables

pytestmark = pytest.mark.hopper
DIM, ROWS, COLUMNS = 128, [300, 0, 77, 130], [300, 9, 500, 64]  # The last sequence has queries that see nothing.


def peer(name):
    if installed(name) is None:
        pytest.skip(f"needs {name}")
    return importlib.import_module(installed(name))


def randn(*shape):
    return torch.randn(*shape, DIM, device="cuda").bfloat16()


def assert_same(got, want):
    assert_close(got[0], want[0])
    torch.testing.assert_close(got[1], want[1], atol=1e-2, rtol=0)  # Rotated queries may round differently.


def call(module, is_packed, inputs, **options):
    if not is_packed:
        return module.flash_attn_func(*inputs, causal=True, **options)
    lengths = {"cu_seqlens_q": offsets(ROWS, "cuda"), "cu_seqlens_k": offsets(COLUMNS, "cuda")}
    return module.flash_attn_varlen_func(*inputs, **lengths, max_seqlen_q=300, max_seqlen_k=500, causal=True, **options)


def inputs_of(is_packed):
    rows, columns = ([sum(ROWS)], [sum(COLUMNS)]) if is_packed else ([2, 333], [2, 300])
    return [randn(*rows, 8), randn(*columns, 2), randn(*columns, 2)]


@pytest.mark.parametrize("is_packed", [False, True], ids=["whole", "packed"])
def test_outputs_and_lse_are_those_of_three(is_packed):
    theirs, inputs = peer("flash3"), inputs_of(is_packed)
    assert_same(*(call(module, is_packed, inputs, return_attn_probs=True) for module in (ours, theirs)))


@pytest.mark.parametrize("is_packed", [False, True], ids=["whole", "packed"])
def test_outputs_lse_and_gradients_are_those_of_four(is_packed):
    theirs, inputs = peer("flash4"), [x.requires_grad_() for x in inputs_of(is_packed)]
    got, want = call(ours, is_packed, inputs, return_attn_probs=True), call(theirs, is_packed, inputs, return_lse=True)
    assert_same(got, want)
    grad = torch.randn_like(got[0])
    for mine, other in zip(*(torch.autograd.grad(each[0], inputs, grad) for each in (got, want)), strict=True):
        assert (mine - other).float().norm() < 0.01 * other.float().norm()


CACHE_OPTIONS = {
    "lengths": dict,
    "left padding": lambda: {"cache_leftpad": offsets([0, 200, 1], "cuda").diff()},
    "chosen rows": lambda: {"cache_batch_idx": offsets([2, 0, 1], "cuda").diff()},
    "appending": lambda: {"k": randn(3, 2, 2), "v": randn(3, 2, 2)},
    "rotary": lambda: (
        CACHE_OPTIONS["appending"]()
        | dict(zip(("rotary_cos", "rotary_sin"), tables(1024, 32, torch.bfloat16, "cuda"), strict=True))
    ),
}


@pytest.mark.parametrize("name", CACHE_OPTIONS)
def test_caches_are_read_and_written_as_by_three(name):
    theirs, q, caches = peer("flash3"), randn(3, 2, 8), randn(2, 3, 1024, 2)
    options = {"cache_seqlens": offsets([1000, 333, 4], "cuda").diff(), "causal": True, "return_softmax_lse": True}
    options, their_caches = options | CACHE_OPTIONS[name](), caches.clone()
    try:
        want = theirs.flash_attn_with_kvcache(q, *their_caches, **options)
    except RuntimeError as error:
        if "build does not support" not in str(error):
            raise
        pytest.skip(str(error))
    assert_same(ours.flash_attn_with_kvcache(q, *caches, **options), want)
    assert_close(caches, their_caches)
