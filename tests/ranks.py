"""Real processes in a group over loopback, which run the functions that they are sent."""

import datetime
import multiprocessing
import os
import tempfile
import traceback

import pytest
import torch
import torch.distributed as dist

pairs = {}  # in a worker: the group of ranks 0 and 1


def _serve(rank, size, store, backend, seconds, pipe):
    os.environ.update(GLOO_SOCKET_IFNAME=_loopback(), RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    if backend == "nccl":
        torch.cuda.set_device(rank)
    timeout = datetime.timedelta(seconds=seconds)
    dist.init_process_group(backend, f"file://{store}", timeout, size, rank)
    pairs["first"] = dist.new_group([0, 1], timeout)
    while True:
        function, args = pipe.recv()
        try:
            pipe.send((True, function(*args)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


def _loopback():
    return "lo0" if os.uname().sysname == "Darwin" else "lo"


class Ranks:
    def __init__(self, size, backend="gloo", seconds=120):
        if backend == "nccl" and torch.cuda.device_count() < size:
            pytest.skip(f"needs {size} GPUs")
        context = multiprocessing.get_context("forkserver")  # so that the libraries are imported once
        context.set_forkserver_preload(["tests.test_ranks"])
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, theirs = zip(*(context.Pipe() for _ in range(size)), strict=True)
        self._processes = [
            context.Process(target=_serve, args=(rank, size, f"{self._folder.name}/store", backend, seconds, pipe))
            for rank, pipe in enumerate(theirs)
        ]
        for process, pipe in zip(self._processes, theirs, strict=True):
            process.start()
            pipe.close()

    def run(self, function, *args, ranks=None):
        """Each rank's result, or None for one that died."""
        pipes, answers = self._pipes[:ranks], []
        for pipe in pipes:
            pipe.send((function, args))
        for pipe in pipes:
            assert pipe.poll(180), "a rank hangs"
            try:
                answers.append(pipe.recv())
            except EOFError:
                answers.append((True, None))
        assert all(done for done, _ in answers), "\n".join(answer for done, answer in answers if not done)
        return [answer for _, answer in answers]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()
