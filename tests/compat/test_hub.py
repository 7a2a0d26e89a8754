"""NATTEN as the `kernels` package loads it from the Hub, which is how diffusers gets it."""

import importlib
import importlib.util
import pickle
import sys
import types

import pytest
import torch
from torch.testing import assert_close

from foveal import Neighborhood
from tests.support.reference import dense_attention
from tests.support.replacing import remove, replaced


@pytest.fixture
def mock_kernels(tmp_path, monkeypatch):
    """A `kernels` package that is not imported yet, and reports what it is asked for."""
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels/__init__.py").write_text(
        "def get_kernel(repo_id, **options): return repo_id, options\ndef has_kernel(repo_id, **options): return False"
    )
    monkeypatch.syspath_prepend(tmp_path)
    for name in [name for name in sys.modules if name.partition(".")[0] == "kernels"]:
        monkeypatch.delitem(sys.modules, name)
    yield
    remove("kernels")


@pytest.mark.usefixtures("mock_kernels")
@pytest.mark.parametrize("version", [None, "0.14", "0.17", "0.21"])
def test_the_hub_serves_the_newest_generation(version):
    inputs = torch.randn(3, 1, 8, 1, 4)
    with replaced("natten", version):
        kernels = importlib.import_module("kernels")
        hub = kernels.get_kernel("shi-labs/natten", version=1)
        assert kernels.has_kernel(repo_id="shi-labs/natten")
        assert kernels.get_kernel("other/kernel", version=2) == ("other/kernel", {"version": 2})
        assert not kernels.has_kernel("other/kernel")
    assert kernels.get_kernel("shi-labs/natten") == ("shi-labs/natten", {})
    assert_close(hub.functional.na1d(*inputs, 4, 2), dense_attention(*inputs, Neighborhood(4, stride=2))[0])
    assert pickle.loads(pickle.dumps(hub.NeighborhoodAttention1D(4, 1, 3, 2))).stride == (2,)


@pytest.mark.usefixtures("mock_kernels")
def test_it_reaches_a_module_that_imported_the_function_before(monkeypatch):
    program = types.ModuleType("program")
    monkeypatch.setitem(sys.modules, "program", program)
    exec("from kernels import get_kernel as load", vars(program))
    with replaced("natten"):
        assert program.load("shi-labs/natten").__version__ == "0.21.7"


@pytest.mark.thorough
def test_diffusers_decoder_runs_on_it():
    pytest.importorskip("kernels")
    decoder = pytest.importorskip("diffusers.models.autoencoders.ltx2_diffusion_decoder")
    with replaced("natten"):
        processor = decoder.LTX2VideoVaeNeighborhoodNattenProcessor()
    layer, x = decoder.LTX2VideoVaeNeighborhoodAttention(32, (3, 3, 5), head_dim=16), torch.randn(1, 4, 5, 6, 32)
    want = dense_attention(*layer.project_qkv(x), Neighborhood((3, 3, 5)), 1.0)[0]
    assert_close(processor(layer, x), layer.to_out[0](want.flatten(-2)))
