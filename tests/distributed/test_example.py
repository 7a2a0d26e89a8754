"""examples/distributed.py."""

import os
import runpy
import signal
import subprocess
import sys

import pytest
import torch

from tests.support.distributed_pool import LOOPBACK, MARKS, run
from tests.support.paths import ROOT

pytestmark = MARKS
EXAMPLE = ROOT / "examples/distributed.py"


def assert_it_learns(lines):
    error, *losses = (float(line.split()[-1]) for line in lines)
    assert error < 1e-4
    assert losses[0] > losses[1] > losses[2]


def train(group):
    return runpy.run_path(str(EXAMPLE))["train"]([6, 7, 7], 3, torch.device("cpu"))


def test_it_trains_as_one_process_would():
    first, *others = run(4, train)
    assert others == [first] * 3
    assert_it_learns(first)


@pytest.mark.thorough
def test_under_torchrun(tmp_path):
    """The launcher and the ranks meet through files, so that nothing listens beyond loopback."""
    meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", tmp_path / "agents", "--rdzv-conf", "store_type=file"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
    arguments = ["--shape", "7", "7", "7", "--steps", "3", "--init-method", f"file://{tmp_path}/ranks"]
    environment = os.environ | dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), LOOPBACK)
    environment |= {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "PYTHONPATH": str(ROOT / "src")}
    command = [*launcher, *meeting, EXAMPLE, *arguments]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            output, _ = process.communicate(timeout=240)
        finally:
            process.send_signal(signal.SIGTERM)  # The launcher then stops its workers.
    assert process.returncode == 0
    assert_it_learns([line for line in output.splitlines() if line.startswith(("gradients", "step"))])
