"""The scripts that compile side by side, and time in turn."""

import itertools
import json
import os
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

BENCHMARKS = ROOT / "benchmarks"
pytestmark = pytest.mark.thorough

PROGRAM = """
import json, os, sys, time, torch, unittest.mock
from turns import in_turns

def job(name, turn):
    start = time.time()
    time.sleep(0.3 if name == "slow" else 0)
    if name == "raises":
        torch.cuda.is_initialized = lambda: True  # A fault on a GPU is raised by every later call.
        torch.cuda.synchronize = unittest.mock.Mock(side_effect=RuntimeError("no such luck"))
        torch.cuda.synchronize()
    if name == "dies":
        os._exit(9)
    ready = time.time()
    turn()
    begun = time.time()
    turn()
    time.sleep(0.1)
    print(json.dumps([name, [start, ready], [begun, time.time()]]), flush=True)

if __name__ == "__main__":
    os.cpu_count = lambda: 2
    sys.exit(in_turns(job, sys.argv[1:]))
"""


def _run(*arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(BENCHMARKS), *sys.path])}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False)


@pytest.fixture
def program(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    return tmp_path / "program.py"


def test_nothing_else_runs_during_a_turn_and_a_failure_spares_the_rest(program):
    result = _run(program, "quick", "slow", "raises", "next", "last")
    jobs = [json.loads(line) for line in result.stdout.splitlines()]
    assert (result.returncode, {job[0] for job in jobs}) == (1, {"quick", "slow", "next", "last"})
    assert "no such luck" in result.stderr
    for (*_, turn), (_, *spans) in itertools.permutations(jobs, 2):
        assert all(end <= turn[0] or turn[1] <= start for start, end in spans)


def test_a_process_that_dies_loses_only_its_problem(program):
    result = _run(program, "dies", "quick", "next", "last")
    assert (result.returncode, [json.loads(line)[0] for line in result.stdout.splitlines()]) == (
        1,
        ["quick", "next", "last"],
    )
    assert "The process of dies ended with status 9." in result.stderr


def test_rows_are_recorded(tmp_path):
    refused = _run(BENCHMARKS / "record.py", tmp_path, "cpu", "unknown")
    assert (refused.returncode, list(tmp_path.iterdir())) == (1, [])
    assert "cannot run unknown" in refused.stderr
    result = _run(BENCHMARKS / "record.py", tmp_path, "cpu")
    assert result.returncode == 0, result.stderr
    (saved,) = tmp_path.iterdir()
    assert json.loads(saved.read_text())["cpu"]["backward"]["ratio"] > 0
    saved.write_text("{")
    assert "cannot read the earlier results" in (stderr := _run(BENCHMARKS / "record.py", tmp_path, "cpu").stderr)
    assert "fails:" not in stderr
