"""One small file adds a pattern: `chunks.py` works everywhere, and nothing in foveal names it."""

import functools
import importlib.util
import io
import pathlib
import sys

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import foveal
from foveal import Causal, Lengths, Mask, Packed, Prefix, Window
from foveal._core.patterns import decode, encode
from foveal._core.patterns.counting import most_pairs
from foveal._core.patterns.dense import geometry_to_dense
from tests.support.reference import compare

_spec = importlib.util.spec_from_file_location(
    "foveal._core.patterns.chunks", pathlib.Path(__file__).parent / "chunks.py"
)
sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[_spec.name])
Chunks = sys.modules[_spec.name].Chunks

TOKENS = 75


def chunks(size, queries=TOKENS, keys=TOKENS, shift=0):
    return (torch.arange(queries)[:, None] + shift) // size == torch.arange(keys) // size


def padded(mask):
    return torch.nn.functional.pad(mask, (0, TOKENS - mask.shape[1], 0, TOKENS - mask.shape[0]))


CASES = {
    "alone": (lambda on: Chunks(20), chunks(20)),
    "and": (lambda on: Chunks(20) & Causal(), chunks(20).tril()),
    "or": (lambda on: Chunks(20) | Prefix(3), chunks(20) | (torch.arange(TOKENS) < 3)),
    "twice": (lambda on: Chunks(20) & Chunks(33) & Window(9, None), (chunks(20) & chunks(33)).triu(-9)),
    "packed": (
        lambda on: Packed(on([0, 27, 27, 70])) & Chunks(20),
        padded(torch.block_diag(chunks(20, 27, 27), chunks(20, 43, 43))),
    ),
    "packed-end": (
        lambda on: Packed(on([0, 9, 70]), on([0, 45, 75])) & Chunks(20, "end"),
        padded(torch.block_diag(chunks(20, 9, 45, 36), chunks(20, 61, 30, -31))),
    ),
    "lengths-end": (lambda on: Lengths(on([60]), on([33])) & Chunks(20, "end"), padded(chunks(20, 33, 60, 27))),
}


def check(target, pattern, mask, attend=foveal.attention):
    inputs = target.inputs(mask.shape[:1], mask.shape[1:], batch=1, heads=1)
    call = functools.partial(attend, pattern=pattern, return_lse=True, backend=target.backend)
    compare(inputs, Mask(mask), call=call)


@pytest.mark.sample(
    *(f"eager-cpu-float32-{case}" for case in CASES), "portable-cpu-float32-alone", "portable-cpu-float32-packed-end"
)
@pytest.mark.parametrize("case", CASES)
def test_attention_and_its_gradients(target, case):
    make, mask = CASES[case]
    check(target, make(functools.partial(torch.tensor, device=target.device)), mask)


@pytest.mark.parametrize("case", CASES)
def test_its_mask_survives_the_operators_encoding(case):
    make, mask = CASES[case]
    assert torch.equal(decode(*encode(make(torch.tensor))).to_dense(TOKENS)[0, 0], mask)


@pytest.mark.parametrize("align", ["start", "end"])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 50), (32, 16), (17, 64), (70, 9)])
def test_its_geometry_and_the_transpose(queries, keys, align):
    geometry = Chunks(7, align)._geometry((queries,), (keys,))
    mask = chunks(7, queries, keys, keys - queries if align == "end" else 0).numpy()
    assert np.array_equal(geometry_to_dense(geometry), mask)
    assert np.array_equal(geometry_to_dense(geometry.transposed()), mask.T)
    assert geometry.pairs() == geometry.transposed().pairs() == mask.sum()


def test_it_needs_align_as_causal_does():
    query, key = torch.zeros(1, 4, 1, 8), torch.zeros(1, 6, 1, 8)
    with pytest.raises(ValueError, match=r"align must be given when the lengths differ \(4 queries, 6 keys\)"):
        foveal.attention(query, key, key, Chunks(2))
    with pytest.raises(ValueError, match="align must be given when Packed has key_offsets"):
        Packed(torch.tensor([0, 4]), torch.tensor([0, 6])) & Chunks(2)


@pytest.mark.parametrize("case", ["alone", "and"])
def test_compiled(native, case):
    make, mask = CASES[case]
    torch.compiler.reset()
    check(native, make(None), mask, torch.compile(foveal.attention, fullgraph=True, dynamic=True, backend="aot_eager"))


def test_exported_with_the_pattern_as_an_input():
    class Layer(torch.nn.Module):
        def forward(self, x, pattern):
            return foveal.attention(x, x, x, pattern)

    x, pattern = torch.randn(1, TOKENS, 1, 8), Chunks(20) | Prefix(3)
    exported = torch.export.export(Layer(), (x, pattern)).module()
    torch.testing.assert_close(exported(x, pattern), foveal.attention(x, x, x, Mask(CASES["or"][1])))


@pytest.mark.parametrize("case", ["alone", "and", "or", "twice"])
def test_explained_and_counted(case):
    make, mask = CASES[case]
    x = torch.randn(1, TOKENS, 1, 8)
    assert foveal.explain(x, x, x, make(None)).pairs_wanted == mask.sum()
    assert most_pairs(make(None), (TOKENS,), (TOKENS,)) == mask.sum()
    with FlopCounterMode(display=False) as counter:
        foveal.attention(x, x, x, make(None))
    assert counter.get_total_flops() == 4 * 8 * mask.sum()


@pytest.mark.parametrize(("case", "name"), [("alone", "Chunks(20)"), ("or", "Chunks(20) | Prefix(3)")])
def test_plotted(case, name):
    pytest.importorskip("matplotlib")
    make, mask = CASES[case]
    figure = foveal.plot(make(None), TOKENS, query=45)
    figure.savefig(io.BytesIO(), format="png")
    texts = [text.get_text() for text in figure.texts]
    assert f"{name} on {TOKENS} tokens" in texts
    assert f"It sees {mask[45].sum()} of {TOKENS} keys" in texts
