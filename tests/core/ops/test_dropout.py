"""Dropout: its statistics, its seeds, and one mask in every pass and backend."""

import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import foveal
from foveal import Causal, Neighborhood, Window
from foveal._core.kernels.dropout import kept
from tests.support.reference import kept_pairs
from tests.support.score_options import check, skip_the_interpreter


def _kept(target, *sizes, p=0.5):
    """As the target's backend draws it."""
    dim = 256 if target.backend == "eager" else 32
    return kept_pairs(*sizes, p, target.device, backend=target.backend, dtype=target.dtype, dim=dim)


def _assert_fair(bits, chance=0.5):
    """Within five standard deviations."""
    assert abs(bits.double().mean().item() - chance) < 5 * (chance * (1 - chance) / bits.numel()) ** 0.5


@pytest.mark.parametrize(
    ("tokens", "pattern"),
    [((37,), Causal()), ((333,), None), ((333,), Window(70, 9)), ((19, 23), Neighborhood(7, dilation=(2, 3)))],
    ids=["causal", "dense", "window", "image"],
)
def test_results_are_those_of_one_mask(target, tokens, pattern):
    """The reference reads the mask off `eager`, without a pattern or grouped heads."""
    skip_the_interpreter(target, tokens != (37,))
    check(target, target.inputs(tokens, kv_heads=1), pattern, "dropout")


def test_every_backend_drops_the_same_pairs(target):
    sizes = (2, 2, 9, 31) if target.is_interpreted else (3, 5, 141, 203)
    assert torch.equal(_kept(target, *sizes), kept_pairs(*sizes, 0.5, target.device, dtype=torch.float64, dim=100))


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.97])
def test_rate(native, p):
    _assert_fair(_kept(native, 2, 4, 512, 256, p=p), 1 - p)


def test_rows_and_columns_vary_as_chance_has_it(native):
    signs = _kept(native, 1, 1, 1024, 1024)[0, 0].float() * 2 - 1
    for lines in (signs, signs.T):
        assert abs(lines.sum(1).square().mean().item() / 1024 - 1) < 5 * (2 / 1024) ** 0.5
        correlations = (lines @ lines.T).fill_diagonal_(0) / 1024**0.5
        assert correlations.abs().max() < 6.5
        assert abs(correlations.square().sum().item() / (1024 * 1023) - 1) < 5 * 2 / 1024


def test_independence_along_each_axis(native):
    bits = _kept(native, 4, 4, 256, 256)
    for axis, size in enumerate(bits.shape):
        for step in (step for step in (1, 2, 3, 16, 64, 128) if step < size):
            _assert_fair(bits.narrow(axis, step, size - step) ^ bits.narrow(axis, 0, size - step))
    _assert_fair((bits ^ bits.mT)[..., *torch.triu_indices(256, 256, 1)])
    _assert_fair((bits ^ bits.transpose(0, 1))[*torch.triu_indices(4, 4, 1)])
    _assert_fair(bits[..., 1:, 1:] ^ bits[..., :-1, :-1])


def test_parities_of_rectangles(native):
    """A mask that only joined a bit for the row with one for the column would pass the tests of pairs."""
    bits = _kept(native, 4, 4, 256, 256)
    for axes, step in itertools.product(itertools.combinations(range(4), 2), (1, 2)):
        parity = bits
        for axis in axes:
            parity = parity.narrow(axis, step, bits.shape[axis] - step) ^ parity.narrow(
                axis, 0, bits.shape[axis] - step
            )
        _assert_fair(parity)


def test_it_follows_the_generator(native):
    inputs = native.inputs((40,))

    def two_calls(seed):
        torch.manual_seed(seed)
        return torch.stack([foveal.attention(*inputs, dropout_p=0.5) for _ in range(2)])

    first = two_calls(1)
    assert torch.equal(first, two_calls(1))
    assert not torch.equal(first[0], first[1])
    assert not torch.equal(first, two_calls(2))


def test_seeds_are_independent(native):
    masks = []
    for seed in range(4):
        torch.manual_seed(seed)
        masks.append(_kept(native, 1, 2, 256, 256))
    for one, other in itertools.combinations(masks, 2):
        _assert_fair(one ^ other)


def _words(*values):
    return torch.tensor(values, dtype=torch.int32)


def test_every_bit_of_the_seed_counts():
    numbers = torch.arange(128, dtype=torch.int32)
    bits = [1 << n for n in range(31)] + [-(2**31)]
    seeds = [(0, 0), *((bit, 0) for bit in bits), *((0, bit) for bit in bits)]
    first, *others = (kept(_words(*seed), _words(0), numbers[:, None], numbers, 0.5) for seed in seeds)
    _assert_fair(first)
    for other in others:
        _assert_fair(first ^ other)


def test_the_hash_does_not_repeat_far_away():
    """A counter over 2**16 by 2**16 pairs, or any larger powers of two, would wrap onto one of these."""
    numbers, seed = torch.arange(128, dtype=torch.int32), _words(12345, -678)
    first = kept(seed, _words(0), numbers[:, None], numbers, 0.5)
    for far in (1 << n for n in range(7, 31)):
        for slab, query, key in [(far >> 7, 0, 0), (0, far, 0), (0, 0, far), (0, far, far)]:
            changed = first ^ kept(seed, _words(slab), numbers[:, None] + query, numbers + key, 0.5)
            _assert_fair(changed)


def test_kernels_do_not_repeat_past_four_billion_pairs(gpu):
    """All weights are equal, so two rows with one mask would give one output."""
    query = torch.zeros(1, 2**17, 2, 32, device="cuda", dtype=gpu.dtype)
    value = gpu.randn(1, 2**16, 1, 32)
    rows = foveal.attention(query, value, value, dropout_p=0.5, backend=gpu.backend).flatten(0, 2)
    assert len(rows.float().unique(dim=0)) == len(rows)


def test_no_dropout_draws_nothing():
    x, state = torch.zeros(1, 5, 2, 8), torch.get_rng_state()
    foveal.attention(x, x, x, dropout_p=0)
    foveal.attention(x, x, x, dropout_p=0.0, softcap=1.0)
    foveal.explain(x, x, x, dropout_p=0.5)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("p", [1, 1e-12])
def test_all_or_nothing(target, p):
    got = check(target, target.inputs((21,), heads=1), Causal(), dropout_p=p)
    assert got["out"].any() == got["dv"].any() == (p < 1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(native, reentrant):
    leaves = [tensor.requires_grad_() for tensor in native.inputs((40,))]

    def call(*tensors):
        return foveal.attention(*tensors, Causal(), dropout_p=0.5)

    torch.manual_seed(1)
    want = torch.autograd.grad(call(*leaves).square().sum(), leaves)
    torch.manual_seed(1)
    checkpoint(call, *leaves, use_reentrant=reentrant).square().sum().backward()
    torch.testing.assert_close([leaf.grad for leaf in leaves], list(want))
