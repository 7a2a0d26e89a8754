"""float32 on Hopper's tensor cores. Above dim 64, two warpgroups split a box's columns."""

import pytest

from foveal import Causal
from tests.support.score_options import check
from tests.support.targets import on


@pytest.mark.parametrize(
    ("dim", "value_dim", "options"), [(128, 128, ""), (96, 40, "alibi softcap sink"), (64, 32, "")]
)
@pytest.mark.parametrize("target", [on("portable", "cuda", "float32")])
def test_forward_and_backward(target, dim, value_dim, options):
    check(target, target.inputs((333,), heads=2, kv_heads=1, dim=dim, value_dim=value_dim), Causal(), options)
