"""Against results that NATTEN computed."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from reference import compare

import foveal

CASES = sorted((Path(__file__).parent / "vectors" / "natten").glob("*.npz"))
NAMES = {"out": "out", "lse": "lse", "dq": "grad_query", "dk": "grad_key", "dv": "grad_value"}


def test_the_cases_are_present():
    assert len(CASES) == 14


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(target, path):
    arrays = np.load(path, allow_pickle=False)
    options = json.loads(str(arrays["params"]))["kwargs"]
    scale, causal = options.pop("scale", None), options.pop("is_causal", False)
    pattern = foveal.Neighborhood(causal=causal, **options)
    dtype = torch.float16 if target.backend == "hopper" else torch.float32  # Both hold the inputs exactly.
    *inputs, grad = (
        torch.from_numpy(arrays[name]).to(target.device, dtype) for name in ("query", "key", "value", "grad_out")
    )
    got = compare(inputs, pattern, backend=target.backend, scale=scale, grad=grad)
    for ours, theirs in NAMES.items():
        if theirs in arrays:
            want = torch.from_numpy(arrays[theirs])
            slack = 2e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps * want.abs().max().item()
            torch.testing.assert_close(
                got[ours].cpu().float(), want, atol=slack, rtol=1e-5, msg=lambda m, n=ours: f"{n}: {m}"
            )
