"""PyTorch on DrvGPU's pool."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Iterator

import torch

import drvgpu
from drvgpu.torch import _compile, _owners, _scopes, _settings, _sharing

__all__ = ["install", "use_pool"]

_installed = threading.Event()
_TOO_LATE = "call drvgpu.torch.install() before PyTorch's first use of CUDA"


@functools.cache
def install() -> None:
    """Makes the pool PyTorch's allocator of device and pinned memory.

    Call it before PyTorch's first use of CUDA. The first call for a version of PyTorch compiles one
    file, which takes some seconds. If it cannot, it warns, and PyTorch keeps its own allocator.
    """
    if torch.version.hip or not torch.version.cuda:
        kind = "ROCm" if torch.version.hip else "no GPU"
        raise drvgpu.UnsupportedError(f"DrvGPU serves PyTorch for CUDA, and this one is for {kind}")
    if "cuda" not in drvgpu.BACKENDS:
        raise drvgpu.UnsupportedError("this build of DrvGPU has no CUDA backend")
    if torch.cuda.is_initialized():
        raise RuntimeError(_TOO_LATE)
    try:
        library = _compile.load()
    except OSError as error:
        warnings.warn(
            f"PyTorch {torch.__version__} keeps its own allocator, since DrvGPU cannot compile "
            f"one for it: {error}",
            RuntimeWarning,
            stacklevel=2,
        )
        return
    _settings.watch()
    if not library.DrvGpuTorchInstall():
        raise RuntimeError(_TOO_LATE)
    _sharing.enable_sending()
    _installed.set()


@contextlib.contextmanager
def use_pool(pool: drvgpu.Pool | str = "") -> Iterator[drvgpu.Pool]:
    """Puts the CUDA tensors and graphs that are made meanwhile in a Pool, and gives that.

    For a name, it makes a new pool on the current device. It covers this thread, its backward
    passes, and the threads and the jobs of a ThreadPoolExecutor that it starts.

    Libraries keep state for the whole process, and may make it here. So the mode "keep" leaves the
    pool usable, as "on_host" does, and "discard" does that for all but the program's own tensors.
    """
    if not _installed.is_set():
        raise RuntimeError(
            "PyTorch has its own allocator: drvgpu.torch.install() must succeed first"
        )
    if isinstance(pool, str):
        pool = drvgpu.open("cuda", torch.cuda.current_device()).pool(pool)
    if pool.device.backend != "cuda":
        raise ValueError(f"PyTorch cannot use a pool of {pool.device}")
    pool._list_spared = _owners.list_library_blocks
    _sharing.watch(pool)
    with _scopes.allocate_in(pool):
        yield pool
