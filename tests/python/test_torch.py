"""PyTorch on a GPU. The programs of programs/ run unmodified on its allocator and on ours."""

import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import drvgpu

RUN = ["-m", "drvgpu", "run"]
PROGRAMS = {
    "memory": """statistics profiler history fraction_and_exhaustion fraction_from_the_environment
        exhaustion_in_words counters batch_size_search convolution_search device_map
        raw_and_uncached wrong_setting""",
    "streams": """record_stream late_wait sanitizer sparse_products external_streams pinned_memory
        pinned_data_in_forked_workers tensors_between_processes tensors_between_unlike_processes
        one_handle_for_unrelated_processes renumbered_device emptying_the_cache_waits""",
    "graphs": """reduce_overhead plain_graph graph_with_branches_and_pinned_memory shared_graph_pool
        unused_pinned_memory_in_a_capture graph_takes_the_room_of_the_cache graphed_callables
        mem_pool mem_pool_options mem_pool_of_a_custom_allocator custom_allocator_under_a_fraction
        nccl_registers_a_pool""",
    "parallel": "ddp_on_nccl fsdp_on_nccl ddp_on_gloo fsdp_on_gloo",
}
NAMES = [f"{module}.{name}" for module, names in PROGRAMS.items() for name in names.split()]
NEEDS = {
    "memory.batch_size_search": ["accelerate"],
    "memory.device_map": ["accelerate", "transformers"],
}
SETTINGS = {
    "memory.fraction_from_the_environment": "per_process_memory_fraction:0.01",
    "memory.wrong_setting": "per_process_memory_fraction:7",
}


def run_program(name, before):
    environment = {
        "PLAIN_PYTHONPATH": os.environ.get("PYTHONPATH", ""),
        "PYTORCH_CUDA_ALLOC_CONF": SETTINGS.get(name, ""),
    }
    command = [sys.executable, *before, Path(__file__).with_name("programs") / "main.py", name]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=400
    )


@pytest.fixture(scope="module")
def results(need_on_cuda, request):
    """PyTorch takes seconds to start, so the programs that were selected run side by side."""
    need_on_cuda("torch")
    specs = [getattr(item, "callspec", None) for item in request.session.items]
    names = [spec.params["program"] for spec in specs if spec and "program" in spec.params]
    with ThreadPoolExecutor(min(12, len(os.sched_getaffinity(0)))) as pool:
        yield {name: [pool.submit(run_program, name, way) for way in ([], RUN)] for name in names}


@pytest.mark.parametrize("program", NAMES)
def test_a_program_behaves_as_on_pytorchs_own_allocator(need_on_cuda, results, program):
    need_on_cuda(*NEEDS.get(program, []))
    printed = {}
    for allocator, future in zip(("native", "drvgpu"), results[program], strict=True):
        result = future.result()
        assert result.returncode == 0, f"on {allocator}:\n{result.stderr}"
        assert "DrvGPU: " not in result.stderr
        name, printed[allocator] = json.loads(result.stdout.splitlines()[-1])
        assert name == allocator
    assert printed["drvgpu"] == printed["native"]


def test_pinned_memory_has_the_size_that_was_asked_for(need_on_cuda, python):
    need_on_cuda("torch")
    python("""
        import drvgpu, torch
        drvgpu.torch.install()
        torch.cuda.init()
        size = 513 << 20
        tensor = torch.empty(size, dtype=torch.uint8, pin_memory=True)
        pinned = drvgpu.open("cuda").statistics()["types"]["Shared"]
        assert tensor.is_pinned() and size == pinned["live_bytes"], pinned
        assert pinned["reserved_bytes"] <= size * 1.02, pinned
        assert torch.cuda.host_memory_stats()["active_bytes.current"] == size
        del tensor
        torch._C._host_emptyCache()
        assert torch.cuda.host_memory_stats()["allocated_bytes.current"] == 0
    """)


def test_settings_are_followed_or_named(need_on_cuda, python):
    need_on_cuda("torch")
    python(
        """
        import os, drvgpu, pytest, torch
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True,max_split_size_mb:64"
        os.environ["TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"] = "1"
        with pytest.warns(RuntimeWarning) as heard:
            tensor = torch.ones(1000, device="cuda")
        assert "ALLOCATOR_HOOK off" in str(heard[0].message)
        assert "ignores max_split_size_mb:64." in str(heard[1].message)
        assert os.environ["NCCL_GRAPH_REGISTER"] == "0"
        with pytest.warns(RuntimeWarning, match="ignores roundup_power2_divisions:.8:1,>:2"):
            torch._C._accelerator_setAllocatorSettings("roundup_power2_divisions:[8:1, >:2]")
        assert drvgpu.open("cuda").statistics()["reserved_bytes"] < 1 << 20
        """,
        before=RUN,
        PYTORCH_NO_CUDA_MEMORY_CACHING="1",
    )


@pytest.mark.parametrize(
    "name", ["streams.late_wait", "streams.tensors_between_processes", "graphs.reduce_overhead"]
)
def test_a_program_runs_on_slabs(need_on_cuda, monkeypatch, name):
    need_on_cuda("torch")
    monkeypatch.setenv("DRVGPU_VIRTUAL_MEMORY", "0")
    with ThreadPoolExecutor() as pool:
        native, ours = pool.map(run_program, [name] * 2, ([], RUN))
    assert ours.returncode == 0, ours.stderr
    assert ours.stdout == native.stdout.replace("native", "drvgpu")


def test_installing_after_the_first_tensor_is_refused(need_on_cuda, python):
    need_on_cuda("torch")
    python("""
        import drvgpu, pytest, torch
        tensor = torch.ones(3, device="cuda")
        with pytest.raises(RuntimeError, match="before"):
            drvgpu.torch.install()
        assert tensor.sum().item() == 3
    """)


@pytest.fixture
def cuda_build_of_torch(python):
    if not importlib.util.find_spec("torch") or "cuda" not in drvgpu.BACKENDS:
        pytest.skip("torch is not installed, or this build has no CUDA backend")
    if python("import torch; print(torch.version.cuda)").stdout == "None\n":
        pytest.skip("this PyTorch is not for CUDA")


def test_the_allocator_is_compiled_once_and_needs_no_gpu_for_that(
    cuda_build_of_torch, python, tmp_path
):
    code = """
        import drvgpu, torch
        drvgpu.torch.install()
        assert torch.cuda.get_allocator_backend() == "drvgpu"
    """
    python(code, XDG_CACHE_HOME=str(tmp_path))
    python(code, XDG_CACHE_HOME=str(tmp_path), CXX="no-compiler")


def test_a_compiler_that_fails_is_tried_once_and_pytorch_keeps_its_own(
    cuda_build_of_torch, python, tmp_path
):
    (tmp_path / "cxx").write_text('#!/bin/sh\necho >>"$0.tries"; echo "error: old" >&2; exit 1')
    (tmp_path / "cxx").chmod(0o755)
    for _ in range(2):
        python(
            """
            import drvgpu, pytest, torch
            with pytest.warns(RuntimeWarning, match="keeps its own allocator.*error: old") as heard:
                drvgpu.torch.install()
                drvgpu.torch.install()
            assert len(heard) == 1 and torch.cuda.get_allocator_backend() == "native"
            with pytest.raises(RuntimeError, match="own allocator"), drvgpu.torch.use_pool():
                pass
            """,
            CXX=str(tmp_path / "cxx"),
            XDG_CACHE_HOME=str(tmp_path),
        )
    assert (tmp_path / "cxx.tries").read_text() == "\n"


# By PyTorch's minor version: whether it needs a GPU, the call, and the name in its refusal.
NEWER_CALLS = {
    13: (True, "torch.UntypedStorage(0, device='cuda')._resize_with_addr_(8, 512)", "with_addr"),
    14: (True, "memory._record_memory_history(record_pinned_host_memory=True)", "pinned_host"),
    16: (False, "torch.cuda.HostMemPool()", "HostMemPool"),
}


@pytest.mark.parametrize("since", NEWER_CALLS)
def test_a_newer_call_is_refused_by_name(cuda_build_of_torch, need_on_cuda, python, since):
    needs_gpu, call, name = NEWER_CALLS[since]
    if tuple(map(int, importlib.metadata.version("torch").split(".")[:2])) < (2, since):
        pytest.skip(f"it came with PyTorch 2.{since}")
    if needs_gpu:
        need_on_cuda()
    code = f"""
        import pytest, torch
        from torch.cuda import memory
        with pytest.raises(NotImplementedError, match="DrvGPU.*{name}"):
            {call}
    """
    python(code, before=RUN)
