"""PyTorch's CUDA tensors on DrvGPU's pool, through its pluggable hooks. They need no compiler."""

import ctypes
import functools
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

PLUGIN = Path(__file__).resolve().with_name("libdrvgpu_torch.so")
LOST = (
    "memory statistics, snapshots and profiles, torch.OutOfMemoryError, cudnn.benchmark, "
    "device_map, MemPool, shared graph pools, reduce-overhead, tensors between processes, and "
    "pinned memory from the pool"
)


@functools.cache
def load() -> ctypes.CDLL:
    plugin = ctypes.CDLL(str(PLUGIN))
    plugin.DrvGpuTorchStatistics.argtypes = [ctypes.c_int, ctypes.c_bool]
    plugin.DrvGpuTorchStatistics.restype = ctypes.c_char_p
    plugin.DrvGpuTorchUsePool.argtypes = [ctypes.c_void_p]
    plugin.DrvGpuTorchKeepFreesForGraphs.argtypes = [ctypes.c_bool]
    return plugin


def _address(name: str) -> int | None:
    return ctypes.cast(load()[name], ctypes.c_void_p).value


def _warn_at(owner: Any, name: str, is_blind: Callable[[dict[str, Any]], Any]) -> None:
    """For a call of PyTorch's that would give zeros without a word."""
    plain = getattr(owner, name, None)
    if plain is None:
        return

    @functools.wraps(plain)
    def warning(*arguments: Any, **options: Any) -> Any:
        if is_blind(options):
            message = "PyTorch cannot see memory behind pluggable hooks: use DrvGPU's statistics()"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return plain(*arguments, **options)

    setattr(owner, name, warning)


@functools.cache
def install() -> None:
    """Makes the pool PyTorch's allocator. PyTorch refuses once its own has been used."""
    allocator = torch.cuda.memory.CUDAPluggableAllocator(
        str(PLUGIN), "DrvGpuTorchAllocate", "DrvGpuTorchFree"
    )
    # Without this hook Tensor.record_stream does nothing, and side streams would race.
    allocator.allocator().set_record_stream_fn(_address("DrvGpuTorchRecordStream"))
    allocator.allocator().set_reset_fn(_address("DrvGpuTorchTrim"))
    allocator.allocator().set_memory_fraction_fn(_address("DrvGpuTorchSetFraction"))
    torch.cuda.memory.change_current_allocator(allocator)
    _warn_at(torch._C, "_accelerator_isAllocatorInitialized", lambda _: True)
    _warn_at(torch.autograd.profiler.profile, "__init__", lambda given: given.get("profile_memory"))


def statistics(device: int = 0, *, reset: bool = False) -> dict[str, Any]:
    """The pool's snapshot. With reset, sums and peaks start again afterwards."""
    text = load().DrvGpuTorchStatistics(device, reset)
    if text is None:
        raise RuntimeError(f"DrvGPU has no statistics for CUDA device {device}: see stderr")
    snapshot: dict[str, Any] = json.loads(text)
    return snapshot
