"""Patterns that hold tensors, as earlier releases pickled them and as their exported programs encode them."""

from pathlib import Path

import pytest
import torch

import foveal
from foveal import Blocks, Causal, Lengths, Mask, Neighborhood, Packed, Predicate, Prefix, Window
from foveal.patterns import decode, encode

FILE = Path(__file__).parent / "vectors" / "rules-0.1.pt"
TOKENS = (3, 4)
X = torch.zeros(1, *TOKENS, 1, 1)
NUMBERS = torch.arange(12)
PATTERNS = {
    "documents": Packed(torch.tensor([0, 5, 11]), torch.tensor([0, 7, 12])) & (Causal("end") | Prefix(2)),
    "padding": Lengths(torch.tensor([9]), torch.tensor([7])) & Neighborhood(3) | Window(1, None),
    "blocks": Blocks(NUMBERS.view(4, 3) % 2 == 0, (2, 2), key_block_shape=5),
    "indices": Blocks.from_indices(torch.tensor([[1], [-1], [0]]), 4),
    "mask": Mask(NUMBERS[:, None] % 3 == NUMBERS % 4),
    "everything": None | Causal(),
    "prepared": foveal.prepare(Predicate(lambda b, h, i, j: (i + j + h) % 3 == 0) & Causal(), X, X),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_stored_patterns_keep_their_meaning(name):
    pickled, encoded = torch.load(FILE, weights_only=True)[name]
    want = PATTERNS[name].to_dense(TOKENS)
    assert torch.equal(pickled.to_dense(TOKENS), want)
    assert torch.equal(decode(*encoded).to_dense(TOKENS), want)
    assert encode(PATTERNS[name])[:2] == encoded[:2]
