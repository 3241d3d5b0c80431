"""PyTorch programs with graphs and private pools."""

import ctypes
import functools
import gc
import os
import subprocess
import tempfile

import pytest
import torch

MIB = 1 << 20


def chain(source):
    for _ in range(10):
        source = source + 1
    return source


def capture(work, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        result = work()
    return graph, result


def make_model():
    layers = [torch.nn.Linear(256, 512), torch.nn.GELU(), torch.nn.Linear(512, 256)]
    return torch.nn.Sequential(*layers).cuda()


def plain_graph():
    source = torch.zeros(16 * MIB, device="cuda")
    graph, result = capture(functools.partial(chain, source))
    assert torch.cuda.memory_reserved() <= 4.5 * source.nbytes
    torch.cuda.empty_cache()
    others = [torch.zeros_like(source) for _ in range(4)]
    source.fill_(5)
    graph.replay()
    seen = [result.min().item(), [other.max().item() for other in others]]
    del others, source
    graph.replay()
    del graph
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= 1.5 * result.nbytes
    seen.append(result.isfinite().all().item())
    del result
    torch.cuda.empty_cache()
    return [*seen, torch.cuda.memory_reserved()]


def graph_with_branches_and_pinned_memory():
    source, side = torch.ones(MIB, device="cuda"), torch.cuda.Stream()

    def work():
        main = torch.cuda.current_stream()
        early = source + torch.full((MIB,), 2.0, pin_memory=True).cuda(non_blocking=True)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            torch.cuda._sleep(50_000_000)
            branch = chain(early)
        early.record_stream(side)
        del early
        trunk = chain(source)
        main.wait_stream(side)
        return branch + trunk

    graph, result = capture(work)
    later = [torch.zeros(MIB, pin_memory=True) for _ in range(4)]
    graph.replay()
    return [result.min().item(), result.max().item(), len(later)]


def unused_pinned_memory_in_a_capture():
    target = torch.zeros(8, device="cuda")

    def work():
        addresses = [torch.empty(8, pin_memory=True).data_ptr() for _ in range(2)]
        target.copy_(torch.ones(8, pin_memory=True), non_blocking=True)
        return [*addresses, torch.zeros(8, pin_memory=True).data_ptr()]

    graph, (first, second, after_a_copy) = capture(work)
    graph.replay()
    return [first == second, first == after_a_copy, target.sum().item()]


def shared_graph_pool():
    source = torch.zeros(16 * MIB, device="cuda")
    first, one = capture(lambda: chain(source).sum())
    reserved = torch.cuda.memory_reserved()
    second, two = capture(lambda: chain(source * 2).sum(), pool=first.pool())
    assert torch.cuda.memory_reserved() <= reserved + 1.1 * source.nbytes
    source.fill_(6)
    first.replay()
    del first
    torch.cuda.empty_cache()
    second.replay()
    return [one.item(), two.item()]


def graph_takes_the_room_of_the_cache():
    torch.cuda.set_per_process_memory_fraction(1024 * MIB / torch.cuda.mem_get_info()[1])
    graph, result = capture(lambda: torch.ones(200 * MIB, device="cuda").sum())
    graph.replay()
    seen = result.item()
    del graph, result
    return [seen, torch.ones(200 * MIB, device="cuda").sum().item()]


def graphed_callables():
    model = torch.cuda.make_graphed_callables(make_model(), (torch.randn(64, 256, device="cuda"),))
    return train(model, model, [64] * 5)


def train(model, forward, batches):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for batch in batches:
        optimizer.zero_grad()
        loss = forward(torch.randn(batch, 256, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def reduce_overhead():
    """After a break, one graph has two successors, which makes PyTorch restore a checkpoint."""
    from torch._inductor import cudagraph_trees

    torch._inductor.config.triton.slow_path_cudagraph_asserts = True
    model = make_model()

    @torch.compile(mode="reduce-overhead", dynamic=False)
    def branching(values):
        hidden = model(values)
        return hidden * 2 if values.sum() > 0 else hidden.cos() + values

    with torch.no_grad():
        signs = (1, 1, 1, -1, -1, -1, 1, -1)
        seen = [branching(torch.full((8, 256), 1.0 * s, device="cuda")).sum().item() for s in signs]
    restored = cudagraph_trees.get_container(0).tree_manager.debug_checkpointing_counter
    assert restored > 0
    compiled = torch.compile(model, mode="reduce-overhead", dynamic=False)
    return [seen, restored, train(model, compiled, [64, 64, 64, 32, 32, 32, 64])]


def mem_pool():
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        inside = torch.ones(8 * MIB, device="cuda")
        seen = [pool.use_count()]
    address = inside.data_ptr()
    del inside
    torch.cuda.empty_cache()
    outside = torch.ones(8 * MIB, device="cuda")
    with torch.cuda.use_mem_pool(pool):
        again = torch.ones(8 * MIB, device="cuda")
    seen += [pool.use_count(), outside.data_ptr() == address, again.data_ptr() == address]
    seen.append([[s["allocated_size"], s["segment_pool_id"] == pool.id] for s in pool.snapshot()])
    del pool, outside
    seen.append(again.sum().item())
    del again
    torch.cuda.empty_cache()
    return [*seen, torch.cuda.memory_reserved()]


def mem_pool_options():
    torch.cuda.set_per_process_memory_fraction(256 * MIB / torch.cuda.mem_get_info()[1])
    spare, whole = torch.cuda.MemPool(use_on_oom=True), torch.cuda.MemPool(no_split=True)
    with torch.cuda.use_mem_pool(spare):
        address = torch.empty(40 * MIB, device="cuda").data_ptr()
    borrowed = torch.empty(40 * MIB, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(40 * MIB, device="cuda")
    with torch.cuda.use_mem_pool(whole):
        kept = [torch.empty(MIB, device="cuda") for _ in range(2)]
    return [borrowed.data_ptr() == address, len(kept), [len(s["blocks"]) for s in whole.snapshot()]]


CUSTOM = """
int cuMemAlloc_v2(void**, unsigned long), cuMemFree_v2(void*), live;
void* take(unsigned long size) { void* p = 0; cuMemAlloc_v2(&p, size); live += size; return p; }
void give(void* p, unsigned long size) { cuMemFree_v2(p); live -= size; }
"""


def load_custom_allocator():
    """It, and the count of its bytes."""
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/custom.so"
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=CUSTOM.encode(), check=True
        )
        custom = torch.cuda.memory.CUDAPluggableAllocator(path, "take", "give")
        live = ctypes.c_int.in_dll(ctypes.CDLL(path), "live")
    torch.cuda.synchronize()
    return custom, live


def mem_pool_of_a_custom_allocator():
    custom, live = load_custom_allocator()
    pool = torch.cuda.MemPool(custom.allocator())
    with torch.cuda.use_mem_pool(pool):
        kept = [torch.ones(size, device="cuda") for size in (1, 2, MIB, 8 * MIB)]
    seen = [live.value, torch.cuda.memory_reserved(), len(pool.snapshot()), kept[-1].sum().item()]
    del kept, pool
    gc.collect()
    return [*seen, live.value]


def custom_allocator_under_a_fraction():
    custom, live = load_custom_allocator()
    torch.cuda.set_per_process_memory_fraction(256 * MIB / torch.cuda.mem_get_info()[1])
    torch.empty(40 * MIB, device="cuda")
    torch.cuda.empty_cache()
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool(custom.allocator())):
        kept = torch.empty(40 * MIB, device="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty_like(kept)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty_like(kept)
    return [live.value, pool.use_count()]


def nccl_registers_a_pool():
    import torch.distributed as distributed

    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    device, store = torch.device("cuda", 0), distributed.HashStore()
    distributed.init_process_group("nccl", store=store, rank=0, world_size=1, device_id=device)
    backend = distributed.group.WORLD._get_backend(device)
    custom, _ = load_custom_allocator()
    pool = torch.cuda.MemPool(custom.allocator())
    torch.cuda.memory._record_memory_history(stacks="python")
    with torch.cuda.use_mem_pool(pool):
        kept = [torch.ones(8 * MIB, device="cuda")]
        backend.register_mem_pool(pool)
        kept.append(torch.ones(9 * MIB, device="cuda"))
    for tensor in kept:
        distributed.all_reduce(tensor)
    backend.deregister_mem_pool(pool)
    trace = torch.cuda.memory._snapshot()["device_traces"][0]
    seen = [entry["size"] for entry in trace if entry["action"] == "segment_alloc"]
    model = torch.nn.parallel.DistributedDataParallel(make_model())
    seen += train(model, model, [64] * 3)
    distributed.destroy_process_group()
    return [*seen, [tensor.sum().item() for tensor in kept]]
