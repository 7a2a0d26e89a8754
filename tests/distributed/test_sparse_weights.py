"""A `BlockSparse` weight under `DistributedDataParallel`, where each rank has drawn a layout of its own."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.sparse.test_modules import MASKS, layer
from tests.support.distributed_pool import MARKS, run

pytestmark = MARKS


def _built(rank, way):
    torch.manual_seed(rank)
    return layer(way, MASKS[rank]), torch.randn(3, 32)


def _trained(model, x):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()


def _on_a_rank(group, way, is_compiled):
    torch.compiler.reset()
    linear, x = _built(dist.get_rank(group), way)
    model = torch.compile(linear, fullgraph=True, backend="aot_eager") if is_compiled else linear
    model(x)  # What it derives from the rank's own layout must not be used afterwards.
    _trained(DistributedDataParallel(model, process_group=group), x)
    return linear.weight.to_dense().detach(), linear.bias.detach()


@pytest.mark.parametrize(
    ("way", "is_compiled"), [("parameter inside", False), ("parameter outside", True), ("buffer outside", False)]
)
def test_all_ranks_train_the_layout_of_rank_0(way, is_compiled):
    (linear, first), (_, second) = _built(0, way), _built(1, way)
    _trained(linear, torch.cat([first, second]))
    want = linear.weight.to_dense(), linear.bias
    torch.testing.assert_close(run(2, _on_a_rank, way, is_compiled), [want] * 2)
