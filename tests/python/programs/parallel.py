"""Training on one or two ranks, which share the GPU, with batches from a prefetching stream."""

import os
import tempfile

import torch
import torch.distributed as distributed
import torch.multiprocessing as multiprocessing
from torch.distributed.fsdp import fully_shard

WIDTH = 1024


def prefetch(count):
    side, ready = torch.cuda.Stream(), None
    for step in range(count + 1):
        current = torch.cuda.current_stream()
        current.wait_stream(side)
        batch = ready
        with torch.cuda.stream(side):
            ready = torch.randn(256 + 64 * (step % 3), WIDTH).pin_memory().cuda(non_blocking=True)
        if batch is not None:
            batch.record_stream(current)
            yield batch


def train(rank, ranks, backend, sharded, folder):
    os.environ["NCCL_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.cuda.set_device(0)
    distributed.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=ranks)
    torch.manual_seed(0)
    layers = [
        torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.GELU()).cuda() for _ in range(6)
    ]
    model = torch.nn.Sequential(*layers)
    if sharded:
        mesh = distributed.DeviceMesh.from_group(distributed.group.WORLD, "cuda")
        for part in (*layers, model):
            fully_shard(part, mesh=mesh)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=4)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-3), []
    torch.manual_seed(rank)
    for batch in prefetch(12):
        optimizer.zero_grad()
        torch.cuda._sleep(5_000_000)
        loss = (model(batch) - batch).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    torch.save(
        [torch.cuda.get_allocator_backend(), torch.stack(losses).tolist()], f"{folder}/{rank}"
    )
    distributed.destroy_process_group()


def run(ranks, backend, sharded):
    with tempfile.TemporaryDirectory() as folder:
        multiprocessing.spawn(train, (ranks, backend, sharded, folder), ranks)
        names, losses = zip(*(torch.load(f"{folder}/{rank}") for rank in range(ranks)), strict=True)
    assert set(names) == {torch.cuda.get_allocator_backend()}
    assert all(len(set(own)) == 12 and max(own) < 2 for own in losses)
    return losses


def ddp_on_nccl():
    return run(1, "nccl", sharded=False)


def fsdp_on_nccl():
    return run(1, "nccl", sharded=True)


def ddp_on_gloo():
    return run(2, "gloo", sharded=False)


def fsdp_on_gloo():
    return run(2, "gloo", sharded=True)
