"""Compiling takes longer than timing, so several processes each get one problem ready, and then time them in turn."""

import contextlib
import functools
import multiprocessing
import multiprocessing.connection
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch

Turn = Callable[[], None]
"""Its first call waits until no other process prepares or times anything, which lasts until the job returns."""
Job = Callable[[Any, Turn], None]
MOST_PROCESSES = 16
_SOME_FAILED = 3


def _settle() -> None:
    """A fault on the GPU raises again at every use, but is the job's to report."""
    if torch.cuda.is_initialized():
        with contextlib.suppress(RuntimeError):
            torch.cuda.synchronize()
            torch.cuda.empty_cache()


def _succeeds(job: Job, problem: Any, barrier: Any, lock: Any) -> bool:
    with contextlib.ExitStack() as held:

        @functools.cache
        def turn() -> None:
            _settle()
            barrier.wait()
            held.enter_context(lock)

        succeeds = True
        try:
            if problem is not None:
                job(problem, turn)
        except Exception:
            print(f"{problem} fails:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
            succeeds = False
        turn()
        _settle()
    barrier.wait()
    return succeeds


def _work(job: Job, problems: Sequence[Any], barrier: Any, lock: Any) -> None:
    outcomes = [_succeeds(job, problem, barrier, lock) for problem in problems]
    sys.exit(0 if all(outcomes) else _SOME_FAILED)


def in_turns(job: Job, problems: Sequence[Any]) -> int:
    """An exit status. A job that raises leaves the others to finish; a process that dies stops them."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    count, context = min(os.cpu_count() or 1, MOST_PROCESSES, len(problems)), multiprocessing.get_context("spawn")
    padded, shared = [*problems, *[None] * (-len(problems) % count)], (context.Barrier(count), context.Lock())
    workers = [context.Process(target=_work, args=(job, padded[place::count], *shared)) for place in range(count)]
    for worker in workers:
        worker.start()
    running = {worker.sentinel: worker for worker in workers}
    while running:
        ended = running.pop(multiprocessing.connection.wait(running)[0])
        ended.join()
        if ended.exitcode not in (0, _SOME_FAILED):  # The others would wait for it for ever.
            for worker in running.values():
                worker.kill()
    return int(any(worker.exitcode for worker in workers))
