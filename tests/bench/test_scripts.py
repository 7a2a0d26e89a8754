"""The sweep and the whole models, on small problems."""

import dataclasses
import importlib
import runpy

import pytest
import torch

from foveal._bench import measure, results, timing
from foveal._bench.masks import Padded
from tests.support.paths import ROOT

MODELS = {"llama-packed": (4, 5, 40), "bert-padded": (4, 5, 40), "bert-inference": (4, 5, 40), "generate": (2, 9, 12)}


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr(timing, "_TURN_MS", 1)
    monkeypatch.setattr(timing, "_ROUNDS", 1)


def _figures(folder):
    figures = runpy.run_path(str(ROOT / "benchmarks/render.py"))["figures"]
    figures.__globals__["RESULTS"] = folder
    return figures()


def _model(name, clock="cpu"):
    pytest.importorskip("transformers")
    row, dtype = importlib.import_module("models").ROWS[name], torch.float32 if clock == "cpu" else torch.bfloat16
    return dataclasses.replace(row, sizes=(*MODELS[name], 1, 2), dtype=dtype, clock=clock)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "clock", [pytest.param("cpu", marks=pytest.mark.thorough), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_a_model_is_recorded_and_rendered(name, clock, tmp_path):
    (tmp_path / "models").mkdir()
    importlib.import_module("record").record(tmp_path / "models", _model(name, clock), lambda: None)
    (line,) = (line for line in _figures(tmp_path).splitlines() if line.startswith(f"| `{name}`"))
    assert "PyTorch" in line


@pytest.mark.thorough
def test_a_model_whose_documents_leak_is_not_timed(monkeypatch):
    """With a cache, `"sdpa"` attends across documents."""
    row = _model("llama-packed")
    collate = row._batch
    monkeypatch.setattr(type(row), "_batch", lambda _, sequences: collate(sequences) | {"use_cache": True})
    assert "pytorch is wrong on row llama-packed" in measure.measure(row, print)["missing"]["pytorch"]


@pytest.mark.thorough
def test_continuous_batching_is_recorded_in_tokens_per_second(tmp_path, capsys):
    transformers, models = pytest.importorskip("transformers", "5.27"), importlib.import_module("models")
    config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2, initializer_range=0.2)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "tiny")
    small = {"sizes": (3, 4, 20, 3), "dtype": torch.float32, "clock": "cpu", "checkpoint": str(tmp_path / "tiny")}
    models._record(tmp_path, dataclasses.replace(models.ROWS["generate-batch"], **small), lambda: None)
    assert capsys.readouterr().out.count("tokens per second") == 2


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["swin-t", "dinat-mini"])
def test_a_vision_model_is_checked_and_recorded(name, tmp_path):
    pytest.importorskip("transformers")
    row = dataclasses.replace(
        importlib.import_module("vision").ROWS[name], sizes=(1, 224), dtype=torch.float32, clock="cpu"
    )
    importlib.import_module("record").record(tmp_path, row, lambda: None)
    assert results.load(next(tmp_path.glob("*.json")))[name]["forward"]["ms"].keys() == {"foveal", "pytorch"}


@pytest.mark.thorough
def test_each_mode_of_wan_is_recorded(tmp_path, monkeypatch):
    pytest.importorskip("diffusers")
    wan = importlib.import_module("wan")
    monkeypatch.setattr(wan, "LATENTS", {"720p": (3, 18, 20)})
    monkeypatch.setattr(wan, "SIZES", {"num_attention_heads": 1, "ffn_dim": 8, "num_layers": 2})
    wan.main(tmp_path, "cpu")
    assert _figures(tmp_path).count("| `wan-720p-") == 4


def test_the_sweep_records_and_renders_shapes_with_one_pass_or_two(tmp_path):
    sweep = importlib.import_module("sweep")
    assert len({str(row) for rows in sweep.PARTS.values() for row in rows}) == sum(map(len, sweep.PARTS.values()))
    padded = dataclasses.replace(sweep.padded((3, 5, 20), 2, 16), clock="cpu", peers=("pytorch",))
    (tmp_path / "sweep").mkdir()
    for row in padded, dataclasses.replace(padded, target=sweep.FORWARD, mask=Padded((1, 2, 20))):
        sweep.record(tmp_path / "sweep", row, lambda: None)
    (saved,) = (tmp_path / "sweep").iterdir()
    assert ["backward" in shape for shape in results.load(saved).values()] == [True, False]
    assert _figures(tmp_path).count("× PyTorch") == 3


@pytest.mark.parametrize("name", ["module", "sdpa-padded", "extents"])
def test_an_interface_is_checked_recorded_and_rendered(name, tmp_path):
    small = dataclasses.replace(importlib.import_module("interfaces").ROWS[f"{name}-small"], clock="cpu")
    small = dataclasses.replace(small, sizes=(2, *(size // 2 for size in small.sizes[1:-2]), 2, 16))
    (tmp_path / "interfaces").mkdir()
    for row in small, dataclasses.replace(small, name=f"{name}-large"):
        importlib.import_module("record").record(tmp_path / "interfaces", row, lambda: None)
    assert _figures(tmp_path).count("× PyTorch") == 2
