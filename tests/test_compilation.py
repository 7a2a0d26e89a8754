"""Every kernel compiles for its targets, within their shared memory. No GPU is needed.

Both the installed Triton and the one in the folder that `FOVEAL_TEST_TRITON` names are used; `make test` sets that to
the oldest supported release.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from offline import SHARED_MEMORY

HOPPER = ["float16 32", "bfloat16 64 negative", "bfloat16 128 map", "float16 128 deterministic", "bfloat16 256"]
PORTABLE = ["bfloat16 64 map", "float16 128", "bfloat16 256", "float32 250 misaligned"]
# Narrow float32 boxes are the same on every target, so those with the least shared memory stand for all.
TIGHTEST = {"sm_89": ["float32 64", "float32 128 tf32"], "gfx942": ["float32 64", "float32 128"]}
JOBS = [
    ("hopper", "sm_90", HOPPER),
    *(("portable", architecture, PORTABLE + TIGHTEST.get(architecture, [])) for architecture in SHARED_MEMORY),
]


@pytest.mark.parametrize("triton", ["installed", "oldest"])
@pytest.mark.parametrize(("backend", "architecture", "calls"), JOBS, ids=[f"{job[0]}-{job[1]}" for job in JOBS])
def test_kernels_compile(triton, backend, architecture, calls):
    paths = list(sys.path)
    if triton == "oldest":
        if not os.environ.get("FOVEAL_TEST_TRITON"):
            pytest.skip("FOVEAL_TEST_TRITON is not set")
        assert (Path(os.environ["FOVEAL_TEST_TRITON"]) / "triton").is_dir()
        paths.insert(0, os.environ["FOVEAL_TEST_TRITON"])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "TRITON_INTERPRET": "0"}
    command = [sys.executable, Path(__file__).with_name("offline.py"), backend, architecture, *calls]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-4000:]
    kernels = [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]
    for call in calls:
        assert {"forward_kernel", "backward_kernel"} <= {each["kernel"] for each in kernels if each["call"] == call}
    assert [each for each in kernels if each["shared"] > SHARED_MEMORY[architecture] << 10] == []
