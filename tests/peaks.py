"""The GPU memory that a call takes. Mark the test `unreplayed`, as `--replayed` copies every input."""

import torch

from foveal import replay


def peak_bytes(call, is_replayed=True):
    """The most of any call, from the first to a replay, which allocates all its temporaries at once."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for _ in range(replay._PATIENCE + 2):
        call()
    assert any(isinstance(known, replay.Replay) for known in replay._known.values()) == is_replayed, replay._known
    return torch.cuda.max_memory_allocated() - before
