"""Against results that NATTEN computed."""

import json

import numpy as np
import pytest
import torch

import foveal
from tests.support.paths import STORED
from tests.support.reference import compare
from tests.support.score_options import skip_the_interpreter


def _params(path):
    with np.load(path, allow_pickle=False) as arrays:
        return json.loads(str(arrays["params"]))


FILES = sorted((STORED / "natten").glob("*.npz"))
CASES = [path for path in FILES if _params(path)["kind"] in ("na", "attention")]
NAMES = {
    "out": "out",
    "lse": "lse",
    "grad_query": "dq",
    "grad_key": "dk",
    "grad_value": "dv",
    "grad_rpb": "dbias",
    "grad_additional_keys": "dextra_key",
    "grad_additional_values": "dextra_value",
}


def test_the_cases_are_present():
    assert len(CASES) == 21


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(target, path):
    arrays, params = np.load(path, allow_pickle=False), _params(path)
    window = params["kwargs"]
    scale, causal = window.pop("scale", None), window.pop("is_causal", False)
    pattern = foveal.Neighborhood(causal=causal, **window) if params["kind"] == "na" else None
    dtype = torch.float16 if target.backend == "hopper" else torch.float32  # Both hold the inputs exactly.
    given = {name: torch.from_numpy(arrays[name]).to(target.device, dtype) for name in (*params["inputs"], "grad_out")}
    options = {"bias": foveal.RelativeBias(given["rpb"])} if "rpb" in given else {}
    if "additional_keys" in given:
        options |= {"extra_key": given["additional_keys"], "extra_value": given["additional_values"]}
    skip_the_interpreter(target, bool(options) and given["query"].numel() > 256)
    inputs = [given[name] for name in ("query", "key", "value")]
    got = compare(inputs, pattern, backend=target.backend, scale=scale, grad=given["grad_out"], **options)
    for name in sorted(set(arrays) - {"params", *given}):
        want = torch.from_numpy(arrays[name])
        slack = 2e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps * want.abs().max().item()
        torch.testing.assert_close(
            got[NAMES[name]].cpu().float(), want, atol=slack, rtol=1e-5, msg=lambda m, n=name: f"{n}: {m}"
        )
