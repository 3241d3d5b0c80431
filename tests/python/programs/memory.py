"""PyTorch programs that look at their memory. Each returns what two allocators must agree on."""

import pickle
import re
import tempfile

import pytest
import torch

MIB = 1 << 20
EXACT = (
    "allocation.",
    "active.",
    "allocated_bytes.",
    "active_bytes.",
    "requested_bytes.",
    "num_ooms",
)


def block(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def statistics():
    seen = [torch.cuda.memory_allocated(), torch.accelerator.memory_allocated()]

    def look():
        for module in (torch.cuda, torch.accelerator):
            stats = module.memory_stats()
            seen.append([sorted(stats), {k: v for k, v in stats.items() if k.startswith(EXACT)}])
            seen.append([module.memory_allocated(), module.max_memory_allocated()])
            assert module.max_memory_reserved() >= module.memory_reserved()
            assert module.memory_reserved() >= module.memory_allocated() > 0

    kept = [block(size) for size in (0, 1, 513, MIB, 3 * MIB + 1, 64 * MIB)]
    look()
    del kept[-1]
    look()
    for module in (torch.cuda, torch.accelerator):
        block(128 * MIB)
        module.empty_cache()
        assert module.memory_reserved() < 32 * MIB < 128 * MIB <= module.max_memory_reserved()
        module.reset_peak_memory_stats()
        assert module.max_memory_reserved() == module.memory_reserved()
        module.reset_accumulated_memory_stats()
        look()
    seen += [
        line for line in torch.cuda.memory_summary().splitlines() if "Allocated memory" in line
    ]
    kept.clear()
    torch.cuda.empty_cache()
    return [*seen, torch.cuda.memory_reserved(), torch.cuda.memory_snapshot()]


def profiler():
    block(1)
    with torch.profiler.profile(profile_memory=True) as profile:
        torch.ones(MIB, device="cuda").mul(2)
    usage = {event.key: event.self_device_memory_usage for event in profile.key_averages()}
    assert usage["aten::mul"] == 4 * MIB
    return {name: size for name, size in usage.items() if size}


def history():
    from torch.cuda import _memory_viz

    torch.cuda.memory._record_memory_history(stacks="python")
    kept = [block(1000), block(30 * MIB), block(64 * MIB)]
    del kept[-1]
    torch.cuda.empty_cache()
    with pytest.raises(torch.OutOfMemoryError):
        block(1 << 42)
    with tempfile.NamedTemporaryFile() as file:
        torch.cuda.memory._dump_snapshot(file.name)
        snapshot = pickle.load(file)
    for view in (
        _memory_viz.trace_plot,
        _memory_viz.segment_plot,
        _memory_viz.segsum,
        _memory_viz.trace,
    ):
        assert view(snapshot)

    # The viewer draws each allocation in the segment that the trace says it has.
    pages = set()
    trace = snapshot["device_traces"][0]
    for entry in trace:
        start = entry.get("addr", 0)
        span = range(start // MIB, -(-(start + entry["size"]) // MIB))
        if entry["action"] in ("segment_alloc", "segment_map"):
            pages.update(span)
        elif entry["action"] in ("segment_free", "segment_unmap"):
            pages.difference_update(span)
        elif entry["action"] == "alloc":
            assert pages.issuperset(span)
    segments = snapshot["segments"]
    assert (
        len(pages) * MIB == sum(s["total_size"] for s in segments) == torch.cuda.memory_reserved()
    )
    assert all(s["total_size"] == sum(b["size"] for b in s["blocks"]) for s in segments)
    live = [b for s in segments for b in s["blocks"] if b["state"] == "active_allocated"]
    assert {b["address"] for b in live} == {tensor.data_ptr() for tensor in kept}
    assert 0 < trace[0]["time_us"] <= trace[-1]["time_us"]
    torch.cuda.memory._record_memory_history(None)
    return [
        sorted([b["requested_size"], b["frames"][0]["name"]] for b in live),
        [
            [entry["action"], entry["size"], entry["frames"][0]["name"]]
            for entry in trace
            if entry["action"] in ("alloc", "free_requested", "free_completed", "oom")
        ],
        torch.cuda.memory._snapshot()["device_traces"],
    ]


def fraction_and_exhaustion():
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(1024 * MIB / total)
    observed = []
    torch._C._cuda_attach_out_of_memory_observer(lambda device, size, *_: observed.append(size))
    block(900 * MIB)
    kept = [block(300 * MIB), block(600 * MIB)]
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory. Tried to allocate 200"):
        block(200 * MIB)
    fraction = round(torch.cuda.get_per_process_memory_fraction(), 6)
    torch.cuda.set_per_process_memory_fraction(1.0)
    kept.append(block(200 * MIB))
    return [observed, fraction, torch.cuda.memory_stats()["num_ooms"]]


def exhaustion_in_words():
    torch.cuda.set_per_process_memory_fraction(1024 * MIB / torch.cuda.mem_get_info()[1])
    kept, said = block(512 * MIB), []
    for size in (2 * len(kept), 1 << 62):
        with pytest.raises(torch.OutOfMemoryError) as failure:
            block(size)
        words = re.sub(
            r"(which [\d.]+ \w+ is free\.).*?(?=[\d.]+ \w+ allowed)", "", str(failure.value)
        )
        said.append(words.partition("but unallocated")[0].partition("1EB memory")[0])
    return said


def counters():
    before = [torch.cuda.memory_stats().get("num_sync_all_streams", 0), len(block(1))]
    for _ in range(3):
        torch.empty(MIB, pin_memory=True)
    torch.cuda.empty_cache()
    torch._C._host_emptyCache()
    host = torch.cuda.host_memory_stats()
    syncs = torch.cuda.memory_stats()["num_sync_all_streams"]
    return [before, syncs, host["num_host_alloc"], host["num_host_free"]]


def wrong_setting():
    with pytest.raises((ValueError, RuntimeError), match="per_process_memory_fraction"):
        block(1)
    return "refused"


def fraction_from_the_environment():
    assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(0.01)
    block(100 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        block(torch.cuda.mem_get_info()[1] // 50)
    return round(torch.cuda.get_per_process_memory_fraction(), 6)


def batch_size_search():
    from accelerate import find_executable_batch_size

    torch.cuda.set_per_process_memory_fraction(1024 * MIB / torch.cuda.mem_get_info()[1])
    return find_executable_batch_size(lambda size: len(block(size * 100 * MIB)), 64)()


def convolution_search():
    torch.backends.cudnn.benchmark = True
    torch.cuda.set_per_process_memory_fraction(1536 * MIB / torch.cuda.mem_get_info()[1])
    layer = torch.nn.Conv2d(64, 64, 5, bias=False).cuda()
    torch.nn.init.ones_(layer.weight)
    result = layer(torch.ones(32, 64, 128, 128, device="cuda", requires_grad=True))
    result.sum().backward()
    return [round(result.max().item()), round(layer.weight.grad.max().item() / 1000)]


def device_map():
    from transformers import GPT2Config, GPT2LMHeadModel

    with tempfile.TemporaryDirectory() as folder:
        GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=96)).save_pretrained(folder)
        model = GPT2LMHeadModel.from_pretrained(folder, device_map="cuda")
    return model(torch.arange(8, device="cuda")[None]).logits.argmax(-1).tolist()


def raw_and_uncached():
    pointer = torch.cuda.caching_allocator_alloc(1000, stream=torch.cuda.Stream())
    seen = [torch.cuda.memory_allocated()]
    torch.cuda.caching_allocator_delete(pointer)
    with pytest.raises(RuntimeError, match="invalid device pointer"):
        torch.cuda.caching_allocator_delete(pointer)
    torch.cuda.memory.caching_allocator_enable(False)
    return [*seen, torch.cuda.memory_allocated(), torch.ones(5, device="cuda").sum().item()]
