"""Block-sparse operands, and the comparison of an operation on them with dense PyTorch."""

import torch

from foveal.sparse import BlockSparse, Layout
from tests.support.targets import Target

MASKS = ("random", "holes", "none", "all")


class Maker(Target):
    dense = Target.randn

    def layout(self, *grid, kind="random"):
        """`holes` has an empty first row and last column."""
        mask = torch.rand(grid) < {"none": 0, "all": 1}.get(kind, 0.6)
        if kind == "holes":
            mask[..., 0, :] = mask[..., -1] = False
        return Layout(mask.to(self.device))

    def sparse(self, *grid, block=16, kind="random"):
        return self.under(self.layout(*grid, kind=kind), block)

    def under(self, layout, block=16):
        return BlockSparse(self.dense(layout.count, block, block), layout)

    def indices(self, *grid, low=0, high, block=16, dtype=torch.int64, kind="random"):
        layout = self.layout(*grid, kind=kind)
        return BlockSparse(torch.randint(low, high, (layout.count, block, block)).to(self.device, dtype), layout)


def elements(mask, block):
    """A layout's mask, for every element."""
    return mask.repeat_interleave(block, -1).repeat_interleave(block, -2)


def present(x):
    return elements(x.layout.mask, x.block_size)


def _blocks(dense, block):
    *batch, rows, columns = dense.shape
    return dense.reshape(*batch, rows // block, block, columns // block, block).transpose(-3, -2)


def densified(values, mask):
    """Through PyTorch alone, and differentiable."""
    *batch, rows, columns = mask.shape
    block = values.shape[-1]
    blocks = values.new_zeros(*mask.shape, block, block).index_put((mask,), values)
    return blocks.transpose(-3, -2).reshape(*batch, rows * block, columns * block)


def compressed(dense, mask, block):
    return _blocks(dense, block)[mask]


def _data(x):
    return x.values if isinstance(x, BlockSparse) else x


def _largest(tensor):
    return tensor.abs().max().item() if tensor.numel() else 0.0


def _results(out, leaves, grad):
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    return [out, *(torch.autograd.grad(out, wanted, grad.to(out.dtype), materialize_grads=True) if wanted else ())]


def compare(function, dense_function, *operands, layout=None, exact=False, grad=None):
    """Hold a result and every gradient to twice dense PyTorch's error against float64, plus rounding.

    `dense_function` gets zeros in absent blocks. A sparse result must have the mask `layout`, and is compared there.
    """
    leaves = [_data(x).detach().requires_grad_(x.dtype.is_floating_point) for x in operands]
    masks = [x.layout.mask if isinstance(x, BlockSparse) else None for x in operands]
    pairs = zip(operands, leaves, strict=True)
    result = function(*(BlockSparse(leaf, x.layout) if isinstance(x, BlockSparse) else leaf for x, leaf in pairs))
    assert isinstance(result, BlockSparse) == (layout is not None)
    if layout is not None:
        assert torch.equal(result.layout.mask, layout)
    out = _data(result)
    grad = torch.randn(out.shape).to(out) if grad is None else grad(out)

    def through_dense(cast):
        own = [cast(leaf.detach()).requires_grad_() if leaf.requires_grad else leaf for leaf in leaves]
        dense = dense_function(*(x if m is None else densified(x, m) for x, m in zip(own, masks, strict=True)))
        assert dense.shape == result.shape
        return _results(dense if layout is None else compressed(dense, layout, result.block_size), own, grad)

    got, plain, wide = _results(out, leaves, grad), through_dense(lambda x: x), through_dense(torch.Tensor.double)
    for number, (ours, theirs, want) in enumerate(zip(got, plain, wide, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), number
        finite = want.isfinite()
        torch.testing.assert_close(ours[~finite].double(), want[~finite], equal_nan=True, rtol=0, atol=0)
        error, plain_error = _largest((ours - want)[finite]), _largest((theirs - want)[finite].nan_to_num(0, 0, 0))
        sums = torch.promote_types(ours.dtype, torch.float32)
        rounding = (torch.finfo(ours.dtype).eps + 16 * torch.finfo(sums).eps) * max(_largest(want[finite]), 1)
        allowed = 0 if exact else 2 * plain_error + rounding
        assert error <= allowed, f"result {number}: {error:.3g}, against {plain_error:.3g} for dense PyTorch"
    return result


def dense_softmax(x, visible, dim=-1):
    blind = ~visible.any(dim, keepdim=True)
    return x.masked_fill(~(visible | blind), -torch.inf).softmax(dim).masked_fill(blind, 0)
