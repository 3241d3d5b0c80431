"""CUDA tensors between processes.

Pooled pages have no CUDA IPC handle, so a receiver asks a thread of the sender for their
descriptors. The tensor stays where it is, PyTorch counts its holders as ever, and the receiver may
use any allocator.
"""

import fcntl
import functools
import itertools
import os
import weakref
from typing import Any

import torch

import drvgpu
from drvgpu import _core, _lender

_plain_share = torch.UntypedStorage._share_cuda_
_plain_open = torch.UntypedStorage._new_shared_cuda

# A receiver would keep the pages that a suspended pool gives up, and miss all later writes. So each
# pool has a file, on which receivers hold a shared lock while they map any of its tensors.
_pool_numbers: weakref.WeakKeyDictionary[drvgpu.Pool, int] = weakref.WeakKeyDictionary()
_next_number = itertools.count()


class _Handle(bytes):
    """PyTorch's name for a block, and where to ask for its pages."""

    lender: _lender.Lender
    # A receiver may know the device by another number.
    device: int
    address: int
    pool_lock: str | None


def _export(device: int, address: int, size: int) -> tuple[int, _lender.Pages]:
    return _core.export_pages(drvgpu.open("cuda", device)._manager, address, size)


@functools.cache
def _start_lender() -> _lender.Lender:
    return _lender.start(_export)


def _name_lock(pool: drvgpu.Pool) -> str:
    return f"{_start_lender().address}.pool{_pool_numbers[pool]}"


def _refuse_while_lent(pool: drvgpu.Pool) -> None:
    if _start_lender.cache_info().currsize == 0:
        return
    with open(_name_lock(pool), "ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            message = "cannot suspend the pool while another process has one of its tensors"
            raise ValueError(message) from None


def watch(pool: drvgpu.Pool) -> None:
    _pool_numbers.setdefault(pool, next(_next_number))
    pool._check_suspension = _refuse_while_lent


class _SharedLock:
    """It is held until this is dropped. The tensors of one pool share it."""

    held: weakref.WeakValueDictionary[str, "_SharedLock"] = weakref.WeakValueDictionary()

    def __init__(self, path: str) -> None:
        descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
        weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        self.held[path] = self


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
    handle.lender, handle.device, handle.address = _start_lender(), device, storage.data_ptr()
    pools = [pool for pool in list(_pool_numbers) if pool._manager.owns(handle.address)]
    handle.pool_lock = _name_lock(pools[0]) if pools else None
    return device, handle, size, *rest


def _let_go(pages_and_lock: object, process: int, device: int, *counter: Any) -> None:
    """The pages are unmapped once this returns."""
    if os.getpid() == process:
        torch.cuda.synchronize(device)
        torch.UntypedStorage._release_ipc_counter_cuda(*counter)


def _open(device: int, handle: Any, size: int, offset: int, *rest: Any) -> Any:
    if not isinstance(handle, _Handle):
        return _plain_open(device, handle, size, offset, *rest)
    *counter, event, must_wait = rest
    path = handle.pool_lock
    lock = path and (_SharedLock.held.get(path) or _SharedLock(path))
    with _lender.borrow(handle.lender, handle.device, handle.address, size) as (start, listed):
        pages = _core.import_pages(drvgpu.open("cuda", device)._manager, listed)
    mapping = _Mapping(pages.ptr + start, size)
    weakref.finalize(mapping, _let_go, (pages, lock), os.getpid(), device, *counter)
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
