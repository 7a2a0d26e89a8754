"""The programs in examples/. They run on the GPU if there is one."""

import math
import runpy

import pytest
import torch

import foveal
from tests.support.paths import ROOT

EXAMPLES = ROOT / "examples"


def load(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.mark.thorough
def test_the_classifier_learns_digits():
    pytest.importorskip("sklearn")
    assert load("digits")["main"]([]) >= 0.95


@pytest.mark.parametrize("aggregate", ["softmax", pytest.param("dilation", marks=pytest.mark.thorough)])
def test_the_morphological_classifier_learns_digits(aggregate):
    pytest.importorskip("sklearn")
    assert load("digits")["main"](["--morphological", aggregate, "--epochs", "3"]) >= 0.9


def test_opening_and_closing_are_scipys(tmp_path):
    ndimage, _ = pytest.importorskip("scipy.ndimage"), pytest.importorskip("matplotlib")
    images = load("open_and_close")["main"](["-o", str(tmp_path / "out.png")])
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    for name, operation in ("opened", ndimage.grey_opening), ("closed", ndimage.grey_closing):
        want = torch.from_numpy(operation(images["speckled"].cpu().numpy(), size=(3, 3, 1)))
        assert (images[name].cpu() - want)[2:-2, 2:-2].abs().max() <= 1e-3 * math.log(9) + 1e-6


def test_the_video_program(capsys):
    load("video_block")["main"](["--shape", "4", "16", "24", "--heads", "1"])
    shapes, word, padding = capsys.readouterr().out.splitlines()
    assert shapes.endswith("prompts of [32, 9] words give (2, 4, 16, 24, 64)")
    assert float(word.split()[-1]) > 0
    assert float(padding.split()[-1]) == 0


def test_composed_sparse_attention_is_the_fused_call():
    assert load("sparse_attention")["main"]() < 1e-4


@pytest.fixture
def call():
    """A small block, and its video, text and mask. The last prompt is empty."""
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        block = load("video_block")["VideoBlock"](32, 12, 2, foveal.Neighborhood((2, 4, 4), stride=(1, 2, 2)))
        video, text = torch.randn(3, 3, 6, 7, 32, requires_grad=True), torch.randn(3, 5, 12, requires_grad=True)
        return block, video, text, torch.arange(5) < torch.tensor([[5], [2], [0]])


def test_padding_has_no_effect(call):
    block, video, text, mask = call
    out = block(video, text, mask)
    assert torch.equal(block(video, text.where(mask[..., None], 100 * torch.randn_like(text)), mask), out)
    for entry, words in enumerate(mask.sum(1).tolist()):
        alone = block(video[entry, None], text[entry, None, :words], mask[entry, None, :words])
        torch.testing.assert_close(alone[0], out[entry])


def test_gradients_flow(call):
    block, video, text, mask = call
    block(video, text, mask).square().sum().backward()
    for tensor in video, *block.parameters():
        assert tensor.grad.isfinite().all()
        assert tensor.grad.any()
    assert torch.equal(text.grad.any(-1), mask)


def test_a_token_depends_on_its_window_only(call):
    block, video, text, mask = call
    (grad,) = torch.autograd.grad(block(video, text, mask)[0, 2, 2, 3].square().sum(), video)
    window = torch.zeros_like(grad[..., 0], dtype=torch.bool)
    window[0, 1:3, 1:5, 1:5] = True
    assert torch.equal(grad.any(-1), window)
