"""Counting replays, and `--replayed`, under which every call that can be replayed returns the result of a replay."""

from unittest import mock

import torch

from foveal._runtime import replay
from foveal._runtime.replay import steps

OFTEN = replay._PATIENCE + 2
"""So many calls end with a replay."""
_MOST_COPIED = 1 << 28


def replays():
    return sum(isinstance(each, replay.Replay) for each in replay._known.values())


def _moved(tensor):
    storage = tensor.untyped_storage()
    if storage.nbytes() > _MOST_COPIED:
        return tensor
    return tensor.new_empty(0).set_(storage.clone(), tensor.storage_offset(), tensor.shape, tensor.stride())


def _dirty(*layout):
    tensor = replay.allocate(*layout)
    tensor.untyped_storage().fill_(0xFF)  # NaN in every float dtype.
    return tensor


def always_replay(patch):
    """With the tensors at other addresses than in the recording, and NaN in new memory."""
    from foveal._runtime.replay import recording  # It needs Triton.

    record = recording.record

    def record_and_replay(tensors, stream, function, arguments):
        function(*arguments)  # The first call uploads plans.
        result, made = record(tensors, stream, function, arguments)
        if made is None:
            return result, None
        with torch.no_grad(), mock.patch.object(steps, "allocate", _dirty):
            moved = {id(tensor): _moved(tensor) for tensor in tensors}
            again = made.run([moved[id(tensor)].data_ptr() for tensor in tensors])
        return (result if again is None else again), made

    patch.setattr(recording, "record", record_and_replay)
    patch.setattr(replay, "_PATIENCE", 0)
