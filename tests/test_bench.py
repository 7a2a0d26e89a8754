"""`foveal bench`, on small rows."""

import dataclasses
import json
import math

import pytest
import torch
from reference import visible_pairs

from foveal import Causal, Neighborhood, Window
from foveal.cli import main
from foveal.cli.bench import contenders, timing
from foveal.cli.bench.reference import is_visible
from foveal.cli.bench.rows import ROWS

pytest.importorskip("rich")


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    monkeypatch.setattr(timing, "_TURN_MS", 1)
    monkeypatch.setitem(ROWS, "cpu", dataclasses.replace(ROWS["cpu"], batch=1, tokens=(12, 12)))


@pytest.mark.parametrize("pattern", [None, Causal(), Window(9, 2), Neighborhood((4, 5, 6), stride=(3, 1, 2))], ids=str)
def test_peers_get_the_same_pairs(pattern):
    row = dataclasses.replace(ROWS["cpu"], tokens=(7, 6, 9), pattern=pattern)
    tokens = torch.arange(math.prod(row.tokens))
    assert torch.equal(is_visible(row)(tokens[:, None], tokens), visible_pairs(pattern, row.tokens, row.tokens))


def test_table(capsys):
    assert main(["bench", "cpu"]) == 0
    out, progress = capsys.readouterr()
    assert "[1/1] cpu: timing backward" in progress
    assert [line.split()[1] for line in out.splitlines() if "PyTorch" in line] == ["forward", "backward"]


def test_json_and_saving_keep_other_rows(capsys, tmp_path):
    assert main(["bench", "cpu", "--save", str(tmp_path)]) == 0
    (path,) = tmp_path.iterdir()
    other = json.loads(path.read_text())["cpu"]
    path.write_text(json.dumps({"other": other}))
    capsys.readouterr()
    assert main(["bench", "cpu", "--json", "--save", str(tmp_path)]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert json.loads(path.read_text()) == {"other": other} | printed
    forward = printed["cpu"]["forward"]
    assert forward["ratio"] == pytest.approx(forward["ms"]["pytorch"] / forward["ms"]["foveal"], abs=2e-3, rel=2e-3)

    path.write_text("notes")
    assert main(["bench", "cpu", "--save", str(tmp_path)]) == 1
    assert "checking" not in capsys.readouterr().err
    assert path.read_text() == "notes"


def test_an_unknown_row(capsys):
    assert main(["bench", "cpu", "fast"]) == 1
    assert "there is no row 'fast'; the rows are dense, causal" in capsys.readouterr().err


def test_a_gpu_row_without_a_gpu(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["bench", "dense"]) == 1
    assert "row 'dense' needs a GPU" in capsys.readouterr().err


@pytest.mark.parametrize("factor", [1.001, math.nan])
@pytest.mark.parametrize(("name", "status"), [("foveal", 1), ("pytorch", 0)])
def test_a_wrong_contender_is_not_timed(name, status, factor, capsys, monkeypatch):
    make = contenders.MAKERS[name]
    monkeypatch.setitem(contenders.MAKERS, name, lambda row: lambda *inputs: make(row)(*inputs) * factor)
    assert main(["bench", "cpu"]) == status
    out, progress = capsys.readouterr()
    assert f"{name} is wrong on row cpu" in progress
    assert "PyTorch" not in out


@pytest.mark.gpu
def test_a_gpu_row(capsys, monkeypatch):
    monkeypatch.setitem(ROWS, "causal", dataclasses.replace(ROWS["causal"], batch=1, tokens=(512,)))
    assert main(["bench", "causal", "host", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert {"foveal", "portable", "flex"} <= set(printed["causal"]["backward"]["ms"])
    assert set(printed["host"]["forward"]["ms"]) == {"foveal", "pytorch"}
