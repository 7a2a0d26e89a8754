"""Results that NATTEN computed, through its own names."""

import json

import numpy as np
import pytest
import torch

from tests.core.patterns.test_natten_vectors import FILES
from tests.support.replacing import replaced


def _call(natten, params, tensors):
    """The results, and the tensors whose gradients the case holds."""
    kind, options = params["kind"], params["kwargs"]
    options = {name: tuple(value) if isinstance(value, list) else value for name, value in options.items()}
    if kind == "module":
        module = getattr(natten, params["op"])(**options).to(tensors["x"].device).eval()
        module.load_state_dict({name[6:]: tensor for name, tensor in tensors.items() if name != "x"})
        parameters = {f"state.{name}": parameter for name, parameter in module.named_parameters()}
        return [module(tensors["x"])], {"x": tensors["x"], **parameters}
    function = getattr(natten.functional, params["op"])
    if kind == "merge":
        lists = [[tensors[f"{name}.{branch}"] for branch in range(3)] for name in ("outputs", "lse_tensors")]
        return function(*lists, **options), tensors
    if params["natten_version"].startswith("0.21"):
        return function(**tensors, **options, return_lse=True), tensors
    return [function(**tensors, **options)], tensors


def _cases():
    for path in FILES:
        with np.load(path, allow_pickle=False) as arrays:
            params = json.loads(str(arrays["params"]))
        version, name = params["natten_version"], path.stem
        yield pytest.param(path, params, version, id=name)
        if version.startswith("0.21") or params["kind"] in ("qk", "av"):
            yield pytest.param(path, params, None, id=f"{name}-default")


def test_every_case_is_present():
    assert len(FILES) == 40


@pytest.mark.parametrize(("path", "params", "version"), list(_cases()))
def test_case(native, path, params, version):
    arrays = {name: torch.from_numpy(array) for name, array in np.load(path).items() if name != "params"}
    tensors = {name: arrays.pop(name).to(native.device, torch.float32).requires_grad_() for name in params["inputs"]}
    with replaced("natten", version) as natten:
        results, leaves = _call(natten, params, tensors)
    assert all(result.is_contiguous() for result in results)
    results[0].backward(arrays.pop("grad_out").to(results[0]))
    got = dict(zip(["out", "lse"], results, strict=False)) | {
        f"grad_{name}": leaf.grad for name, leaf in leaves.items()
    }
    torch.testing.assert_close({name: got[name].cpu() for name in arrays}, arrays, atol=2e-5, rtol=1e-5)
