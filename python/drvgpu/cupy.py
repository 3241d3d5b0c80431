"""CuPy on DrvGPU's pool."""

import atexit
import functools
import os
from typing import Any, NoReturn

import cupy

import drvgpu
from drvgpu import _core, _nccl

_OLDEST = 13
_accounts: dict[int, _core.CuPyAccount] = {}


def _name_backend() -> str:
    return "hip" if cupy.cuda.runtime.is_hip else "cuda"


def _open(index: int) -> drvgpu.Device:
    return drvgpu.open(_name_backend(), index)


def _find_account(index: int | None = None) -> _core.CuPyAccount:
    index = cupy.cuda.runtime.getDevice() if index is None else index
    if index not in _accounts:
        account = _core.CuPyAccount(_open(index)._manager)
        limit = os.environ.get("CUPY_GPU_MEMORY_LIMIT") or "0"
        share = float(limit[:-1]) / 100 if limit.endswith("%") else None
        account.limit = _to_limit(index, int(limit) if share is None else None, share)
        account.hooks = _Hooks if _Hooks.are_used else None
        _accounts.setdefault(index, account)
    return _accounts[index]


def _to_limit(index: int, size: int | None, fraction: float | None) -> int:
    if size is not None and fraction is not None:
        raise ValueError("a limit is a size or a fraction, and not both")
    if (size or 0) < 0 or not 0 <= (fraction or 0) <= 1:
        raise ValueError(f"the memory limit {size or fraction} is out of range")
    return int(size or (fraction or 0) * _open(index).total_memory)


def _count_held(index: int) -> int:
    """The pool is shared, so CuPy's part is the most that it has used, while the pool has that."""
    account = _find_account(index)
    reserved: int = _open(index).statistics()["types"]["Device"]["reserved_bytes"]
    return max(account.bytes, min(account.peak_bytes, reserved))


def _refuse(size: int, index: int, reason: str) -> NoReturn:
    account = _find_account(index)
    # Held in a variable, the error would keep the callers' arrays until the next collection.
    refusal = cupy.cuda.memory.OutOfMemoryError
    raise refusal(size, account.bytes, account.limit) from MemoryError(reason)


@functools.cache
def _make_allocator(*, hooked: bool) -> Any:
    cuda = cupy.cuda
    return _core.make_cupy_allocator(
        _find_account,
        cuda.runtime.getDevice,
        cuda.get_current_stream,
        cuda.UnownedMemory,
        cuda.MemoryPointer,
        _refuse,
        hooked,
    )


class _Hooks:
    """Calls the program's memory hooks. Allocations come this way only once it has used one."""

    are_used = False

    @classmethod
    def switch(cls, on: bool) -> None:
        cls.are_used = on
        for account in list(_accounts.values()):
            account.hooks = cls if on else None

    @staticmethod
    def tell(event: str, **facts: int) -> None:
        for hook in list(cupy.cuda.memory_hook.get_memory_hooks().values()):
            getattr(hook, event)(**facts)

    @classmethod
    def tell_free(cls, event: str, index: int, size: int, address: int, identity: int) -> None:
        cls.tell(event, device_id=index, mem_size=size, mem_ptr=address, pmem_id=identity)

    @classmethod
    def malloc(cls, index: int, asked: int, size: int) -> Any:
        account, facts = _find_account(index), {"device_id": index, "mem_size": size}
        grows = size != 0 and account.bytes + size > account.peak_bytes
        address = identity = 0
        cls.tell("malloc_preprocess", size=asked, **facts)
        if grows:
            cls.tell("alloc_preprocess", **facts)
        try:
            pointer = _make_allocator(hooked=False)(asked)
            address, identity = pointer.ptr, id(pointer.mem)
            return pointer
        finally:
            if grows:
                cls.tell("alloc_postprocess", mem_ptr=address, **facts)
            cls.tell("malloc_postprocess", size=asked, mem_ptr=address, pmem_id=identity, **facts)


def _give_back(account: _core.CuPyAccount, index: int, memory: _core.MemoryType) -> None:
    account.peak_bytes, account.peak_blocks = account.bytes, account.blocks
    _open(index)._manager.trim(0, memory)


class _DevicePool(cupy.cuda.MemoryPool):  # type: ignore[misc]
    """CuPy's default pool. Its figures and its limit are CuPy's alone, on the current device."""

    def __init__(self) -> None:
        super().__init__()
        self.malloc = _make_allocator(hooked=True)

    def free_all_blocks(self, stream: object = None) -> None:
        index = cupy.cuda.runtime.getDevice()
        if index in _accounts:
            _give_back(_accounts[index], index, _core.MemoryType.device)

    def n_free_blocks(self) -> int:
        account = _find_account()
        return max(account.peak_blocks - account.blocks, 1) if self.free_bytes() else 0

    def used_bytes(self) -> int:
        return _find_account().bytes

    def total_bytes(self) -> int:
        return _count_held(cupy.cuda.runtime.getDevice())

    def free_bytes(self) -> int:
        return max(self.total_bytes() - self.used_bytes(), 0)

    def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
        _find_account().limit = _to_limit(cupy.cuda.runtime.getDevice(), size, fraction)

    def get_limit(self) -> int:
        return _find_account().limit


class _PinnedBlock:
    def __init__(self, account: _core.CuPyAccount, size: int) -> None:
        self.size = size
        self.ptr, self._owner = account.allocate_pinned(size)


class _PinnedPool(cupy.cuda.PinnedMemoryPool):  # type: ignore[misc]
    """CuPy's default pool of pinned memory, which comes from the current device's."""

    def __init__(self) -> None:
        super().__init__()
        self._accounts: dict[int, _core.CuPyAccount] = {}

    def malloc(self, size: int) -> Any:
        index = cupy.cuda.runtime.getDevice()
        if index not in self._accounts:
            self._accounts.setdefault(index, _core.CuPyAccount(_open(index)._manager))
        try:
            return cupy.cuda.PinnedMemoryPointer(_PinnedBlock(self._accounts[index], size), 0)
        except MemoryError as error:
            used, budget = self._accounts[index].bytes, _open(index).budget("pinned")
            raise cupy.cuda.memory.OutOfMemoryError(size, used, budget) from error

    def free_all_blocks(self) -> None:
        super().free_all_blocks()  # CuPy lets go of the blocks whose copies are done.
        for index, account in list(self._accounts.items()):
            _give_back(account, index, _core.MemoryType.shared)

    def n_free_blocks(self) -> int:
        return sum(each.peak_blocks - each.blocks for each in list(self._accounts.values()))


@functools.cache
def _replace_default_pools() -> None:
    plain_enter = cupy.cuda.MemoryHook.__enter__

    def enter(hook: Any) -> Any:
        _Hooks.switch(on=True)
        return plain_enter(hook)

    cupy.cuda.MemoryHook.__enter__ = enter
    atexit.register(_Hooks.switch, on=False)
    cupy._default_memory_pool, cupy._default_pinned_memory_pool = _DevicePool(), _PinnedPool()


def install() -> None:
    """Makes the pool CuPy's default one, of device and pinned memory. Earlier arrays stay valid."""
    if int(cupy.__version__.split(".")[0]) < _OLDEST:
        raise drvgpu.UnsupportedError(
            f"DrvGPU serves CuPy {_OLDEST} and later, and this is CuPy {cupy.__version__}"
        )
    backend = _name_backend()
    if backend not in drvgpu.BACKENDS:
        raise drvgpu.UnsupportedError(f"this build of DrvGPU has no {backend.upper()} backend")
    _nccl.forbid_registration()
    _replace_default_pools()
    cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)
    cupy.cuda.set_pinned_memory_allocator(cupy.get_default_pinned_memory_pool().malloc)
