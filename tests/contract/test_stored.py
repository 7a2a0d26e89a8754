"""What users stored with a release opens whole and gives the same results. `stored_files.py` makes the files."""

import copy
import functools
import re

import pytest
import torch

import foveal
from foveal import Blocks, Causal, Lengths, Mask, Neighborhood, Packed, Predicate, Prefix, Window
from foveal._core.patterns import decode, encode
from tests.support.export_cases import exported
from tests.support.paths import STORED
from tests.support.replacing import replaced
from tests.support.stored_files import MODULES, checkered, package_named, seeded_results

FILE = STORED / "rules-0.1.pt"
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


RELEASE = STORED / "release-0.1"
PROGRAMS = sorted(path.stem for path in RELEASE.glob("*.pt2"))
SCHEMAS = [torch._C.parse_schema(line) for line in (RELEASE / "schemas.txt").read_text().splitlines()]


@functools.cache
def program(name):
    with replaced("morphottention"):
        return torch.export.load(RELEASE / f"{name}.pt2")


def calls(name):
    return torch.load(RELEASE / "calls.pt", weights_only=True)[name]


def assert_same(found, stored):
    """To within the rounding of the coarsest dtype among the results."""
    tolerance = 2**-6 if any(tensor.dtype == torch.bfloat16 for tensor in stored) else 2e-5
    torch.testing.assert_close(list(found), stored, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", [name for name in PROGRAMS if not name.endswith("-joint")])
def test_programs_give_their_outputs_and_gradients(name):
    module = program(name).module()
    for inputs, stored in calls(name):
        assert_same(seeded_results(module, inputs), stored)


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name.endswith("-joint")])
def test_programs_that_hold_their_backward_pass(name):
    module, (inputs, stored) = program(name).module(), calls(name.removesuffix("-joint"))[0]
    torch.manual_seed(0)
    assert_same(module(*inputs), stored)


def test_the_programs_call_every_released_operator_with_every_role():
    nodes = [node for name in PROGRAMS for node in program(name).graph.nodes if str(node.target).startswith("foveal.")]
    assert {node.target.name() for node in nodes} == {schema.name for schema in SCHEMAS}
    roles = {
        role for node in nodes if node.target.name() == "foveal::scored_attention" for role in node.args[8].split()
    }
    assert roles == {
        *("bias", "table", "slopes", "end_slopes", "block_bias", "block_slots"),
        *("sink", "extra_key", "extra_value", "extra_mask", "seed"),
    }


@pytest.mark.parametrize("released", SCHEMAS, ids=lambda schema: schema.name)
def test_released_schemas_are_accepted(released):
    schema = getattr(torch.ops.foveal, released.name.removeprefix("foveal::")).default._schema
    assert schema.is_backward_compatible_with(released), schema


def test_pickled_patterns_and_biases_give_their_results():
    with torch.serialization.safe_globals([Predicate, (checkered, "stored_files.checkered")]):
        inputs, cases = torch.load(RELEASE / "options.pt", weights_only=True)
    for options, stored in cases.values():
        assert_same(seeded_results(functools.partial(foveal.attention, **options), inputs), stored)
        assert repr(copy.deepcopy(options)) == repr(options)
    window = Neighborhood((2, 2), stride=(1, 2), dilation=(1, 2), causal=(True, False))
    assert {cases["neighborhood"][0]["pattern"], window} == {window}


@pytest.mark.parametrize("name", MODULES)
def test_pickled_modules_and_state_dicts_give_their_results(name):
    with package_named(name) as package:
        for kind, (pickled, state, x, stored) in torch.load(RELEASE / f"{name}.pt", weights_only=False).items():
            fresh = MODULES[name][kind][0](package)
            fresh.load_state_dict(state)
            assert repr(pickled) == repr(fresh)
            for module in pickled, fresh:
                torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
                assert_same(seeded_results(module, [x]), stored)


def test_sparse_tensors_open():
    stored = torch.load(RELEASE / "sparse.pt", weights_only=True)
    x, dense = stored["tensor"], stored["dense"]
    assert stored["layout"] is x.layout
    assert torch.equal(stored["transposed"].mask, x.layout.mask.mT)
    assert torch.equal(x.to_dense(), dense)
    torch.testing.assert_close(x @ dense.mT, dense @ dense.mT)
    with replaced("blksprs") as blksprs:
        blocks = torch.load(RELEASE / "blksprs.pt", weights_only=False)
        assert type(blocks) is blksprs.BlksprsTensor
        assert torch.equal(blksprs.ops.to_dense(blocks, x.layout.mask, 16), dense)


@pytest.mark.xdist_group("export")
def test_the_c_header_declares_what_it_did():
    pytest.importorskip("triton")
    released, current = (
        re.sub(r"/\*.*?\*/", "", (folder / "causal.h").read_text(), flags=re.DOTALL).split()
        for folder in (RELEASE, exported())
    )
    assert current == released
