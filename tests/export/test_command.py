"""The command line of `foveal export`."""

import pytest
import torch

from foveal import Causal, Neighborhood, Prefix, Window
from foveal._cli import main
from foveal._cli.export.parsing import parse_pattern
from tests.support.export_cases import CASES, exported
from tests.support.mock_cuda import pytestmark  # noqa: F401

USUAL = ["--tokens=16x16", "--heads=4", "--dim=32", "--arch=sm_90"]


@pytest.mark.thorough
def test_it_works_under_the_interpreter_and_gives_the_same_files(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.chdir(tmp_path)
    assert main(["export", "joined", "--arch=sm_90", *CASES["joined"].flags]) == 0
    assert "Wrote joined.h and joined.c." in capsys.readouterr().out
    for name in ("joined.h", "joined.c"):
        assert (tmp_path / name).read_bytes() == (exported() / name).read_bytes()


def test_patterns_are_read_as_python_would():
    text = " Causal(align='end') & Window(3, None) | Prefix(2) & Neighborhood((3, 5), causal=(True, False), stride=2) "
    neighborhood = Neighborhood((3, 5), causal=(True, False), stride=2)
    assert parse_pattern(text) == Causal("end") & Window(3, None) | Prefix(2) & neighborhood
    assert parse_pattern("None & Causal()") == Causal()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a-b"], "identifier"),
        (["NineToothed"], "ninetoothed.h"),
        (["k" * 300], "at most 200"),
        (["mine"], "mine.c is not on record"),
        (["k", "--output-dir=missing"], "existing directory"),
        (["k", "--output-dir=mine.c"], "existing directory"),
        (["k", "--arch=gfx942"], "one of sm_75"),
        (["k", "--arch=sm_75"], "sm_80 or newer"),
        (["k", "--kv-heads=3"], "must divide"),
        (["k", "--value-dim=257"], "at most 256"),
        (["k", "--scale=nan"], "finite"),
        (["k", "--tokens=99999x99999"], "--tokens must come to at most"),
        (["k", "--heads=99999999"], "--heads times --tokens"),
        (["k", "--pattern=Causal"], "parentheses"),
        (["k", "--pattern=Causal("], "cannot be read"),
        (["k", "--pattern=Lengths([3])"], "follow from shapes"),
        (["k", "--pattern=open('made', 'w')"], "follow from shapes"),
        (["k", "--pattern=Prefix(open('made', 'w'))"], "literals"),
        (["k", "--pattern=Window(**{'left': 1})"], "by name"),
        (["k", "--pattern=Window(-1, 0)"], "left"),
        (["k", "--pattern=Window(1)"], "right"),
        (["k", "--pattern=Neighborhood((17, 3))"], "kernel_size"),
        (["k", "--pattern=" + "-" * 3000 + "1"], "--pattern"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_input_gets_one_line_and_writes_nothing(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.c").write_text("mine")
    assert main(["export", *USUAL, *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("mine.c", "mine")]


@pytest.mark.parametrize("flag", ["--tokens=0", "--tokens=2x2x2x2", "--tokens=4,4", "--dim=-1", "--dtype=float64"])
def test_malformed_flags_are_usage_errors(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["export", "k", *USUAL, flag])
    assert f"argument {flag.partition('=')[0]}" in capsys.readouterr().err


def test_without_a_gpu_the_architecture_must_be_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["export", "k", *USUAL[:-1], f"--output-dir={tmp_path}"]) == 1
    assert "name an architecture" in capsys.readouterr().err
