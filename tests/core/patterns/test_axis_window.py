"""The formula for a neighborhood's axis gives the reference's keys, on NumPy arrays and on tensors."""

import itertools

import numpy as np
import pytest
import torch

from foveal import Neighborhood
from foveal._core.patterns.axis_window import AxisWindow
from tests.support.reference import visible_pairs

WINDOWS = [
    (length, AxisWindow(size, stride, dilation, causal))
    for length, dilation, causal in itertools.product((1, 2, 5, 8, 13), (1, 2, 3), (False, True))
    for size in range(1, length // dilation + 1)
    for stride in range(1, size + 1)
]


@pytest.mark.parametrize(
    "arange",
    [
        pytest.param(lambda n: np.arange(n, dtype=np.int32), id="numpy-int32"),
        pytest.param(np.arange, id="numpy"),
        pytest.param(torch.arange, id="cpu"),
        pytest.param(lambda n: torch.arange(n, device="cuda"), id="cuda", marks=pytest.mark.gpu),
    ],
)
def test_bounds_and_slots_are_the_references(arange):
    for length, window in WINDOWS:
        pattern = Neighborhood(window.size, stride=window.stride, dilation=window.dilation, causal=window.causal)
        want = [row.nonzero().flatten().tolist() for row in visible_pairs(pattern, (length,), (length,))]
        places = arange(length)
        (low, high), slots = window.bounds(places, length), window.own_slots(places, length)

        assert low.dtype == high.dtype == slots.dtype == places.dtype
        assert places.tolist() == list(range(length))
        assert low.tolist() == [keys[0] for keys in want], window
        assert high.tolist() == [keys[-1] + 1 for keys in want], window
        assert slots.tolist() == [keys.index(query) for query, keys in enumerate(want)], window


def test_it_reads_no_value_of_a_tensor():
    places = torch.arange(13, device="meta")
    for end in AxisWindow(3, 2, 2, False).bounds(places, 13):
        assert end.is_meta
        assert end.shape == (13,)
