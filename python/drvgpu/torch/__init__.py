"""PyTorch on DrvGPU's pool."""

import contextlib
import ctypes
import functools
import threading
import warnings
from collections.abc import Iterator

import torch

import drvgpu
from drvgpu.torch import _compile, _hooks, _sharing

__all__ = ["install", "use_pool"]

_installed = threading.Event()
_thread = threading.local()
_TOO_LATE = "call drvgpu.torch.install() before PyTorch's first use of CUDA"


@functools.cache
def install() -> None:
    """Makes the pool PyTorch's allocator of device and pinned memory.

    Call it before PyTorch's first use of CUDA. The first call for a version of PyTorch compiles one
    file, which takes some seconds. If it cannot, it warns of what is lost and uses the pluggable
    hooks.
    """
    if torch.version.hip or not torch.version.cuda:
        kind = "ROCm" if torch.version.hip else "no GPU"
        raise drvgpu.UnsupportedError(f"DrvGPU serves PyTorch for CUDA, and this one is for {kind}")
    if "cuda" not in drvgpu.BACKENDS:
        raise drvgpu.UnsupportedError("this build of DrvGPU has no CUDA backend")
    if torch.cuda.is_initialized():
        raise RuntimeError(_TOO_LATE)
    _hooks.load()
    try:
        library = ctypes.CDLL(str(_compile.find_library()))
    except OSError as error:
        warnings.warn(
            f"DrvGPU cannot compile its allocator for PyTorch {torch.__version__}: {error}. "
            f"It uses the pluggable hooks, which lack {_hooks.LOST}.",
            RuntimeWarning,
            stacklevel=2,
        )
        _hooks.install()
    else:
        library.DrvGpuTorchInstall.restype = ctypes.c_bool
        if not library.DrvGpuTorchInstall():
            raise RuntimeError(_TOO_LATE)
        _sharing.enable_sending()
    _installed.set()


def _switch_to(pool: drvgpu.Pool | None) -> None:
    plugin = _hooks.load()
    _thread.pool = pool
    plugin.DrvGpuTorchUsePool(None if pool is None else pool._manager.address)
    # cuBLAS's workspaces serve every model, so none may stay in a pool that can be suspended.
    if torch.cuda.is_initialized():
        plugin.DrvGpuTorchKeepFreesForGraphs(True)
        try:
            torch._C._cuda_clearCublasWorkspaces()
        finally:
            plugin.DrvGpuTorchKeepFreesForGraphs(False)


@contextlib.contextmanager
def use_pool(pool: drvgpu.Pool | str = "") -> Iterator[drvgpu.Pool]:
    """Puts the CUDA tensors and graphs that this thread makes meanwhile in a Pool, and gives that.

    For a name, it makes a new pool on the current device.
    """
    if not _installed.is_set():
        raise RuntimeError("call drvgpu.torch.install() first")
    if isinstance(pool, str):
        pool = drvgpu.open("cuda", torch.cuda.current_device()).pool(pool)
    if pool.device.backend != "cuda":
        raise ValueError(f"PyTorch cannot use a pool of {pool.device}")
    outer = getattr(_thread, "pool", None)
    _switch_to(pool)
    try:
        yield pool
    finally:
        _switch_to(outer)
