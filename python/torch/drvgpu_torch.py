"""Runs PyTorch's CUDA tensors on DrvGPU's pool. Call install() before the first use of CUDA."""

import ctypes
import json
from functools import cache
from pathlib import Path
from typing import Any

import torch

PLUGIN = Path(__file__).resolve().with_name("libdrvgpu_torch.so")


@cache
def _load() -> ctypes.CDLL:
    plugin = ctypes.CDLL(str(PLUGIN))
    plugin.DrvGpuTorchStatistics.argtypes = [ctypes.c_int, ctypes.c_bool]
    plugin.DrvGpuTorchStatistics.restype = ctypes.c_char_p
    return plugin


def _address(name: str) -> int | None:
    return ctypes.cast(_load()[name], ctypes.c_void_p).value


@cache
def install() -> None:
    """Makes the pool PyTorch's allocator. PyTorch refuses once its own has been used."""
    allocator = torch.cuda.memory.CUDAPluggableAllocator(
        str(PLUGIN), "DrvGpuTorchAllocate", "DrvGpuTorchFree"
    )
    # Without this hook Tensor.record_stream does nothing, and side streams would race.
    allocator.allocator().set_record_stream_fn(_address("DrvGpuTorchRecordStream"))
    allocator.allocator().set_reset_fn(_address("DrvGpuTorchTrim"))
    torch.cuda.memory.change_current_allocator(allocator)


def statistics(device: int = 0, *, reset: bool = False) -> dict[str, Any]:
    """The pool's snapshot. With reset, sums and peaks start again afterwards."""
    text = _load().DrvGpuTorchStatistics(device, reset)
    if text is None:
        raise RuntimeError(f"DrvGPU has no statistics for CUDA device {device}: see stderr")
    snapshot: dict[str, Any] = json.loads(text)
    return snapshot
