"""Padded batches of short sequences on a CPU, which `eager` computes key by key."""

import math
import random

import pytest
import torch

import foveal
from foveal import Causal, Lengths, Window
from foveal._core.kernels.eager import short, steps
from tests.support.reference import compare
from tests.support.sequences import results
from tests.support.targets import Target

CPU = Target("eager", "cpu", torch.float32)


@pytest.fixture
def passes(monkeypatch):
    """The passes that `short` has run."""
    ran = []
    for name in "forward", "backward":
        run = getattr(short, name)
        monkeypatch.setattr(short, name, lambda *arguments, name=name, run=run: ran.append(name) or run(*arguments))
    return ran


@pytest.mark.parametrize("seed", range(40))
def test_random_batches(seed, passes, monkeypatch):
    draw = random.Random(seed)
    batch, queries, keys = draw.choice([1, 5, 40]), draw.choice([8, 13, 33]), draw.choice([1, 7, 20, 45])
    heads, kv_heads = draw.choice([(1, 1), (4, 2), (3, 1), (2, 2)])
    dim, value_dim = draw.choice([(16, 16), (1, 1), (6, 6), (16, 5)])
    target = CPU._replace(dtype=draw.choice([torch.float32, torch.bfloat16, torch.float16, torch.float64]))
    inputs = target.inputs(
        (queries,), (keys,), batch=batch, heads=heads, kv_heads=kv_heads, dim=dim, value_dim=value_dim
    )
    budget = draw.choice([40_000, 1 << 20])
    monkeypatch.setattr(steps, "_budget", lambda device: budget)
    lengths = torch.randint(1, keys + 1, (batch,))
    starts = draw.choice([None, (torch.rand(batch) * (keys + 1 - lengths)).long()])
    pattern = Lengths(lengths, key_starts=starts) & draw.choice([None, Causal("start"), Window(queries, 2, "start")])
    wanted = draw.choice([None, None, ["dq"], ["dk"], ["dv"]])
    compare(inputs, pattern, through_lse=seed % 2, wanted=wanted, scale=draw.choice([None, None, 0.0, -0.5]))
    assert passes == ["forward", "backward"]


def test_a_window_that_leaves_the_first_keys_behind(passes):
    lengths = torch.tensor([20, 17, 12, 19])
    compare(CPU.inputs((9,), (20,), batch=4), Lengths(lengths) & Window(2, 0, "end"))
    assert passes == ["forward", "backward"]


@pytest.mark.parametrize("band", [None, Causal()], ids=str)
@pytest.mark.parametrize("number", [math.nan, math.inf, 3e38])
def test_neither_padding_nor_another_sequence_changes_a_bit(band, number, passes):
    inputs, lengths = CPU.inputs((12,), batch=6, heads=4, kv_heads=2, dim=8), torch.tensor([12, 1, 5, 11, 6, 7])
    pattern, grads = Lengths(lengths) & band, [CPU.randn(6, 12, 4, 8), CPU.randn(6, 12, 4)]
    clean, is_padding = results(inputs, pattern, {}, grads), torch.arange(12) >= lengths[:, None]
    for tensor in inputs[1:]:
        tensor[is_padding] = number
    for tensor in *inputs, *grads:
        tensor[2] = math.nan
    got = results(inputs, pattern, {}, grads)
    for name, tensor in got.items():
        assert torch.equal(tensor[lengths != 5], clean[name][lengths != 5]), name
    assert not got["dk"][is_padding].any()
    assert not got["dv"][is_padding].any()
    assert passes == ["forward", "backward"] * 2


def test_it_saves_what_the_general_steps_do(passes, monkeypatch):
    """Another backend may run the backward pass, from the row statistics and the residual."""
    inputs = [each.requires_grad_() for each in CPU._replace(dtype=torch.bfloat16).inputs((10,), batch=3, dim=8)]

    def saved():
        out, _ = foveal.attention(*inputs, Lengths(torch.tensor([3, 10, 6])), return_lse=True)
        out, lse, row_stats, residual = out.grad_fn.saved_tensors[:4]
        return out, lse, row_stats[..., 0] * 8**-0.5 + row_stats[..., 1], residual

    ours = saved()
    monkeypatch.setattr(short, "serves", lambda *_: False)
    theirs = saved()
    torch.testing.assert_close(ours[:3], theirs[:3])
    assert (ours[3].int() - theirs[3]).abs().le(1).float().mean() > 0.95
    assert passes == ["forward"]


@pytest.mark.parametrize("lengths", [[4, 0, 9], [4, 3, 9]], ids=["no keys", "queries before the first key"])
def test_queries_that_see_nothing_take_the_general_steps(lengths, passes):
    compare(CPU.inputs((9,), batch=3), Lengths(torch.tensor(lengths)) & (Causal("end") if all(lengths) else None))
    assert not passes
