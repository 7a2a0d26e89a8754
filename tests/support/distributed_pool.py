"""Processes that form groups on loopback, and run functions for the tests."""

import atexit
import contextlib
import datetime
import gc
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback

import pytest
import torch
import torch.distributed as dist

MARKS = [
    pytest.mark.skipif(not (dist.is_available() and dist.is_gloo_available()), reason="needs gloo"),
    pytest.mark.skipif(sys.platform == "win32", reason="needs a fork server"),
    pytest.mark.xdist_group("distributed"),  # One worker starts the pool.
]
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
MEMBERS = {1: [2], 2: [1, 3], 3: [0, 2, 3]}
"""Of the smaller groups. A rank in one of them is not its rank in the default group."""
_SECONDS = 120


def _serve(rank, size, backend, folder, pipe):
    # NCCL lets ranks share a GPU if each seems to have a host of its own.
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME=LOOPBACK)
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    gc.freeze()
    timeout = datetime.timedelta(seconds=_SECONDS)
    dist.init_process_group(backend, f"file://{folder}/store", timeout, size, rank)
    groups = {count: dist.new_group(members, timeout) for count, members in MEMBERS.items()} | {size: None}
    with contextlib.suppress(EOFError):
        while True:
            message = pipe.recv_bytes()
            try:
                count, function, arguments = pickle.loads(message)
                answer = pickle.dumps((True, function(groups[count], *arguments)))
            except BaseException:
                answer = pickle.dumps((False, traceback.format_exc()))
            pipe.send_bytes(answer)


class Pool:
    """It starts on first use, and again after a failure, which may have left ranks waiting."""

    def __init__(self, size, backend="gloo"):
        self._size, self._backend, self._processes, self._pipes = size, backend, [], []
        atexit.register(self.stop)

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["pytest", "torch", "torch._dynamo", "foveal"])  # Imported once for all.
        self._folder = tempfile.TemporaryDirectory(prefix="foveal-ranks-")
        for rank in range(self._size):
            ours, theirs = context.Pipe()
            arguments = rank, self._size, self._backend, self._folder.name, theirs
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        if self._processes:
            self._folder.cleanup()
        self._processes, self._pipes = [], []

    def run(self, count, function, *arguments):
        """What `function(group, *arguments)` returns on each rank of a group of `count`."""
        if not self._processes:
            self._start()
        pipes = [self._pipes[rank] for rank in MEMBERS.get(count, range(self._size))]
        message, results, deadline = pickle.dumps((count, function, arguments)), {}, time.monotonic() + _SECONDS
        try:
            for pipe in pipes:
                pipe.send_bytes(message)
            while waiting := [pipe for pipe in pipes if pipe not in results]:
                ready = multiprocessing.connection.wait(waiting, max(deadline - time.monotonic(), 0))
                assert ready, f"ranks {[pipes.index(pipe) for pipe in waiting]} hang"
                for pipe in ready:
                    succeeded, results[pipe] = pickle.loads(pipe.recv_bytes())
                    assert succeeded, f"on rank {pipes.index(pipe)}: {results[pipe]}"
        except BaseException:
            self.stop()
            raise
        return [results[pipe] for pipe in pipes]


run = Pool(4).run
