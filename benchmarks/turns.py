"""Compiling takes longer than timing, so several processes each get one problem ready, and then time them in turn."""

import contextlib
import functools
import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import torch

Turn = Callable[[], None]
"""Its first call waits until no other process prepares or times anything, which lasts until the job returns."""
Job = Callable[[Any, Turn], None]
MOST_PROCESSES = 16


def _settle() -> None:
    """A fault on the GPU raises again at every use, but is the job's to report."""
    if torch.cuda.is_initialized():
        with contextlib.suppress(RuntimeError):
            torch.cuda.synchronize()
            torch.cuda.empty_cache()


def _work(job: Job, parent: Connection) -> None:
    """Run the problems that the parent sends, and answer when each is ready and when it is done."""

    @functools.cache
    def turn() -> None:
        _settle()
        parent.send(True)
        parent.recv()

    while (problem := parent.recv()) is not None:
        turn.cache_clear()
        try:
            job(problem, turn)
        except Exception:
            print(f"{problem} fails:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
            sys.exit(1)  # The next problem gets a new process, as a fault on the GPU would outlast this one.
        turn()
        _settle()
        parent.send(True)


class _Worker:
    def __init__(self, job: Job) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_work, args=(job, theirs))
        self.process.start()
        theirs.close()

    def send(self, message: object) -> None:
        with contextlib.suppress(ConnectionError):  # `answers` reports a process that has ended.
            self.pipe.send(message)

    def answers(self, problem: object) -> bool:
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            print(f"The process of {problem} ended with status {self.process.exitcode}.", file=sys.stderr, flush=True)
            return False


def in_turns(job: Job, problems: Sequence[Any]) -> int:
    """Return an exit status. A job that raises, or whose process dies, leaves the others to finish."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    count, idle, done = min(os.cpu_count() or 1, MOST_PROCESSES), [], 0
    for start in range(0, len(problems), count):
        wave = [(idle.pop(0) if idle else _Worker(job), problem) for problem in problems[start : start + count]]
        for worker, problem in wave:
            worker.send(problem)
        for worker, problem in [(worker, problem) for worker, problem in wave if worker.answers(problem)]:
            worker.send("It is your turn.")
            if worker.answers(problem):
                idle.append(worker)
                done += 1
    for worker in idle:
        worker.send(None)
    for worker in idle:
        worker.process.join()
    return int(done < len(problems))
