"""PyTorch programs with side streams, pinned memory and other processes."""

import ctypes
import gc
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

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


def late_wait():
    """As FSDP2 does: a tensor's own stream waits for its reader only after the tensor has gone."""
    side, third, seen = torch.cuda.Stream(), torch.cuda.Stream(), []
    for size in (MIB, 100, MIB, 200 * MIB):
        source, copy = torch.ones(size, device="cuda"), torch.zeros(100, device="cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            stall()
            copy.copy_(source[-100:])
        del source
        with torch.cuda.stream(third):
            later = torch.full((size,), 2.0, device="cuda")
        torch.cuda.current_stream().wait_stream(side)
        seen.append([copy.max().item(), later.min().item()])
    return seen


def sanitizer():
    import torch.cuda._sanitizer

    torch.cuda._sanitizer.enable_cuda_sanitizer()
    side, seen = torch.cuda.Stream(), []
    for _ in range(4):
        source = torch.ones(MIB, device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            total = source.sum()
        source.record_stream(side)
        del source
        ctypes.CDLL("libcuda.so.1").cuCtxSynchronize()  # which the sanitizer does not see
        with torch.cuda.stream(side):
            seen.append(total.item())
    return seen


def sparse_products():
    """Each thread drops a tensor of the default stream while its own is still reading it."""
    size, trials = 1024, 30 if os.environ.get("DRVGPU_TEST_LARGE") else 1
    places = torch.cartesian_prod(*[torch.arange(size, device="cuda")] * 2).t()
    weight = torch.sparse_coo_tensor(places, torch.ones(size * size, device="cuda"))
    if trials == 1:
        # Else each product sorts. The merge sort of CUB 3.0.1, which PyTorch 2.11 has, races with
        # itself on Hopper (NVIDIA/cccl issue 5297), and can die when other processes use the GPU.
        weight = weight.coalesce()

    def multiply(held):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(500):
                held[0] = weight.mm(held[0]).div_(size)
            return held[0].sum().item()

    with ThreadPoolExecutor(2) as threads:
        for trial in range(trials):
            starts = [[torch.ones(size, size, device="cuda")] for _ in range(2)]
            torch.cuda.synchronize()
            assert list(threads.map(multiply, starts)) == [size * size] * 2
            print(f"{1000 * (trial + 1)} products are right", flush=True)
    return 1000 * trials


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


def renumbered_device():
    """A receiver that sees the GPU under another number rewrites it, as weight sync does."""
    tensor = torch.ones(3 * MIB, device="cuda")
    rebuild, arguments = multiprocessing.reductions.reduce_tensor(tensor)
    if torch.cuda.get_allocator_backend() == "drvgpu":
        # With one GPU, only the number in the handle can be shown to be the one that is asked for.
        wrong = pickle.loads(pickle.dumps(arguments))
        wrong[7].device = 5
        result = subprocess.run(
            [sys.executable, "-c", READER],
            input=pickle.dumps([(rebuild, wrong)]),
            capture_output=True,
        )
        assert b"the sender cannot share the tensor" in result.stderr
    handles = pickle.dumps([(rebuild, arguments)])
    return subprocess.check_output([sys.executable, "-c", READER], input=handles).decode()
