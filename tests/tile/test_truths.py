"""Numbers as conditions, `in`, conversions and indices mean the same in the interpreter and on a GPU."""

import math

import pytest
import torch

from tests.support.tile_cases import assert_equal
from tests.support.tile_truths import ADDED, WIDTH, call


@pytest.mark.parametrize("application", ADDED, ids=lambda each: each.__name__)
def test_results(application, device):
    x = torch.arange(4.0, device=device)
    assert_equal(call(application, x) - x, ADDED[application])


def a_block_of_floats(x, k, f, out):
    out = x.source[x * 0.5]


def a_stored_float(x, k, f, out):
    out.source[f] = 1


def a_quotient(x, k, f, out):
    out = x.source[WIDTH / 2]


def in_a_comprehension(x, k, f, out):
    first, second = [x.source[index] for index in (f, k)]
    out = first + second


def a_float_bound(x, k, f, out):
    for _ in range(f):
        out = x


def a_python_function(x, k, f, out):
    out = x + math.sqrt(f)


def in_a_range(x, k, f, out):
    out = x + (k in range(5))


REFUSALS = dict.fromkeys((a_block_of_floats, a_stored_float, a_quotient), "an index must be an integer")
REFUSALS |= {in_a_comprehension: "float32", a_float_bound: "", a_python_function: "", in_a_range: "`in` needs a tuple"}


@pytest.mark.parametrize("application", REFUSALS, ids=lambda each: each.__name__)
def test_no_float_is_cut_short(application, device):
    with pytest.raises(ValueError, match=rf"test_truths.py:\d+: .*{REFUSALS[application]}"):
        call(application, torch.arange(4.0, device=device))
