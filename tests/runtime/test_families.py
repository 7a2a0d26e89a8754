"""A plan from a template is the plan that the planning function gives, and most new lengths get one."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch

from foveal import _runtime
from foveal._runtime.expressions import ceil_div


@pytest.mark.parametrize("architecture", ["sm_90", "sm_80"])
def test_attention_at_random_lengths(architecture):
    pytest.importorskip("triton")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "tests.support.new_lengths", architecture, "40"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-4000:]
    counts = json.loads(result.stdout)
    with_tables = {"window", "extra tokens"}  # Halos, and the extra tokens' backward pass.
    assert {name for name, (hits, misses) in counts.items() if hits < 2 * misses} <= with_tables
    assert all(hits for name, (hits, _) in counts.items() if name != "window")


@dataclass(frozen=True)
class Length:
    value: int
    family = "one"

    @property
    def sizes(self):
        return [self.value]

    def resized(self, sizes, guards):
        return Length(*sizes)


def run(function, length):
    return _runtime.run((function, length), [torch.zeros(length)], function, Length(length))


def test_each_branch_is_planned_once_for_all_lengths():
    plannings = []

    def plan(buffers, length):
        plannings.append(length)
        return buffers[0].new_empty((ceil_div(length.value, 4) if length.value > 10 else 2 * len(buffers[0].shape),))

    lengths = [20, 21, 3, 22, 11, 10, 1000, 2]
    assert [len(run(plan, length)) for length in lengths] == [5, 6, 2, 6, 3, 2, 250, 2]
    assert len(plannings) == 5  # 20 as it is; 21 and 3 as they are, and again for a template.


def test_a_bit_length_is_planned_once_for_all_lengths_that_have_it():
    plannings = []

    def plan(buffers, length):
        plannings.append(length)
        return buffers[0].new_empty(((length.value - 9).bit_length(),))

    lengths = [100, 13, 16, 17, 24, 9, 10, 8, 5, 2]
    assert [len(run(plan, length)) for length in lengths] == [(length - 9).bit_length() for length in lengths]
    assert len(plannings) == 1 + 2 * 4


def test_a_size_inside_an_object_is_refused():
    def plan(buffers, length):
        buffers[0].planner.compute(lambda length: None, length)

    run(plan, 5)
    with pytest.raises(TypeError, match="many sizes cannot keep one of them in a Length"):
        run(plan, 6)
