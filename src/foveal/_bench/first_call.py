"""The row of first calls, which compile their kernels."""

from __future__ import annotations

import functools
import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._core.ops.attention import attention
from .._errors import CommandError
from .operands import random_grad, random_inputs
from .reference import error_on_a_slice, require_accuracy
from .results import entry
from .row import Row


@dataclass(frozen=True)
class FirstCalls:
    """Forward and backward of some rows, one after another, in a new process whose Triton cache is empty."""

    name: str
    rows: tuple[Row, ...]
    target: float
    """The most milliseconds for each."""

    @property
    def device(self) -> str:
        return self.rows[0].device

    def __str__(self) -> str:
        names = " and then of ".join(f"`{row.name}`" for row in self.rows)
        return f"the first forward and backward of {names}, in a new process with an empty Triton cache"

    def measure(self) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as cache:
            child = subprocess.run(
                [sys.executable, "-c", f"import {__name__} as row; row.main()"],
                input=pickle.dumps(self.rows),
                env=os.environ | {"TRITON_CACHE_DIR": cache, "PYTHONPATH": os.pathsep.join(sys.path)},
                capture_output=True,
                check=False,
            )
        if child.returncode:
            raise CommandError(f"the process of row {self.name} failed:\n{child.stderr.decode(errors='replace')}")
        result: dict[str, Any] = {"problem": str(self), "missing": {}}
        for row, ms in zip(self.rows, json.loads(child.stdout.splitlines()[-1]), strict=True):
            result[f"{row.name} forward and backward"] = entry({"foveal": ms}, None, None, "ms", self.target)
        return result


def _attend(row: Row, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return attention(query, key, value, row.mask.pattern(row) if row.mask else row.pattern)


def _milliseconds(row: Row) -> float:
    leaves, grad = [tensor.requires_grad_() for tensor in random_inputs(row)], random_grad(row)
    (leaves[0] * grad).sum().backward()  # PyTorch loads its own kernels and starts autograd's threads.
    device = torch.get_device_module(row.device)
    device.synchronize()
    start = time.perf_counter()
    (_attend(row, *leaves) * grad).sum().backward()
    device.synchronize()
    return 1e3 * (time.perf_counter() - start)


def main() -> None:
    """Time the rows that standard input holds, and check them afterwards, since a check would compile them."""
    rows = pickle.load(sys.stdin.buffer)
    times = [_milliseconds(row) for row in rows]
    for row in rows:
        require_accuracy(row, "foveal", error_on_a_slice(row, functools.partial(_attend, row), random_inputs(row)))
    print(json.dumps(times))
