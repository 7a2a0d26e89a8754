"""A `BlockSparse` as the weight of a module."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from foveal.sparse import BlockSparse, Layout

MASKS = torch.tensor([[1, 0], [0, 1]]), torch.tensor([[0, 1], [1, 0]]), torch.tensor([[1, 1], [1, 0]])
WAYS = {
    "parameter inside": lambda x: BlockSparse(nn.Parameter(x.values), x.layout),
    "parameter outside": nn.Parameter,
    "buffer inside": lambda x: BlockSparse(nn.Buffer(x.values), x.layout),
    "buffer outside": nn.Buffer,
    "register_buffer": None,
}
ways = pytest.mark.parametrize("way", WAYS)


def layer(way="parameter inside", mask=MASKS[0]):
    linear, weight = nn.Linear(32, 32), BlockSparse.from_dense(torch.randn(32, 32), mask, 16)
    del linear.weight
    if WAYS[way] is None:
        linear.register_buffer("weight", weight)
    else:
        linear.weight = WAYS[way](weight)
    return linear


def dense(linear, x):
    return x @ linear.weight.to_dense().mT + linear.bias


def reopened(thing, **options):
    file = io.BytesIO()
    torch.save(thing, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


@ways
@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("mask", MASKS, ids=["same layout", "same count", "other count"])
def test_a_state_dict_restores_values_and_layout(way, mask, assign):
    saved, loaded, x = layer(way, mask), layer(way), torch.randn(3, 32)
    before = loaded(x), list(loaded.parameters())
    loaded.load_state_dict(reopened(saved.state_dict()), assign=assign)
    assert torch.equal(loaded.weight.to_dense(), saved.weight.to_dense())
    assert_close(loaded(x), dense(saved, x))
    assert assign or all(old is new for old, new in zip(before[1], loaded.parameters(), strict=True))
    loaded(x).sum().backward()


def test_a_state_dict_holds_plain_tensors():
    state = nn.Sequential(layer()).state_dict()
    assert {key: type(value) for key, value in state.items()} == dict.fromkeys(
        ["0.bias", "0.weight.values", "0.weight._extra_state"], torch.Tensor
    )
    holder = nn.Module()
    holder.mask, holder.result = nn.Buffer(layer().weight.detach(), persistent=False), layer().weight.detach()
    assert not copy.deepcopy(holder.double()).state_dict()
    holder.load_state_dict({})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight._extra_state": None}, "Missing key.*weight._extra_state"),
        ({"weight.values": None}, r"come with values of shape \(3, 16, 16\), got None"),
        ({"weight.values": torch.ones(2, 16, 16)}, r"come with values of shape \(3, 16, 16\), got \(2"),
        ({"weight._extra_state": torch.ones(1, 3)}, r"same shape, got \(1, 3\) and \(2, 2\)"),
        ({"weight._extra_state": MASKS[2] * 2}, "only 0 or 1"),
    ],
)
def test_a_damaged_state_dict_changes_nothing(changes, message):
    linear, state = layer(), layer(mask=MASKS[2]).state_dict() | changes
    before = linear.weight.to_dense()
    with pytest.raises(RuntimeError, match=message):
        linear.load_state_dict({key: value for key, value in state.items() if value is not None})
    assert torch.equal(linear.weight.to_dense(), before)


@pytest.mark.parametrize("way", ["parameter inside", "parameter outside"])
def test_an_optimizer_trains_it(way):
    linear, x = layer(way), torch.randn(3, 32)
    assert list(dict(linear.named_parameters())) == ["bias", "weight.values"]
    want = linear.weight.values - torch.autograd.grad(dense(linear, x).square().sum(), linear.weight.values)[0]
    linear(x).square().sum().backward()
    torch.optim.SGD(linear.parameters(), lr=1).step()
    assert_close(linear.weight.values, want, rtol=1e-4, atol=1e-4)


@ways
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_follows_the_module_to_a_dtype_and_device(way, device):
    linear, x = layer(way), torch.randn(3, 32)
    want = linear(x)
    assert_close(linear.to(device, torch.float64)(x.to(device, torch.float64)).to(want), want)
    assert linear.weight.layout.device.type == device
    assert_close(linear.float().cpu()(x), want)


def test_a_module_on_the_meta_device_is_filled_from_a_state_dict():
    saved, x = layer(mask=MASKS[2]), torch.randn(3, 32)
    emptied, assigned = layer().to("meta"), layer().to("meta")
    assert emptied(x.to("meta")).shape == x.shape
    emptied.to_empty(device="cpu").load_state_dict(saved.state_dict())
    assigned.load_state_dict(saved.state_dict(), assign=True)
    assert_close([emptied(x), assigned(x)], [saved(x)] * 2)


@ways
def test_copies_of_the_module_keep_it_registered(way):
    linear, x = layer(way).double(), torch.randn(3, 32).double()
    for other in copy.deepcopy(linear), reopened(linear, weights_only=False):
        assert other.state_dict().keys() == linear.state_dict().keys()
        assert other.weight.values.data_ptr() != linear.weight.values.data_ptr()
        assert torch.equal(other(x), linear(x))
    assert torch.equal(reopened(linear.weight).to_dense(), linear.weight.to_dense())


@pytest.mark.parametrize("way", ["parameter inside", "buffer inside"])
def test_the_layout_follows_a_write_to_the_mask_buffer(way):
    linear, source = layer(way).double(), layer(way, MASKS[1])
    shared = linear.weight.layout
    linear.get_buffer("weight.mask").copy_(source.get_buffer("weight.mask"))
    assert torch.equal(linear.weight.layout.mask, MASKS[1].bool())
    assert torch.equal(linear.state_dict()["weight._extra_state"], MASKS[1].bool())
    assert torch.equal(shared.mask, MASKS[0].bool())
    linear.get_buffer("weight.mask").fill_(True)
    with pytest.raises(ValueError, match="values and the mask buffer must have the same number of blocks, got 2 and 4"):
        linear(torch.ones(3, 32).double())


def test_the_mask_buffer_follows_the_layout():
    linear = layer().to("meta").to_empty(device="cpu").type(torch.float64)
    assert_close(linear.get_buffer("weight.mask"), MASKS[0].bool())
    linear.to("meta").load_state_dict(layer(mask=MASKS[2]).state_dict(), assign=True)
    assert_close(linear.get_buffer("weight.mask"), MASKS[2].bool())
    with torch.no_grad():
        linear.weight.copy_(layer(mask=MASKS[1]).weight)
    assert_close(linear.get_buffer("weight.mask"), MASKS[1].bool())


def test_a_parameter_list_takes_it():
    assert len(list(nn.ParameterList([layer().weight, layer().weight]).parameters())) == 2


class Both(nn.Module):
    """With a registered weight, and a parameter that is wrapped in every call."""

    def __init__(self):
        super().__init__()
        self.linear, self.values, self.layout = layer(), nn.Parameter(torch.randn(3, 16, 16)), Layout(MASKS[2])

    def forward(self, x):
        weight = self.linear.weight
        return (2 * weight - x[0]) @ (self.linear(x) @ weight @ BlockSparse(self.values, self.layout)).mT


def test_compiled_and_transformed():
    torch.compiler.reset()
    model, x = Both(), torch.randn(3, 32)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for mask in MASKS[1:]:
        model.linear.load_state_dict(layer(mask=mask).state_dict())
        named = dict(model.named_parameters())
        want = torch.autograd.grad(model(x).sum(), list(named.values()))
        assert_close(torch.autograd.grad(compiled(x).sum(), list(named.values())), want, rtol=1e-4, atol=1e-3)
        got = torch.func.grad(lambda given: torch.func.functional_call(model, given, x).sum())(named)
        assert_close(tuple(got.values()), want)
    assert_close(torch.export.export(model, (x,)).module()(x), model(x))


def test_its_tangent_is_any_block_sparse():
    weight = layer().weight
    assert_close(*torch.func.jvp(BlockSparse.to_dense, (weight,), (weight.detach(),)))
