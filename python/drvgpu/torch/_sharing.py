"""CUDA tensors between processes.

Pooled pages have no CUDA IPC handle, so their descriptors travel as those of CPU tensors do. The
tensor stays where it is, PyTorch counts its holders as ever, and the receiver may use any allocator.
"""

import contextlib
import functools
import os
import weakref
from multiprocessing.resource_sharer import DupFd
from typing import Any

import torch

import drvgpu
from drvgpu import _core

_plain_share = torch.UntypedStorage._share_cuda_
_plain_open = torch.UntypedStorage._new_shared_cuda


class _Handle(bytes):
    """PyTorch's name for a block. Each pickle of it lends the block's pages to one receiver."""

    device: int
    address: int
    size: int

    def export(self) -> tuple[int, list[tuple[int, int]]]:
        manager = drvgpu.open("cuda", self.device)._manager
        return _core.export_pages(manager, self.address, self.size)

    def __reduce__(self) -> tuple[Any, ...]:
        offset, pages = self.export()
        with _closing(pages):
            lent = [(size, DupFd(descriptor)) for size, descriptor in pages]
        return _Received, (bytes(self), offset, lent)


class _Received(bytes):
    """The same name in the receiver, with the descriptors."""

    offset: int
    pages: list[tuple[int, int]]

    def __new__(cls, name: bytes, offset: int, lent: list[tuple[int, DupFd]]) -> "_Received":
        self = super().__new__(cls, name)
        self.offset, self.pages = offset, []
        for size, descriptor in lent:
            self.pages.append((size, descriptor.detach()))
        return self

    def __del__(self) -> None:
        self.close()

    def close(self) -> None:
        with _closing(self.pages):
            self.pages = []


def _closing(pages: list[tuple[int, int]]) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    for _, descriptor in pages:
        stack.callback(os.close, descriptor)
    return stack


class _Mapping:
    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {
            "version": 2,
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
        }


def _share(storage: Any) -> tuple[Any, ...]:
    device, name, size, *rest = _plain_share(storage)
    if name is None or not name.startswith(b"drvgpu:"):
        return device, name, size, *rest
    handle = _Handle(name)
    handle.device, handle.address, handle.size = device, storage.data_ptr(), size
    return device, handle, size, *rest


def _let_go(pages: _core.ImportedPages, process: int, device: int, *counter: Any) -> None:
    """The pages are unmapped once this returns."""
    if os.getpid() == process:
        torch.cuda.synchronize(device)
        torch.UntypedStorage._release_ipc_counter_cuda(*counter)


def _open(device: int, handle: Any, size: int, offset: int, *rest: Any) -> Any:
    if not isinstance(handle, _Received):
        return _plain_open(device, handle, size, offset, *rest)
    *counter, event, must_wait = rest
    pages = _core.import_pages(drvgpu.open("cuda", device)._manager, handle.pages)
    handle.close()  # PyTorch keeps the handle as a key.
    mapping = _Mapping(pages.ptr + handle.offset, size)
    weakref.finalize(mapping, _let_go, pages, os.getpid(), device, *counter)
    if must_wait:
        torch.cuda.current_stream(device).wait_event(
            torch.cuda.Event.from_ipc_handle(device, event)
        )
    return torch.as_tensor(mapping, device=torch.device("cuda", device)).untyped_storage()


@functools.cache
def enable_sending() -> None:
    torch.UntypedStorage._share_cuda_ = _share


# A receiver imports this module when it unpickles its first handle.
torch.UntypedStorage._new_shared_cuda = staticmethod(_open)
