"""Compiles the null GPU for the installed CUDA build of torch. What has not changed is kept, inside the environment."""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parent
FOLDER = Path(sys.prefix) / "null-gpu"
_TORCH = Path(importlib.util.find_spec("torch").origin).parent
_TRITON = _TORCH.parent / "triton/backends/nvidia"
_HEADERS = [
    _TORCH / "include",
    *(_TORCH.parent / "nvidia" / part / "include" for part in ("cu13", "nccl")),
    _TRITON / "include",
]
_VENDOR_FUNCTION = re.compile(r"\b(?:_*cuda[A-Z]|cu[A-Z]|cublas|cudnn|cufft|cusolver|cusparse|nccl[A-Z])\w+")
_STUBS = [
    (r"ErrorString|ErrorName", '(long)"the null GPU does not imitate this call"'),
    (r"^nccl", "5 /* ncclInvalidUsage */"),
    (r"^cu(solver|fft|sparse|File)|^cublas.(etMatrix|etVector|ge[^m].*Batched)|^cudnnBackend", "decline_a_call()"),
    (r"^cuda(Memcpy|MallocAsync|Ipc|LaunchHostFunc|StreamAddCallback|GraphAdd|StreamBeginCapture)", "decline_a_call()"),
    (r"Create|Destroy|Set[A-Z]|Get[A-Z]|Restore|Algo", "0"),
    (r"^cublas|^cudnn|Launch", "launch_for_a_library()"),
    (r"", "0"),
]
"""What a function that the driver leaves out returns. None that would move or compute data may just succeed."""


def _made(name, inputs, *command):
    contents = [importlib.metadata.version("torch"), command, *(each.read_bytes() for each in inputs)]
    target = FOLDER / hashlib.sha256(repr(contents).encode()).hexdigest()[:16] / name
    if not target.exists():
        target.parent.mkdir(exist_ok=True)
        subprocess.run([*command, "-o", draft := target.with_name("draft")], check=True)
        draft.rename(target)
    return target


def _compiled(source):
    compiler = ["g++", "-std=c++20"] if source.suffix == ".cpp" else ["gcc"]
    headers = [source.parent / name for name in re.findall(r'#include "(.+)"', source.read_text())]
    headers += [SOURCES / "driver/driver.h"]
    flags = ["-O1", "-Wall", "-fPIC", "-c", *(f"-isystem{each}" for each in _HEADERS)]
    return _made(f"{source.stem}.o", [source, *headers], *compiler, *flags, source)


def _stubs():
    users = ("torch_cuda", "torch_cuda_linalg", "c10_cuda", "torch_python", "caffe2_nvrtc")
    imported = subprocess.check_output(["nm", "-Du", *(_TORCH / f"lib/lib{each}.so" for each in users)], text=True)
    called_by_triton = re.findall(r"\b(cu[A-Z]\w+)\(", (_TRITON / "driver.c").read_text())
    lines = ["int launch_for_a_library(), decline_a_call();"]
    for name in sorted({*_VENDOR_FUNCTION.findall(imported), *called_by_triton, "cuDevicePrimaryCtxRetain"}):
        result = next(result for pattern, result in _STUBS if re.search(pattern, name))
        lines.append(f"__attribute__((weak)) long {name}() {{ return {result}; }}")
    (source := FOLDER / "stubs.c").write_text("\n".join(lines))
    return source


def _register_with_torch():
    """torch loads its backends' entry points as it is imported, so ranks and child processes get the kernels too."""
    (package := FOLDER / "null_gpu-0.dist-info").mkdir(exist_ok=True)
    (package / "METADATA").write_text("Name: null_gpu\nVersion: 0\n")
    (package / "entry_points.txt").write_text(f"[torch.backends]\nnull_gpu = {__package__}:install\n")


def build(with_kernels):
    """The driver, to be preloaded, and the kernels, to be loaded once torch is."""
    FOLDER.mkdir(exist_ok=True)
    with open(FOLDER / "lock", "w") as lock, ThreadPoolExecutor(2) as pool:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _register_with_torch()
        kernels = pool.map(_compiled, sorted(SOURCES.glob("kernels/*.cpp")) if with_kernels else [])
        parts = pool.map(_compiled, [*sorted(SOURCES.glob("driver/*.c*")), _stubs()])
        driver = _made("libcuda.so.1", [], "g++", "-shared", "-Wl,-soname,libcuda.so.1", *parts)
        libraries = [f"-L{_TORCH / 'lib'}", "-lc10", "-lc10_cuda", "-ltorch_cpu", "-ltorch_cuda"]
        return driver, _made("kernels.so", [], "g++", "-shared", *kernels, *libraries) if with_kernels else ""
