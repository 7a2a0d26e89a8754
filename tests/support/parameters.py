"""Holding what the mock driver was asked to launch against a `LaunchPlan`."""

import ctypes
import struct

import torch

from foveal._runtime import Buffer, Descriptor
from foveal._runtime.kernel import _INT64
from foveal._runtime.launch_plan import Counter, Launch
from foveal._runtime.tables import Tables


def number(parameter):
    return int.from_bytes(parameter, "little")


def _leaves(argument, code="i"):
    """As Triton's launcher flattens them."""
    if isinstance(argument, Descriptor):
        yield argument
        yield from (*_leaves(argument.shape), *(struct.pack("q", stride) for stride in argument.strides))
    elif isinstance(argument, tuple):
        for each in argument:
            yield from _leaves(each, "q" if type(argument) in _INT64 else "i")
    elif isinstance(argument, (int, float)):
        yield struct.pack("f" if isinstance(argument, float) else code, argument)
    elif isinstance(argument, Buffer):
        yield argument


def check_launches(events, plan, addresses):
    """`addresses` has those of the slots that the caller knows. Any other slot must have one address throughout."""
    encodings, addresses = {event["number"]: event for event in events if event["call"] == "encode"}, dict(addresses)

    def check_address(address, buffer):
        assert addresses.setdefault(buffer.slot, address - buffer.offset) == address - buffer.offset
        slot = plan.slots[buffer.slot]
        if isinstance(slot, (Tables, Counter)):
            contents = slot.words.tobytes() if isinstance(slot, Tables) else bytes(4)
            assert ctypes.string_at(addresses[buffer.slot], len(contents)) == contents

    def check_descriptor(parameter, descriptor):
        encoded, swizzle = encodings[number(parameter[:8])], descriptor.form.layout.swizzle_byte_width
        check_address(number(parameter[16:24]), descriptor.base)
        assert encoded["shape"] == list(descriptor.shape[::-1])
        assert encoded["strides"] == [descriptor.base.itemsize * stride for stride in descriptor.strides[-2::-1]]
        assert encoded["box"] == [swizzle // descriptor.base.itemsize, *descriptor.form.block_shape[-2::-1]]
        element = {torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}[descriptor.base.dtype]
        assert encoded["codes"] == [element, 0, {32: 1, 64: 2, 128: 3}[swizzle], 2, 0]

    started = (event for event in events if event["call"] == "launch")
    for event, step in zip(started, (step for step in plan.steps if isinstance(step, Launch)), strict=True):
        assert event["programs"] == step.programs
        for parameter, wanted in zip(event["parameters"], [*_leaves(step.arguments), bytes(8), bytes(8)], strict=True):
            if isinstance(wanted, bytes):
                assert parameter == wanted
            elif isinstance(wanted, Descriptor):
                check_descriptor(parameter, wanted)
            else:
                check_address(number(parameter), wanted)
    return addresses
