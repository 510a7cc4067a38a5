"""Runs some of the test suite's CUDA tests on this GPU."""

import functools
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.gpu_check.isolation import LONGEST_CASE


def tests(*paths):
    return functools.partial(_run, [f"tests/{path}" for path in paths])


def _run(paths, device):
    if not device.startswith("cuda"):
        return {"status": "skipped", "error": "they need CUDA"}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "not null_gpu", *paths],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"FXPLACE_TEST_DEVICES": "auto"},
        capture_output=True,
        text=True,
        timeout=LONGEST_CASE - 10,
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-1000:]
    return {"pytest": done.stdout.splitlines()[-1]}
