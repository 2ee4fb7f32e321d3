"""Runs a test's body on two real processes, over gloo on loopback. They serve test after test."""

import atexit
import datetime
import functools
import gc
import importlib
import multiprocessing
import os
import random
import sys
import tempfile
import traceback

import pytest
import torch
import torch.distributed as dist

from fastdp.privacy import sampling

_PATIENCE = 90  # Seconds, for a busy machine: a test that passes never waits for it.
_context = multiprocessing.get_context("forkserver")
# Imported once for all processes.
_context.set_forkserver_preload(
    ["fastdp", "torch.distributed.fsdp", "torch._dynamo", "dp_accounting", "pytest"]
)


def _serve(rank, size, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=_PATIENCE / 2)
    dist.init_process_group("gloo", f"file://{store}", timeout, size, rank)
    # Leaves the imported modules out of every collection.
    gc.freeze()
    while True:
        module, name, arguments = pipe.recv()
        try:
            body = getattr(importlib.import_module(module), name)
            torch.manual_seed(0)
            sampling._entropy = random.Random(rank).randbytes
            pipe.send((True, getattr(body, "__wrapped__", body)(**arguments)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


class Processes:
    def __init__(self, size=2):
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            arguments = (rank, size, f"{self._folder.name}/store", theirs)
            self._processes.append(_context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def answers(self, body, **arguments):
        """Yields each rank's `(succeeded, result or traceback)` as it comes, with the rank."""
        for pipe in self._pipes:
            pipe.send((body.__module__, body.__name__, arguments))
        waiting = list(self._pipes)
        while waiting:
            ready = multiprocessing.connection.wait(waiting, _PATIENCE)
            assert ready, "the ranks hang"
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    yield self._pipes.index(pipe), pipe.recv()
                except EOFError:
                    yield self._pipes.index(pipe), (False, "died")

    def run(self, body, **arguments):
        results = {}
        for rank, (succeeded, result) in self.answers(body, **arguments):
            if not succeeded:
                pytest.fail(f"Rank {rank}: {result}", pytrace=False)
            results[rank] = result
        return [results[rank] for rank in sorted(results)]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()


@functools.cache
def _pair():
    pair = Processes()
    atexit.register(pair.close)
    return pair


def on_two_ranks(body):
    @functools.wraps(body)
    def test(**arguments):
        try:
            _pair().run(body, **arguments)
        except BaseException:
            _pair().close()
            _pair.cache_clear()
            raise

    return test


def from_all(value):
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, value)
    return found


def own_group():
    return dist.new_subgroups(1)[0]
