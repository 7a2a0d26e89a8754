"""The pair of autograd functions that all operations share."""

import pytest
import torch

import foveal
from foveal._core.kernels.support import WIDEST
from foveal._core.ops.autograd import Direct, Operation, apply_plain


def _scale(ctx, factor, x):
    ctx.factor = factor
    return x * factor, x + 0


def test_an_unused_output_has_no_gradient():
    seen = []

    def backward(ctx, needs_grad, grad, unused):
        seen.append((needs_grad, unused))
        return (grad * ctx.factor,)

    x = torch.ones(2, requires_grad=True)
    apply_plain(Operation("scaling", _scale, backward), 3, x)[0].sum().backward()
    assert x.grad.tolist() == [3, 3]
    assert seen == [((True,), None)]


def test_an_operation_without_a_backward_is_named_in_the_error():
    out, _ = Direct.apply(Operation("scaling", _scale), 3, torch.ones(2, requires_grad=True))
    with pytest.raises(NotImplementedError, match="scaling has no second derivative"):
        out.sum().backward()


def test_compiled_autograd_tells_operations_apart():
    """Their nodes have one class and the same shapes, which is all that its own cache looks at."""
    right = Operation("right", _scale, lambda ctx, _, grad, unused: (grad * ctx.factor,))
    negated = Operation("negated", _scale, lambda ctx, _, grad, unused: (-grad * ctx.factor,))
    for operation, expected in (right, 3), (negated, -3):
        x = torch.ones(2, requires_grad=True)
        loss = apply_plain(operation, 3, x)[0].sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
        assert x.grad.tolist() == [expected] * 2


def test_the_lse_of_wide_values_has_gradients():
    query, key = (torch.randn(1, 5, 1, 4, dtype=torch.float64, requires_grad=True) for _ in range(2))
    _, lse = foveal.attention(query, key, torch.randn(1, 5, 1, WIDEST + 1, dtype=torch.float64), return_lse=True)
    expected = torch.einsum("bihd,bjhd->bihj", query, key / 2).logsumexp(-1)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), (query, key)) for each in (lse, expected)))
