"""Bad input to `foveal.sparse` is refused by name."""

import pytest
import torch

from foveal import sparse
from foveal.sparse import BlockSparse, Layout

LAYOUT = Layout(torch.tensor([[[1, 0, 1], [0, 1, 0]]] * 2))
X, DENSE = BlockSparse(torch.zeros(6, 16, 16), LAYOUT), torch.zeros(2, 32, 48)
INDEX, HALF, META = X.to(torch.int64), X.to(torch.float16), X.to("meta")
LARGE = BlockSparse(torch.zeros(1, 32, 32), torch.ones(1, 1))
PAIRS = Layout(torch.ones(2, 2))


def bsr(starts, columns, block=(16, 16)):
    values, shape = torch.zeros(len(columns), *block), (2 * block[0], 2 * block[1])
    return BlockSparse.from_bsr(torch.sparse_bsr_tensor(starts, columns, values, shape, check_invariants=False))


VALUE_ERRORS = {
    r"power of 2.*got 24": lambda: BlockSparse.from_dense(DENSE, LAYOUT, 24),
    r"at least 16.*got 8": lambda: BlockSparse.from_dense(DENSE, None, 8),
    r"power of 2.*got -16": lambda: X.reblock(-16),
    r"divisible by block_size 32, got \(2, 32, 48\)": lambda: BlockSparse.from_dense(DENSE, LAYOUT, 32),
    r"the tensor must be divisible by block_size 32": lambda: X.reblock(32),
    r"shape \(2, 2, 3\) for x of shape \(2, 32, 48\).*got \(2, 2\)": lambda: BlockSparse.from_dense(DENSE, PAIRS, 16),
    r"shape \(2, 3\) for x of shape \(32, 48\).*got \(2, 2, 3\)": lambda: BlockSparse.from_dense(DENSE[0], LAYOUT, 16),
    r"x and layout must have the same device, got cpu and meta": lambda: BlockSparse.from_dense(DENSE, META.layout, 16),
    r"x must have 2 or more dimensions": lambda: BlockSparse.from_dense(DENSE[0, 0], LAYOUT, 16),
    r"values and layout must have the same number of blocks, got 5 and 6": lambda: BlockSparse(X.values[1:], LAYOUT),
    r"values and layout must have the same device, got meta and cpu": lambda: BlockSparse(META.values, LAYOUT),
    r"values must be \[blocks.*\(2, 32, 48\)": lambda: BlockSparse(DENSE, LAYOUT),
    r"block_size 32, got shape \(6, 16, 16\)": lambda: BlockSparse(X.values, LAYOUT, 32),
    r"only 0 or 1, got 2": lambda: Layout(torch.tensor([[0, 2]])),
    r"only 0 or 1, got nan": lambda: Layout(torch.tensor([[0, torch.nan]])),
    r"room for at most.*65536, 65536": lambda: Layout(torch.ones(1, 1).expand(65536, 65536)),
    r"room for at most.*20000000": lambda: X.repeat(10**7, 10**7, 1),
    r"room for at most.*62500000": lambda: sparse.causal_layout([10**9], 16),
    r"a side has at most": lambda: sparse.full_layout((16, 2**31), 16),
    r"cannot do on the meta device": lambda: Layout(META.layout.mask),
    r"block rows and columns, got \(2, 3\) and \(2, 2\)": lambda: LAYOUT | PAIRS,
    r"columns must be the right's rows.*\(2, 2, 3\) and \(2, 2\)": lambda: LAYOUT @ PAIRS,
    r"left and right must have the same dtype, got torch.float16 and torch.float32": lambda: HALF @ DENSE.mT,
    r"left and right must have the same device, got cpu and meta": lambda: DENSE.mT @ META,
    r"left's columns must be right's rows, got shapes \(2, 32, 48\) and \(2, 32, 48\)": lambda: X @ X,
    r"left and right must have the same block size, got 32 and 16": lambda: LARGE @ X,
    r"left and right must broadcast, got \(2,\) and \(3,\)": lambda: X @ torch.zeros(3, 48, 1),
    r"needs a layout": lambda: sparse.matmul(DENSE, DENSE.mT),
    r"pass one of them": lambda: sparse.matmul(X, X.mT, at=PAIRS, dense=True),
    r"at of shape \(2, 2, 3\) does not cut a result of 32 by 32": lambda: sparse.matmul(X, X.mT, at=LAYOUT),
    r"same block size, got 16 and 32": lambda: sparse.matmul(X, X.mT, at=LARGE.layout),
    r"needs two matrices": lambda: sparse.matmul(X, DENSE[0, 0], at=PAIRS),
    r"weight must be \[features divisible by 16, 48\].*\(20, 48\)": lambda: sparse.linear(X, torch.zeros(20, 48)),
    r"bias must have shape \(32,\).*\(3,\)": lambda: sparse.linear(X, DENSE[0], torch.zeros(3)),
    r"x and bias must have the same dtype": lambda: sparse.linear(X, DENSE[0], torch.zeros(32).double()),
    r"operand and the right must have the same dtype, got torch.float32 and torch.float16": lambda: X + HALF,
    r"operand and the right must have the same device, got cpu and meta": lambda: X * META,
    r"same rows and columns, got \(32, 48\) and \(48, 32\)": lambda: X - X.mT,
    r"same block size, got 16 and 32$": lambda: X + LARGE,
    r"dense one must have the same dtype, got torch.float16 and torch.float32": lambda: HALF + DENSE,
    r"dense one must have the same device, got cpu and meta": lambda: X * torch.ones((), device="meta"),
    r"broadcast to the sparse one's shape \(2, 32, 48\), got \(32,\)": lambda: X + torch.zeros(32),
    r"same shape, got \(6, 16, 16\) and \(\)": lambda: X.map(torch.sum),
    r"keep the shape \(64, 48\) of the rows, got \(64, 16\)": lambda: X.map_rows(torch.nn.Linear(48, 16)),
    r"normalized_shape.*got \(32, 48\)": lambda: torch.nn.LayerNorm((32, 48))(X),
    r"last two axes of shape \(2, 32, 48\), got 0": lambda: X.softmax(0),
    r"dim must be from -3 to 2.*got 3": lambda: X.sum(3),
    r"can be swapped, got 0 and 1": lambda: X.transpose(0, 1),
    r"rows and columns must have the same dtype": lambda: sparse.broadcast_add(DENSE[0, 0], INDEX.values[0, 0], LAYOUT),
    r"layout of shape \(2, 2, 3\) does not cut": lambda: sparse.broadcast_sub(DENSE[0, 0], DENSE[0, 0], LAYOUT),
    r"no larger except along dim -1, got shapes \(2, 48, 32\) and \(2, 32, 48\)": lambda: X.gather(-1, INDEX.mT),
    r"index must have the same device, got meta and cpu": lambda: META.gather(-1, INDEX),
    r"same shape, got \(2, 32, 96\) and \(2, 32, 48\)": lambda: X.repeat(1, 1, 2).scatter(-1, INDEX, LAYOUT),
    r"an entry for each axis.*got \(2, 2\)": lambda: X.repeat(2, 2),
    r"repeats must be at least 0, got -1": lambda: X.repeat(1, -1, 1),
    r"result's layout, \(4, 2, 3\), got \(2, 2, 3\)": lambda: X.repeat_interleave(2, at=LAYOUT),
    r"dim must be a batch axis": lambda: X.repeat_interleave(2, -1),
    r"3 block columns must be divisible by partitions, got 2": lambda: X.split(2),
    r"\(2, 32, 48\) must be divisible by partitions, got 3": lambda: X.merge(3),
    r"\(2, 32, 48\) cannot become \(64, 48\)": lambda: X.reshape(64, 48),
    r"cannot become \(-1, -1, 32, 48\)": lambda: X.reshape(-1, -1, 32, 48),
    r"fill_value 0.5 does not fit torch.int64": lambda: INDEX.to_dense(0.5),
    r"fill_value -1000000000.0 does not fit torch.float16": lambda: HALF.to_dense(-1e9),
    r"rule must be": lambda: sparse.product_layout(PAIRS, PAIRS, "fast"),
    r"lengths must be at least 0, got -1": lambda: sparse.causal_layout(torch.tensor([-1]), 16),
    r"lengths must be at least 0, got -2": lambda: sparse.causal_mask(torch.tensor([3, -2]), LAYOUT, 16),
    r"window must be at least 1, got 0": lambda: sparse.causal_layout([3], 16, 0),
    r"batch shape \(2,\), got \(1,\)": lambda: sparse.causal_mask([3], LAYOUT, 16),
    r"query and value must have the same dtype": lambda: sparse.attention(X, X, HALF, PAIRS),
    r"query and key must have the same last size, got 48 and 32": lambda: sparse.attention(X, X.mT, X, PAIRS),
    r"layout of shape \(2, 2, 3\) does not cut a result of 32 by 32": lambda: sparse.attention(X, X, X, LAYOUT),
    r"bias must be.*\(2, 32, 32\), got shape \(2, 32, 48\)": lambda: sparse.attention(X, X, X, PAIRS, bias=X),
    r"query and mask must have the same device": lambda: sparse.attention(X, X, X, PAIRS, mask=META),
    r"must broadcast to the operands', got \(3,\) and \(2,\)": lambda: sparse.attention(X, X, X, torch.ones(3, 2, 2)),
    r"square blocks": lambda: bsr([0, 1, 1], [0], (16, 32)),
    r"block size must be a power of 2.*got 4": lambda: bsr([0, 1, 1], [0], (4, 4)),
    r"row indices do not describe": lambda: bsr([0, 2, 1], [0]),
    r"column indices must be from 0 to 1": lambda: bsr([0, 1, 1], [2]),
    r"lists a block twice": lambda: bsr([0, 2, 2], [1, 1]),
}
TYPE_ERRORS = {
    r"layout must be a Layout or a tensor, got list": lambda: BlockSparse(X.values, [[1]]),
    r"values must be a tensor, got BlockSparse": lambda: BlockSparse(X, LAYOUT),
    r"x must be a dense tensor": lambda: BlockSparse.from_dense(DENSE.to_sparse(), LAYOUT, 16),
    r"block_size must be an integer, got 16.0": lambda: X.reblock(16.0),
    r"fill_value must be a real number, got str": lambda: X.to_dense("0"),
    r"must be float16.*got torch.int64": lambda: INDEX.softmax(),
    r"left and right must be float16": lambda: INDEX @ INDEX.mT,
    r"right must be a BlockSparse or a tensor, got list": lambda: sparse.matmul(X, [1]),
    r"index must be int32 or int64, got torch.float32": lambda: X.gather(0, X),
    r"index must be a BlockSparse, got Tensor": lambda: X.gather(0, DENSE.long()),
    r"mask must be a BlockSparse, got Tensor": lambda: sparse.attention(X, X, X, PAIRS, mask=DENSE),
    r"cumsum does not take a BlockSparse": lambda: torch.cumsum(X, 0),
    r"clamp takes a BlockSparse only with numbers": lambda: torch.clamp(X, DENSE),
    r"unsupported operand": lambda: X + "1",
    r"no truth value": lambda: bool(X),
    r"join layouts with & and": lambda: LAYOUT and PAIRS,
    r"torch.sparse_bsr, got torch.strided": lambda: BlockSparse.from_bsr(DENSE),
    r"lengths must be integers": lambda: sparse.causal_layout(torch.ones(1), 16),
}


@pytest.mark.filterwarnings("ignore:Sparse BSR")
@pytest.mark.parametrize("message", [*VALUE_ERRORS, *TYPE_ERRORS])
def test_refusals(message):
    with pytest.raises(ValueError if message in VALUE_ERRORS else TypeError, match=message):
        (VALUE_ERRORS | TYPE_ERRORS)[message]()
