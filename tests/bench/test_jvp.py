"""The benchmark's row for forward-mode derivatives."""

import torch

from foveal._bench.jvp import ForwardMode


def test_the_check_covers_the_output_and_its_tangent():
    row = ForwardMode("jvp", (2, 20, 2, 8), torch.float32, "cudnn", 1 / 3, clock="cpu")
    inputs = row.inputs()
    got, want = row.on_a_slice(row.contenders()["foveal"](*inputs), *inputs)
    assert got.shape == (2, 20, 8)
    torch.testing.assert_close(got, want, check_dtype=False, atol=1e-5, rtol=0)
