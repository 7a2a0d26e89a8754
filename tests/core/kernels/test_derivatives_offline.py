"""The tangent and Hessian kernels compile for GPUs that are not there, and fit them."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

pytest.importorskip("triton")
pytestmark = pytest.mark.thorough
SHARED_MEMORY = {"sm_80": 163, "sm_89": 99, "sm_90": 227, "gfx942": 64}  # KB


def _compile(backend, architecture, *cases):
    command = [sys.executable, "-m", "tests.support.derivatives_offline", backend, architecture, *cases]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    printed = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    kernels = [json.loads(line) for line in printed.splitlines()]
    assert {kernel["case"] for kernel in kernels} == set(cases)
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_MEMORY[architecture] << 10] == []
    return kernels


@pytest.mark.parametrize("case", ["bfloat16 128", "float16 96 64 softcap sink cache", "bfloat16 128 map"])
def test_hopper_keeps_its_products_in_flight(case):
    """Short of registers, ptxas would wait after every product."""
    kernels = {each["kernel"]: each for each in _compile("hopper", "sm_90", f"{case} loops")}
    assert ("check_bounds_kernel" in kernels) == ("cache" in case)
    kernel = kernels["tangent_kernel"]
    assert kernel["stray_descriptors"] == []
    assert kernel["loops"][0]["WARPGROUP"] < kernel["loops"][0]["HGMMA"]


@pytest.mark.parametrize("architecture", SHARED_MEMORY)
@pytest.mark.parametrize("case", ["bfloat16 64 bias", "bfloat16 128", "bfloat16 256", "float32 64", "float32 128"])
def test_portable_fits(architecture, case):
    _compile("portable", architecture, case, f"{case} hessian")
