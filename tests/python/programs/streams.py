"""PyTorch programs with side streams, pinned memory and other processes."""

import ctypes
import gc
import os
import pickle
import subprocess
import sys

import pytest
import torch
import torch.multiprocessing as multiprocessing

MIB = 1 << 20


def stall():
    torch.cuda._sleep(300_000_000)


def race(side):
    """The first turn loads the kernels, which waits for the device."""
    for _ in range(2):
        source = torch.ones(MIB, device="cuda")
        copy = torch.empty_like(source)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            stall()
            copy.copy_(source)
        source.record_stream(side)
        del source
        later = [torch.full((MIB,), 2.0, device="cuda") for _ in range(4)]
        torch.cuda.synchronize()
    return [copy.max().item(), later[0].min().item()]


def record_stream():
    seen = race(torch.cuda.Stream())
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        seen += race(torch.cuda.Stream())
    assert pool.snapshot()
    return seen


def emptying_the_cache_waits():
    for _ in range(2):
        with torch.cuda.stream(side := torch.cuda.Stream()):
            source = torch.ones(64 * MIB, device="cuda")
        side.synchronize()
        stall()
        total = source.sum()
        del source
        torch.cuda.empty_cache()
    return total.item()


def external_streams():
    driver = ctypes.CDLL("libcuda.so.1")
    seen = [torch.ones(1, device="cuda").item()]
    for _ in range(3):
        handle = ctypes.c_void_p()
        assert driver.cuStreamCreate(ctypes.byref(handle), 1) == 0
        stream = torch.cuda.ExternalStream(handle.value)
        seen += race(stream)
        with torch.cuda.stream(stream):
            tensors = [torch.full((MIB,), 3.0, device="cuda") for _ in range(100)]
            stall()
            total = sum(tensors)
        assert driver.cuStreamDestroy_v2(handle) == 0
        del tensors
        later = [torch.zeros(MIB, device="cuda") for _ in range(100)]
        torch.cuda.synchronize()
        seen.append(total.min().item())
        del later, total
        torch.cuda.empty_cache()
    return [*seen, torch.cuda.memory_reserved()]


def pinned_memory():
    for _ in range(2):
        source = torch.ones(5 * MIB).pin_memory()
        pinned = source.is_pinned()
        stall()
        copy = source[MIB:].cuda(non_blocking=True)
        del source
        later = [torch.empty(5 * MIB, pin_memory=True).fill_(2) for _ in range(3)]
        torch.cuda.synchronize()
    loader = torch.utils.data.DataLoader(range(64), 8, num_workers=2, pin_memory=True)
    batches = [[batch.is_pinned(), batch.cuda(non_blocking=True).sum().item()] for batch in loader]
    return [pinned, copy.max().item(), len(later), batches, torch.empty(0).pin_memory().numel()]


def pinned_data_in_forked_workers():
    data = torch.utils.data.TensorDataset(torch.ones(16, MIB).pin_memory())
    loader = torch.utils.data.DataLoader(data, 4, num_workers=2, multiprocessing_context="fork")
    return [batch.sum().item() for (batch,) in loader]


def double_each(first, inbox, outbox, uses_cuda_first):
    if uses_cuda_first:
        torch.ones(1, device="cuda")
    first.mul_(2)
    del first
    while (tensor := inbox.get(timeout=60)) is not None:
        outbox.put(tensor.min().item() if tensor.numel() else None)
        tensor.mul_(2)
        torch.cuda.synchronize()
        del tensor
    outbox.put(torch.arange(5, device="cuda"))
    inbox.get(timeout=60)


def tensors_between_processes():
    context = multiprocessing.get_context("spawn")
    inbox, outbox = context.Queue(), context.Queue()
    first = torch.ones(3, device="cuda")
    child = context.Process(target=double_each, args=(first, inbox, outbox, True), daemon=True)
    child.start()
    large, small = torch.zeros(100 * MIB, device="cuda"), torch.ones(7, device="cuda")
    address, seen = large.data_ptr(), []
    for tensor in (small, small[2:4], torch.empty(0, device="cuda"), large):
        stall()
        large.add_(1)
        inbox.put(tensor)
        seen.append(outbox.get(timeout=100))
    inbox.put(None)
    received = outbox.get(timeout=100)
    seen += [received.tolist(), first.tolist(), small.tolist(), large.min().item()]
    assert large.data_ptr() == address
    with pytest.raises(RuntimeError):
        received.untyped_storage()._share_cuda_()
    del received, tensor, large
    inbox.put(None)
    child.join()
    gc.collect()
    torch.cuda.ipc_collect()
    return [*seen, child.exitcode, torch.cuda.memory_allocated()]


def tensors_between_unlike_processes():
    os.environ["PYTHONPATH"] = os.environ[
        "PLAIN_PYTHONPATH"
    ]  # The child keeps PyTorch's allocator.
    return tensors_between_processes()


READER = "import pickle, sys; print([f(*a).sum().item() for f, a in pickle.load(sys.stdin.buffer)])"


def one_handle_for_unrelated_processes():
    """As the ranks of an inference server get their weights."""
    from graphs import load_custom_allocator

    pooled = torch.ones(3 * MIB, device="cuda")
    custom, _ = load_custom_allocator()
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool(custom.allocator())):
        foreign = [torch.full((9,), value, device="cuda") for value in (2, 3)]
    handles = pickle.dumps(
        [multiprocessing.reductions.reduce_tensor(t) for t in (pooled, *foreign)]
    )
    command = [sys.executable, "-c", READER]
    return [subprocess.check_output(command, input=handles).decode() for _ in range(2)] + [
        len(pool.snapshot())
    ]
