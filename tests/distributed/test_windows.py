"""Halos for a `Partition`, for windows that are cut or wrap, and between shapes."""

import pytest
import torch

from foveal import Alibi, Neighborhood, Partition, RelativeBias
from tests.distributed.test_attention import doubles, thorough
from tests.support.distributed_cases import assert_cannot_deadlock, check, randn
from tests.support.distributed_pool import MARKS

pytestmark = MARKS


@pytest.mark.parametrize(
    ("pattern", "rest", "lengths", "table"),
    [
        (Partition(4, 1), (6,), (5, 2, 7), (7, 7)),
        (Neighborhood(5, edge=("wrap", "cut")), (3,), (7, 8), (9, 9)),
        (Neighborhood(4, stride=3, dilation=2, edge="wrap"), (), (7, 0, 9, 10), (7,)),
        *thorough(
            (Neighborhood(5, edge=("cut", "wrap")), (6,), (4, 1, 5), (9, 9)),
            (Neighborhood(3, edge="wrap"), (5,), (4, 1, 5), (5, 5)),
            (Neighborhood(7, edge="wrap"), (), (1, 2, 5, 4), None),
            (Neighborhood(9, dilation=3, edge="cut"), (), (1, 3, 4), (17,)),
            (Neighborhood(3, dilation=5, edge="cut"), (), (1, 2), (5,)),
        ),
    ],
    ids=str,
)
def test_halos(pattern, rest, lengths, table):
    inputs = randn((sum(lengths), *rest), heads=4, kv_heads=2)
    outcome = check(inputs, pattern, lengths, **({"bias": RelativeBias(doubles(4, *table))} if table else {}))
    assert outcome.kinds <= {"points"}
    assert_cannot_deadlock(outcome.logs)


@pytest.mark.parametrize(
    ("pattern", "queries", "keys"),
    [
        (Neighborhood(3), (9, 4, 8), (2, 3, 2)),
        *thorough(
            (Neighborhood(2), (1, 2), (9, 8)),
            (Neighborhood(3, edge="wrap"), (8, 8, 8), (3, 3, 3)),
            (Partition(5, 1, "end"), (3, 4), (9, 8)),
            (Partition(5, 1, "end"), (9, 8), (3, 4)),
        ),
    ],
    ids=str,
)
def test_between_shapes(pattern, queries, keys):
    inputs = [doubles(1, sum(lengths), 2, 8) for lengths in (queries, keys, keys)]
    assert check(inputs, pattern, queries, keys=keys).kinds <= {"points"}
    assert check(inputs, pattern, queries, keys=keys, bias=Alibi(doubles(2).abs(), "end")).kinds == {"all"}


def test_heads_are_exchanged_where_halos_cannot_serve():
    inputs, pattern = randn((12,), heads=2, kv_heads=2), Neighborhood(7, edge="wrap")
    dilated = Neighborhood(3, dilation=2)
    assert check([inputs[0][:, :5], *inputs[1:]], dilated, (2, 3), keys=(6, 6)).kinds == {"all"}
    assert check(inputs, pattern, (11, 1)).kinds == {"all"}
    assert check(inputs, pattern, (6, 6), bias=torch.randn(12, 12).to(inputs[0])).kinds == {"all"}
