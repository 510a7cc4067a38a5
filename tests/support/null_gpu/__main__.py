"""Builds the null GPU for the installed CUDA build of torch, and runs Python on it."""

import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCES = sorted(Path(__file__).parent.glob("*.c"))
TORCH = Path(importlib.util.find_spec("torch").origin).parent
VENDOR_SYMBOL = re.compile(r"\b(?:_*cuda[A-Z]|cublas|cudnn|nccl[A-Z]|cu[A-Z])\w+")


def imported_by_torch():
    libraries = [TORCH / "lib" / f"lib{name}.so" for name in ("torch_cuda", "c10_cuda", "torch_python")]
    return set(VENDOR_SYMBOL.findall(subprocess.check_output(["nm", "-Du", *libraries], text=True)))


def build(folder):
    """Every function that torch imports and the sources leave out becomes a weak one that succeeds."""
    rest, library = folder / "rest.c", folder / "libnull_gpu.so"
    rest.write_text("".join(f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in imported_by_torch()))
    headers = [f"-I{TORCH.parent / path}" for path in ("nvidia/cu13/include", "triton/backends/nvidia/include")]
    flags = ["-O1", "-Wall", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]  # It also answers for the driver.
    subprocess.run(["gcc", *flags, *headers, *SOURCES, rest, "-lm", "-o", library], check=True)
    return str(library)


with tempfile.TemporaryDirectory(prefix="null-gpu-") as folder:
    library = build(Path(folder))
    settings = {
        "LD_PRELOAD": library,
        "NULL_GPU_LIBRARY": library,
        "NULL_GPU_FOLDER": folder,
        "TORCH_CUDNN_V8_API_DISABLED": "1",  # cuDNN's graph API is too large to imitate.
        "TORCH_DISABLE_NATIVE_JIT": "1",  # Or some eager ops would be Triton kernels.
        "FXPLACE_TEST_DEVICES": "auto",
    }
    sys.exit(subprocess.run([sys.executable, *sys.argv[1:]], env=os.environ | settings).returncode)
