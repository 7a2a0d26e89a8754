"""The GPU memory that a call takes."""

import torch


def peak_bytes(call):
    """The most of a first call, which plans, and of a second."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    call()
    return torch.cuda.max_memory_allocated() - before
