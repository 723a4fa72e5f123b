"""Looks for one part of the machine, in a process of its own because a driver can hang or crash.

A probe prints its answer, or exits with the reason why the part is missing.
"""

from __future__ import annotations

import ctypes
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path


def load(library: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(library)
    except OSError as error:
        raise SystemExit(f"{library} cannot be loaded: {error}") from None


def gpus() -> None:
    driver, count = load("libcuda.so.1"), ctypes.c_int()
    if error := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        raise SystemExit(f"the CUDA driver finds no GPU (error {error})")
    if count.value == 0:
        raise SystemExit("the CUDA driver finds no GPU")
    print(count.value)


def nccl() -> None:
    """Prints the folder of the NCCL that pip installs with PyTorch, which is on no library path."""
    for entry in sys.path:
        library = Path(entry, "nvidia/nccl/lib/libnccl.so.2").absolute()
        if library.exists():
            print(library.parent)
            return
    load("libnccl.so.2")


def torch() -> Path:
    """Returns PyTorch's folder without importing it, which can take longer than a probe may."""
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        raise SystemExit(f"{sys.executable} has no PyTorch; choose another with --python")
    return Path(spec.origin).parent


def torch_cuda() -> None:
    if runpy.run_path(str(torch() / "version.py"))["cuda"] is None:
        raise SystemExit("this PyTorch was built without CUDA")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
