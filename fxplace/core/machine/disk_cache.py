"""Measurements and strategies, kept on disk by hardware and torch version.

A missing, damaged or read-only cache costs only time.
"""

import contextlib
import functools
import hashlib
import json
import os
import platform
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

from fxplace.config.files import replace_text

T = TypeVar("T")
_METHOD = 6
"""Raised whenever a way of measuring changes, so that old results are not reused."""
_LOOK_SECONDS = 0.03
_in_memory: dict[Path, str] = {}


@functools.cache
def processor_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _is_machine_busy() -> bool:
    """Whether other processes want the cores: this thread then computes for less of the time that passes."""
    values = torch.ones(2**18, device="cpu")
    start, computed = time.perf_counter(), time.thread_time()
    while (elapsed := time.perf_counter() - start) < _LOOK_SECONDS:
        values.mul_(1.0)
    return time.thread_time() - computed < 0.8 * elapsed


def _folder() -> Path:
    if folder := os.environ.get("FXPLACE_CACHE"):
        return Path(folder)
    import platformdirs  # Here, so that `make gpu-check` runs where nothing can be installed.

    return platformdirs.user_cache_path("fxplace")


def _path(subject: str) -> Path:
    key = f"{_METHOD} {torch.__version__} {processor_name()} {torch.backends.cpu.get_cpu_capability()} {subject}"
    return _folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"


def read(subject: str, parse: Callable[[Any], T]) -> T | None:
    """None if there is no entry, or `parse` raises on it."""
    path = _path(subject)
    with contextlib.suppress(Exception):
        return parse(json.loads(path.read_text() if path.exists() else _in_memory[path]))
    return None


def write(subject: str, document: object) -> None:
    path = _path(subject)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_text(path, json.dumps(document))
    except OSError:
        _in_memory[path] = json.dumps(document)


def remembered(subject: str, measure: Callable[[], object], parse: Callable[[Any], T]) -> T:
    """`parse(measure())`, where `measure` gives JSON and is skipped if `parse` accepts an earlier result."""
    if (known := read(subject, parse)) is not None:
        return known
    result = measure()
    if _is_machine_busy():  # Good enough for this process, which shares the cores too, but not for later ones.
        _in_memory[_path(subject)] = json.dumps(result)
    else:
        write(subject, result)
    return parse(result)
