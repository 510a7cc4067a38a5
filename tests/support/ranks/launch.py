"""Starts ranks, collects what each returns, and leaves none of them behind."""

import faulthandler
import functools
import gc
import multiprocessing
import os
import pickle
import socket
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

from fxplace.core.machine import disk_cache
from tests.support import null_gpu

LOOPBACK = "127.0.0.1"
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.ranks.preload"])


def launch(size, function, *args, lost=(), deadline=90, **kwargs):
    """What `function(*args, **kwargs)` returns on each rank. The ranks in `lost` are not expected to return.

    Rank 0 hosts the store, and each rank exits as soon as it is done, as under the plainest launcher.
    """
    job = functools.partial(
        _as_a_test, null_gpu.as_here(), disk_cache.own_source(), functools.partial(function, *args, **kwargs)
    )
    processes, pipes = [], {}
    try:
        with socket.create_server((LOOPBACK, 0)) as listener:
            for rank in range(size):
                receiver, sender = _context.Pipe(duplex=False)
                settings = (deadline, rank, size, listener.getsockname()[1], listener if rank == 0 else None)
                process = _context.Process(target=_serve, args=(job, sender, *settings), daemon=True)
                process.start()
                processes.append(process)
                sender.close()
                pipes[receiver] = rank
        return _collect(pipes, processes, lost, time.monotonic() + deadline)
    finally:
        for process in processes:
            process.kill()
            process.join()
        for pipe in pipes:
            pipe.close()


def _as_a_test(set_up, source, job):
    set_up()
    disk_cache.own_source = lambda: source
    result = job()
    assert not null_gpu.take_races()
    return result


def _collect(pipes, processes, lost, deadline):
    results, failures = [None] * len(processes), []
    awaited = {pipe: rank for pipe, rank in pipes.items() if rank not in lost}
    while awaited and (ready := wait(awaited, deadline - time.monotonic())):
        for pipe in ready:
            rank = awaited.pop(pipe)
            try:
                results[rank], failure = pickle.loads(pipe.recv_bytes())
            except EOFError:
                failure = "it died"
            if failure:
                failures.append(f"rank {rank}: {failure}")
                deadline = min(deadline, time.monotonic() + 2)
    if failures or awaited:
        pytest.fail("\n".join([*failures, *(f"rank {rank} hangs" for rank in awaited.values())]), pytrace=False)
    for rank, process in enumerate(processes):
        if rank not in lost:
            process.join(10)
            assert process.exitcode == 0, f"rank {rank} did not exit cleanly"
    return results


def _serve(job, pipe, deadline, rank, size, port, listener):
    faulthandler.dump_traceback_later(deadline - 1, exit=True)  # Even if the test runner is killed.
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    gc.freeze()  # A collection would copy every page that is shared with the server.
    torch.manual_seed(0)
    warnings.filterwarnings("error", message=".*meta parameter.*")
    try:
        patience = timedelta(seconds=deadline)
        descriptor = listener and listener.detach()
        store = dist.TCPStore(LOOPBACK, port, size, rank == 0, patience, master_listen_fd=descriptor)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=patience)
        outcome = pickle.dumps((job(), None))
    except BaseException:
        outcome = pickle.dumps((None, traceback.format_exc()))
    pipe.send_bytes(outcome)


def on_ranks(size):
    """Makes a test run on each of `size` ranks."""

    def decorate(test):
        @functools.wraps(test)
        def run(*args, **kwargs):
            launch(size, _run_wrapped, run, *args, **kwargs)

        return run

    return decorate


def _run_wrapped(test, /, *args, **kwargs):
    test.__wrapped__(*args, **kwargs)
    dist.barrier()  # Rank 0 takes the store with it.
