"""What the tests of the blksprs stand-in share: its generations, operands, and dense references."""

import pytest
import torch

from tests.support.replacing import replaced
from tests.support.sparse_cases import compressed, densified, elements

S = 16
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def bs(request):
    """The newest generation with the older names, unless a test asks for others with `generations`."""
    with replaced("blksprs", getattr(request, "param", None)) as module:
        yield module


@pytest.fixture(params=DEVICES)
def anywhere(request):
    """Makes the test's tensors on each device."""
    if request.param == "cuda":
        torch.set_default_device("cuda")
    yield
    torch.set_default_device(None)


def generations(*versions):
    return pytest.mark.parametrize("bs", versions, indirect=True)


def layout(*grid):
    """With an empty block row, and a block in the last row."""
    mask = torch.rand(grid) < 0.6
    mask[0, 0], mask[-1, -1, 0] = False, True
    return mask


def full(*grid):
    return torch.ones(grid, dtype=torch.bool)


def blocks(mask, block=S, dtype=torch.float32):
    return torch.randn(int(mask.count_nonzero()), block, block, dtype=dtype, requires_grad=True)


def indices(mask, low, high, block=S):
    return torch.randint(low, high, (int(mask.count_nonzero()), block, block))


def assert_matches(out, want, mask, *leaves):
    """`want` is dense, and `out` holds its blocks under `mask`, or is dense too. The leaves' gradients must agree."""
    want = want if mask is None else compressed(want, mask, out.shape[-1])
    assert_close(out, want)
    if leaves:
        grad = torch.randn(want.shape, dtype=want.dtype)
        got = torch.autograd.grad(out, leaves, grad, retain_graph=True)
        for ours, theirs in zip(got, torch.autograd.grad(want, leaves, grad, retain_graph=True), strict=True):
            assert_close(ours, theirs)


def assert_close(got, want):
    torch.testing.assert_close(got.as_subclass(torch.Tensor), want, rtol=1e-4, atol=1e-4, equal_nan=True)


def softmax(scores, visible):
    return scores.masked_fill(~visible, -1e30).softmax(-1) * visible


def attention(q, of_q, k, of_k, v, of_v, pairs, block, scale=None, hidden=None, bias=0):
    q, k, v = densified(q, of_q), densified(k, of_k), densified(v, of_v)
    visible = elements(pairs, block) if hidden is None else elements(pairs, block) & ~hidden
    return softmax(q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale) + bias, visible) @ v


def product(left, right):
    return left.float() @ right.float() > 0


def any_within(dense, block):
    batch, rows, columns = dense.shape
    return dense.reshape(batch, rows // block, block, columns // block, block).ne(0).any(4).any(2)
