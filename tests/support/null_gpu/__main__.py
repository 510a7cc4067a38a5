"""Runs Python on the null GPU."""

import os
import subprocess
import sys
import tempfile

from tests.support.null_gpu.build import FOLDER, SOURCES, build

has_values = os.environ.get("GPU_VALUES") != "0"
driver, kernels = build(with_kernels=has_values)
paths = [SOURCES.parents[2], FOLDER, os.environ.get("PYTHONPATH")]
with tempfile.TemporaryDirectory(prefix="null-gpu-") as folder:
    settings = {
        "LD_PRELOAD": driver,
        "NULL_GPU_KERNELS": kernels,
        "NULL_GPU_FOLDER": folder,
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
        "PYTORCH_KERNEL_CACHE_PATH": FOLDER,
        "TORCH_CUDNN_V8_API_DISABLED": 1,  # cuDNN's graph API is too large to imitate.
        "TORCH_DISABLE_NATIVE_JIT": 1,  # Or some eager ops would be Triton kernels.
        "TRITON_INTERPRET": int(has_values),
        "TRITON_LIBCUDA_PATH": driver.parent,
        "TORCHINDUCTOR_CACHE_DIR": FOLDER / f"inductor-{int(has_values)}",
        "FXPLACE_TEST_DEVICES": "auto",
    }
    environment = os.environ | {name: str(value) for name, value in settings.items()}
    sys.exit(subprocess.run([sys.executable, *sys.argv[1:]], env=environment).returncode)
