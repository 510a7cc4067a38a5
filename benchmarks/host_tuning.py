"""What each piece of host tuning is worth: the speed with it, over the speed with only it turned off."""

import argparse
import contextlib
import functools
from unittest import mock

from rounds import as_text, interleave, speedup
from workloads import WORKLOADS, build

import fxplace
from fxplace.codegen import inductor, torchscript
from fxplace.codegen.host import buffers, matmul
from fxplace.runtime import executable
from fxplace.runtime.commits import optimizers

WORKERS = ["cpu:0", "cpu:1"]
ONE, REPLICAS = {"devices": ["cpu"]}, {"devices": WORKERS, "placement": {"*": WORKERS}}
# What to replace, with what, and the plan that it applies to.
PIECES = {
    "interpreter": (torchscript, "is_available", lambda: False, REPLICAS),
    "matmul": (matmul, "prefers_onednn", lambda *_: False, ONE),
    "in-place": (buffers, "may_overwrite_first", lambda _: False, ONE),
    "fused-adam": (optimizers, "_fused_on_host", lambda _: contextlib.nullcontext(), ONE),
    "serial-optimizer": (executable, "_IDLE_SPIN_SECONDS", 0, REPLICAS),
    "cpp-wrapper": (inductor, "_is_bound_by_python", lambda _: False, REPLICAS | {"backend": "inductor"}),
}


def bound(name, settings):
    workload = build(name)
    return functools.partial(fxplace.compile(workload.step(), **settings), workload.x, workload.y)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pieces", nargs="+", choices=PIECES, default=list(PIECES))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    arguments = parser.parse_args()
    for piece in arguments.pieces:
        *replacement, settings = PIECES[piece]
        for name in arguments.workloads:
            without = mock.patch.object(*replacement)(bound(name, settings))
            times = interleave({"with": bound(name, settings), "without": without}, rounds=11)
            print(f"{piece:18}{name:12}{as_text(speedup(times['with'], times['without']))}", flush=True)


if __name__ == "__main__":
    main()
