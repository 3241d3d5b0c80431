"""CUDA tensors between processes.

Pooled pages have no CUDA IPC handle, so a receiver asks a thread of the sender for their
descriptors. The tensor stays where it is, PyTorch counts its holders as ever, and the receiver may
use any allocator.
"""

import contextlib
import functools
import os
import threading
import weakref
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Listener
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

import torch

import drvgpu
from drvgpu import _core

_plain_share = torch.UntypedStorage._share_cuda_
_plain_open = torch.UntypedStorage._new_shared_cuda


class _Handle(bytes):
    """PyTorch's name for a block, and where to ask for its pages."""

    address: int
    lender: Any
    key: bytes


def _lend(connection: Any, descriptors: contextlib.ExitStack) -> None:
    device, address, size = connection.recv()
    try:
        offset, pages = _core.export_pages(drvgpu.open("cuda", device)._manager, address, size)
    except (OSError, RuntimeError, ValueError) as error:
        connection.send(f"the sender cannot share the tensor: {error}")
        return
    for _, descriptor in pages:
        descriptors.callback(os.close, descriptor)
    connection.send((offset, [size for size, _ in pages]))
    for _, descriptor in pages:
        send_handle(connection, descriptor, 0)


def _serve(listener: Listener) -> None:
    while True:
        with (
            # A receiver that fails gets its own error.
            contextlib.suppress(OSError, EOFError, AuthenticationError),
            listener.accept() as connection,
            contextlib.ExitStack() as descriptors,
        ):
            _lend(connection, descriptors)


@functools.cache
def _start_lender() -> tuple[Any, bytes]:
    key = os.urandom(32)
    listener = Listener(family="AF_UNIX", backlog=128, authkey=key)
    threading.Thread(target=_serve, args=(listener,), name="drvgpu-lender", daemon=True).start()
    return listener.address, key


def _borrow(handle: _Handle, device: int, size: int) -> tuple[_core.ImportedPages, int]:
    """The block's pages, and its offset in them."""
    with Client(handle.lender, authkey=handle.key) as sender, contextlib.ExitStack() as descriptors:
        sender.send((device, handle.address, size))
        answer = sender.recv()
        if isinstance(answer, str):
            raise RuntimeError(answer)
        offset, sizes = answer
        pages = []
        for part in sizes:
            pages.append((part, recv_handle(sender)))
            descriptors.callback(os.close, pages[-1][1])
        return _core.import_pages(drvgpu.open("cuda", device)._manager, pages), offset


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
    handle.address = storage.data_ptr()
    handle.lender, handle.key = _start_lender()
    return device, handle, size, *rest


def _let_go(pages: _core.ImportedPages, process: int, device: int, *counter: Any) -> None:
    """The pages are unmapped once this returns."""
    if os.getpid() == process:
        torch.cuda.synchronize(device)
        torch.UntypedStorage._release_ipc_counter_cuda(*counter)


def _open(device: int, handle: Any, size: int, offset: int, *rest: Any) -> Any:
    if not isinstance(handle, _Handle):
        return _plain_open(device, handle, size, offset, *rest)
    *counter, event, must_wait = rest
    pages, start = _borrow(handle, device, size)
    mapping = _Mapping(pages.ptr + start, size)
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
