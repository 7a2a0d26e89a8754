"""Patterns in diffusers' models outlast `save_pretrained`, and fit themselves to short videos."""

import copy
import json
import subprocess
import sys

import pytest
import torch

from foveal import Blocks, Mask, Neighborhood, Predicate, Prefix
from foveal.integrations.diffusers import PatternProcessor, apply, remove
from tests.integrations.test_diffusers import (
    KNOWN,
    VIDEO,
    Case,
    assert_different,
    assert_same,
    reloaded,
)


@torch.no_grad()
@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n == "flux" else pytest.mark.thorough) for n in KNOWN])
def test_each_layer_gets_its_pattern_back(name, tmp_path):
    case = Case(name)
    dense, config = case.output(), dict(case.model.config)
    patterns = iter([Neighborhood(3, stride=2), Neighborhood(2) | Prefix(1), None] * 2)
    apply(case.model, lambda _: next(patterns))
    loaded = reloaded(case, tmp_path)
    assert_different(case.output(), dense)
    assert_same(case.output(loaded), case.output())
    assert not any("foveal" in key for key in (*loaded.config, *case.model.config, *config))
    other = Case(name, grid=tuple(size + 1 for size in case.grid))  # The grid is still each call's own.
    assert_same(other.output(loaded), other.output(case.model))


def test_tensors_are_saved_and_follow_the_model(place, tmp_path):
    case = Case("wan", place)
    visible = (torch.rand(60, 60) > 0.5) | torch.eye(60, dtype=torch.bool)
    layout = torch.ones(3, 3, dtype=torch.bool).tril()
    patterns = iter([Mask(visible.to(place)) & Neighborhood(3), Blocks(layout.to(place), (1, 4, 5))])
    apply(case.model, lambda _: next(patterns), grid=VIDEO)
    loaded = copy.deepcopy(reloaded(case, tmp_path)).to(place)
    with torch.inference_mode():
        case.output(loaded)
    want, case.model = case.results(), loaded
    assert_same(case.results(), want)
    with pytest.raises(ValueError, match="apply was given grid"):
        Case("wan", place, grid=(2, 4, 5)).output(loaded)


@torch.no_grad()
def test_processors_that_were_set_by_hand_are_saved(tmp_path):
    case = Case("ltx")
    dense, layer = case.output(), case.model.transformer_blocks[1].attn1
    layer.set_processor(PatternProcessor(layer.processor, Neighborhood(2), VIDEO))
    assert_different(case.output(), dense)
    assert_same(case.output(reloaded(case, tmp_path)), case.output())


@torch.no_grad()
def test_a_removed_pattern_is_not_saved(tmp_path):
    case = Case("dit")
    dense = case.output()
    apply(case.model, Neighborhood(3))
    case.model = reloaded(case, tmp_path / "patterned")
    remove(case.model)
    assert_same(case.output(reloaded(case, tmp_path / "dense")), dense)
    assert "foveal" not in (tmp_path / "dense" / "config.json").read_text()


def test_a_predicate_is_not_lost_in_silence(tmp_path):
    case = Case("dit")
    apply(case.model, Neighborhood(3) & Predicate(lambda b, h, i, j: j <= i))
    with pytest.warns(UserWarning, match="foveal cannot save a Predicate"):
        case.model.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="attends densely until apply"):
        type(case.model).from_pretrained(tmp_path)


@pytest.mark.thorough
def test_another_process_restores_the_pattern_or_is_told_how(tmp_path):
    case = Case("dit")
    apply(case.model, Neighborhood(3))
    case.model.save_pretrained(tmp_path)
    assert len(json.loads((tmp_path / "config.json").read_text())["_foveal"]["patterns"]) == 1
    code = f"""
import sys; sys.path = {sys.path}
import diffusers, foveal
for _ in range(2):
    model = diffusers.AutoModel.from_pretrained({str(tmp_path)!r})
    print(type(model.transformer_blocks[0].attn1.processor).__name__)
    foveal.integrations.diffusers.register()
"""
    done = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True)
    assert done.stdout.split() == ["AttnProcessor2_0", "PatternProcessor"]
    assert done.stderr.count("foveal.integrations.diffusers.register()") == 1


@pytest.mark.parametrize("is_given", [False, True], ids=["own-grid", "given-grid"])
@pytest.mark.parametrize(
    ("frames", "window", "fitting"),
    [
        (1, Neighborhood(3), Neighborhood((1, 3, 3))),
        (2, Neighborhood((4, 8, 2), stride=(4, 2, 2)), Neighborhood((2, 4, 2), stride=2)),
        (1, Neighborhood(2, dilation=2) | Prefix(2), Neighborhood((1, 2, 2), dilation=(1, 2, 2)) | Prefix(2)),
        (4, Neighborhood(3, dilation=(2, 1, 1), causal=True), Neighborhood((2, 3, 3), dilation=(2, 1, 1), causal=True)),
    ],
    ids=["one-frame", "strided", "joined", "dilated"],
)
def test_a_window_shrinks_to_a_short_axis(frames, window, fitting, is_given):
    case = Case("wan", grid=(frames, 4, 5))
    want = case.under_mask(fitting)
    apply(case.model, window, grid=case.grid if is_given else None)
    assert_same(case.results(), want)


@pytest.mark.thorough
@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_a_compiled_loaded_model_takes_videos_of_any_length(dynamic, tmp_path):
    case = Case("wan")
    apply(case.model, Neighborhood(3) | Mask(torch.zeros(1, 1, dtype=torch.bool)))
    torch.compiler.reset()
    compiled = torch.compile(reloaded(case, tmp_path), fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for frames in 4, 2, 1:
        other = Case("wan", grid=(frames, 4, 5))
        assert_same(other.output(compiled), other.output(case.model))
