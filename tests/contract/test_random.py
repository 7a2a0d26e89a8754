"""A seeded sweep over patterns, options, shapes and strides, with NaN in all memory that a call should not read."""

import pytest
import torch

from tests.support.random_calls import Kind, check_call, poison_free_memory
from tests.support.targets import Target

KINDS = [
    Kind("hopper", "bfloat16", 1, 128, 128),
    Kind("hopper", "float16", 1, 64, 64),
    Kind("hopper", "bfloat16", 1, 256, 256),
    Kind("hopper", "float16", 1, 72, 40),
    Kind("hopper", "bfloat16", 1, 32, 32, "softcap sink extras"),
    Kind("hopper", "bfloat16", 1, 64, 64, "tensor"),
    Kind("hopper", "float16", 1, 32, 32, "alibi dropout"),
    Kind("hopper", "bfloat16", 2, 32, 32),
    Kind("hopper", "float16", 2, 80, 80),
    Kind("hopper", "bfloat16", 3, 32, 32),
    Kind("hopper", "bfloat16", 2, 64, 64, "grids"),
    Kind("hopper", "float16", 2, 32, 32, "grids table"),
    Kind("hopper", "bfloat16", 3, 96, 96, "grids sink"),
    Kind("hopper", "bfloat16", 1, 128, 128, "paged"),
    Kind("hopper", "float16", 1, 64, 64, "paged softcap sink alibi"),
    Kind("hopper", "bfloat16", 1, 64, 64, "mod-timed"),
    Kind("hopper", "float16", 1, 32, 32, "mod-learned extras"),
    Kind("hopper", "bfloat16", 1, 128, 128, "jvp"),
    Kind("hopper", "float16", 1, 64, 64, "jvp softcap sink"),
    Kind("portable", "bfloat16", 1, 512, 512),
    Kind("portable", "bfloat16", 1, 64, 32),
    Kind("portable", "float32", 1, 16, 16),
    Kind("portable", "float32", 1, 64, 32),
    Kind("portable", "float16", 1, 20, 12, "softcap sink alibi"),
    Kind("portable", "bfloat16", 2, 32, 32),
    Kind("portable", "float16", 2, 16, 16, "table"),
    Kind("portable", "bfloat16", 3, 16, 16),
    Kind("portable", "bfloat16", 2, 32, 32, "grids table"),
    Kind("portable", "float32", 2, 16, 16, "grids"),
    Kind("portable", "float32", 1, 40, 24, "paged"),
    Kind("portable", "float16", 1, 16, 16, "mod-gated"),
    Kind("portable", "float32", 1, 16, 16, "twice"),
]
CALLS_OF_A_KIND, AT_A_TIME = 176, 16


def _check_all(target, kind, seeds, longest):
    failures = []
    for seed in seeds:
        try:
            check_call(target, kind, seed, longest)
        except AssertionError as failure:
            failures.append(failure)
    if failures:
        raise ExceptionGroup(f"{len(failures)} calls are wrong", failures)


def _marks(kind):
    """One worker takes all of a kind, or each would compile its kernels."""
    return pytest.mark.hopper if kind.backend == "hopper" else pytest.mark.gpu, pytest.mark.xdist_group(str(kind))


@pytest.mark.thorough
@pytest.mark.parametrize("first", range(0, CALLS_OF_A_KIND, AT_A_TIME))
@pytest.mark.parametrize("kind", [pytest.param(kind, marks=_marks(kind)) for kind in KINDS], ids=str)
def test_on_a_gpu(kind, first):
    _check_all(Target(kind.backend, "cuda", getattr(torch, kind.dtype)), kind, range(first, first + AT_A_TIME), 700)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_on_a_cpu(kind, request, deterministic):
    """Deterministic mode fills new memory with NaN."""
    seeds = range(CALLS_OF_A_KIND if request.config.getoption("thorough") else 2)
    _check_all(Target("eager", "cpu", getattr(torch, kind.dtype)), kind, seeds, 150)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [100, 100_000, 3_000_000])
def test_the_poison_reaches_new_tensors(size):
    torch.zeros(size, device="cuda")
    poison_free_memory()
    assert torch.empty(size, device="cuda").isnan().all()
