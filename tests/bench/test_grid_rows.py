"""The rows for grids, shrunk to run on a CPU. Measuring one checks every contender against float64."""

from dataclasses import replace

import pytest
import torch

from foveal._bench.grid_rows import GRID_ROWS
from foveal._bench.lossy_rows import LOSSY_ROWS
from foveal._bench.measure import _checked_runs

SMALL = {"swin": (2, 14, 21, 2, 8), "wrap": (1, 6, 9, 12, 2, 8), "upsample": (1, 40, 70, 2, 8)}
SMALL |= {"on-grid": (2, 17, 20, 2, 8), "small-map": (2, 14, 14, 2, 8), "last-stage": (2, 7, 7, 2, 8)}


@pytest.mark.parametrize("row", GRID_ROWS + LOSSY_ROWS, ids=lambda row: row.name)
def test_every_contender_is_right(row):
    row = replace(
        row, sizes=SMALL.get(row.name.removesuffix("-float32"), (1, 5, 17, 20, 2, 8)), dtype=torch.float32, clock="cpu"
    )
    inputs = [tensor.requires_grad_(row.backward_target is not None) for tensor in row.inputs()]
    for name, function in row.contenders().items():
        runs = _checked_runs(row, name, function, inputs)
        assert ("backward" in runs) == (row.backward_target is not None)
    assert str(row).endswith("float32")
