"""Runs one case in a process of its own."""

import multiprocessing
import os
import time
import traceback
import warnings

import torch

LONGEST_CASE = 360
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["fxplace.step"])


def serve(case, device, cache, pipe):
    os.environ["FXPLACE_CACHE"] = cache
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.set_num_threads(min(4, torch.get_num_threads()))
    try:
        pipe.send({"status": "passed", **case(device)})
    except BaseException as error:
        pipe.send({"status": "failed", "error": f"{type(error).__name__}: {error}", "where": traceback.format_exc()})


def run(named_case, device, cache, deadline):
    (name, case), start = named_case, time.monotonic()
    if start > deadline:
        return {"status": "failed", "error": "no time was left to start it"}
    receiver, sender = _processes.Pipe(duplex=False)
    process = _processes.Process(target=serve, args=(case, device, cache, sender))
    process.start()
    sender.close()
    try:
        has_answered = receiver.poll(min(LONGEST_CASE, deadline - start))
        result = receiver.recv() if has_answered else {"status": "failed", "error": "it ran out of time"}
    except EOFError:
        process.join()
        result = {"status": "failed", "error": f"its process died with exit code {process.exitcode}"}
    process.kill()
    result["seconds"] = round(time.monotonic() - start, 1)
    print(f"{result['status']:8}{name} ({result['seconds']} s) {result.get('error', '')[:300]}", flush=True)
    return result
