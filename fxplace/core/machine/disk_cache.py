"""Measurements, strategies and plans, kept on disk by hardware and torch version.

A missing, damaged or read-only cache costs only time.
"""

import contextlib
import functools
import hashlib
import json
import logging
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
MOST_BYTES = 2**29
"""Beyond this, the entries that have gone unused for longest are removed."""
_NAME_LENGTH = 24
_in_memory: dict[Path, object] = {}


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
    return _folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:_NAME_LENGTH]}.json"


@functools.cache
def own_source() -> str:
    """A digest of fxplace's code, which tells more than its version."""
    package = Path(__file__).parents[2]
    paths = {*package.rglob("*.py"), *(package / "passes").rglob("*.py")}
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()


def _sealed(subject: str, text: str) -> str:
    """The checksum covers the subject, so an entry under another's name counts as damaged."""
    checksum = hashlib.sha256(f"{subject} {text}".encode()).hexdigest()
    return f'["{checksum}",\n{text}]'


def read(subject: str, parse: Callable[[Any], T]) -> T | None:
    """None if there is no entry, it is damaged, or `parse` raises on it."""
    path = _path(subject)
    try:
        whole = path.read_text() if path.exists() else ""
        if whole == _sealed(subject, text := whole.partition("\n")[2][:-1]):
            with contextlib.suppress(OSError):
                os.utime(path)
            return parse(json.loads(text))
    except Exception:
        logging.getLogger("fxplace").debug("%s is ignored", path, exc_info=True)
    return None


def write(subject: str, document: object) -> bool:
    """Whether it could be written."""
    path = _path(subject)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_text(path, _sealed(subject, json.dumps(document, separators=(",", ":"))))
        _trim(path.parent)
    except OSError:
        return False
    return True


def _trim(folder: Path) -> None:
    """Only our own files, since the user may have named a folder that has others."""
    entries = [(path, path.stat()) for path in folder.glob("[0-9a-f]" * _NAME_LENGTH + ".json")]
    total = 0
    for path, facts in sorted(entries, key=lambda entry: -entry[1].st_mtime_ns):
        if (total := total + facts.st_size) > MOST_BYTES:
            path.unlink(missing_ok=True)


def remembered(subject: str, measure: Callable[[], object], parse: Callable[[Any], T]) -> T:
    """`parse(measure())`, where `measure` gives JSON and is skipped if `parse` accepts an earlier result.

    What was measured on a busy machine serves only until a process finds the machine quiet.
    """
    busy, path = f"busy {subject}", _path(subject)
    if (known := read(subject, parse)) is not None:
        return known
    if path in _in_memory:
        return parse(_in_memory[path])
    earlier = read(busy, lambda document: (parse(document), document))
    result = earlier[1] if earlier and _is_machine_busy() else None
    if result is None:
        result = measure()
        if write(busy if (is_busy := _is_machine_busy()) else subject, result) and not is_busy:
            return parse(result)
    _in_memory[path] = result
    return parse(result)
