"""Augmented assignments write into a `BlockSparse`, as they do into a tensor."""

import operator

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from foveal.sparse import BlockSparse, Layout

LOWER, DIAGONAL = Layout(torch.ones(2, 2).tril()), Layout(torch.eye(2))


def positive(layout):
    return BlockSparse(torch.rand(layout.count, 16, 16) + 0.5, layout)


OPERANDS = {
    "number": lambda: 0.5,
    "scalar": lambda: torch.tensor(0.5),
    "matrix": lambda: torch.rand(32, 32) + 0.5,
    "row": lambda: torch.rand(32) + 0.5,
    "column": lambda: torch.rand(32, 1) + 0.5,
    "same layout": lambda: positive(LOWER),
    "equal layout": lambda: positive(Layout(LOWER.mask)),
}


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "pow"])
@pytest.mark.parametrize("kind", OPERANDS)
def test_values_and_gradients_are_those_of_the_plain_operator(name, kind):
    leaf, other = positive(LOWER).requires_grad_(), OPERANDS[kind]()
    leaves = [leaf.values]
    if kind != "number":
        leaves.append((other.values if isinstance(other, BlockSparse) else other).requires_grad_())
    x, want = leaf.clone(), getattr(operator, name)(leaf, other).values
    values = x.values
    assert getattr(operator, f"i{name}")(x, other) is x
    assert_close(values, want)
    assert_close(torch.autograd.grad(values.sin().sum(), leaves), torch.autograd.grad(want.sin().sum(), leaves))


def test_another_layout_is_taken_if_the_blocks_stay():
    x, y = positive(LOWER), positive(DIAGONAL)
    want = (x + y).values, (y * x).values
    before = x.clone()
    x += y
    y *= before
    assert_close((x.values, y.values), want)


@pytest.mark.parametrize(
    ("function", "own", "other", "message"),
    [
        (operator.iadd, DIAGONAL, LOWER, "keep its blocks.*has 2, and the result 3"),
        (operator.imul, LOWER, DIAGONAL, "keep its blocks.*has 3, and the result 2"),
        (operator.itruediv, LOWER, Layout(LOWER.mask.expand(2, 2, 2)), r"batch shape, got \(\) and \(2,\)"),
    ],
)
def test_a_result_with_other_blocks_is_refused(function, own, other, message):
    x = positive(own)
    before = x.values.clone()
    with pytest.raises(ValueError, match=message):
        function(x, positive(other))
    assert torch.equal(x.values, before)


def test_compiled_code_refuses_other_blocks_too():
    torch.compiler.reset()
    compiled = torch.compile(lambda x, y: operator.iadd(x, y).values, fullgraph=True, backend="aot_eager")
    x, y = positive(Layout(LOWER.mask)), positive(Layout(DIAGONAL.mask))
    want = x.to_dense() + y.to_dense()
    compiled(x, y)
    assert_close(x.to_dense(), want)
    with pytest.raises(RuntimeError, match="must keep its blocks"):
        compiled(y, x)


@pytest.mark.parametrize("kind", [nn.Parameter, nn.Buffer])
def test_a_modules_weight_is_updated(kind):
    module = nn.Module()
    module.weight = kind(BlockSparse(torch.ones(2, 16, 16), DIAGONAL))
    with torch.no_grad():
        weight = module.weight
        weight *= 2
        module.weight *= 3
        module.weight.values *= 5
    assert module.state_dict()["weight.values"].unique().tolist() == [30]


def test_a_leaf_refuses_and_its_gradient_is_updated():
    x = positive(LOWER).requires_grad_()
    with pytest.raises(RuntimeError, match="leaf"):
        x += 1
    x.to_dense().sum().backward()
    x.grad *= 2
    assert x.values.grad.unique().tolist() == [2]
    with pytest.raises(ValueError, match="grad must share"):
        x.grad = positive(DIAGONAL)
    with pytest.raises(AttributeError, match="values cannot be replaced"):
        x.values = x.values.clone()


def test_copies_and_their_source_stay_apart():
    x = positive(Layout(torch.ones(1, 1, 1)))
    before, dense = x.values.clone(), x.to_dense()
    copies = x.repeat(1, 1, 1), x.repeat_interleave(1), x.split(1), x.merge(1), x.mT
    for copy in *copies, BlockSparse.from_dense(dense, x.layout, 16):
        copy += 1
    assert torch.equal(x.values, before)
    assert torch.equal(dense, before)
