"""The GPU memory that a call takes. Mark the test `unreplayed`, as `--replayed` copies every input."""

import torch

from tests.support.replaying import OFTEN, replays


def peak_bytes(call, is_replayed=True):
    """The most of any call, from the first to a replay, which allocates all its temporaries at once."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for _ in range(OFTEN):
        call()
    assert bool(replays()) == is_replayed, f"{replays()} calls are replayed"
    return torch.cuda.max_memory_allocated() - before
