"""PyTorch on a GPU. The programs of programs/ run unmodified on its allocator and on ours."""

import importlib.util
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

RUN = ["-m", "drvgpu", "run"]
PROGRAMS = {
    "memory": """statistics profiler history fraction_and_exhaustion fraction_from_the_environment
        batch_size_search convolution_search device_map raw_and_uncached""",
    "streams": """record_stream external_streams pinned_memory pinned_data_in_forked_workers
        tensors_between_processes tensors_between_unlike_processes
        one_handle_for_unrelated_processes emptying_the_cache_waits""",
    "graphs": """reduce_overhead plain_graph graph_with_branches_and_pinned_memory shared_graph_pool
        graph_takes_the_room_of_the_cache graphed_callables mem_pool mem_pool_options
        mem_pool_of_a_custom_allocator nccl_registers_a_pool""",
}
NAMES = [f"{module}.{name}" for module, names in PROGRAMS.items() for name in names.split()]
NEEDS = {
    "memory.batch_size_search": ["accelerate"],
    "memory.device_map": ["accelerate", "transformers"],
}
SETTINGS = {"memory.fraction_from_the_environment": "per_process_memory_fraction:0.01"}


def run_program(name, before):
    environment = {
        "PLAIN_PYTHONPATH": os.environ.get("PYTHONPATH", ""),
        "PYTORCH_CUDA_ALLOC_CONF": SETTINGS.get(name, ""),
    }
    command = [sys.executable, *before, Path(__file__).with_name("programs") / "main.py", name]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=150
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


def test_two_models_and_their_graphs_take_turns(need_on_cuda, python):
    need_on_cuda("torch")
    python("""
        import drvgpu, torch
        drvgpu.torch.install()
        values = torch.ones(8, 4096, device="cuda")

        @torch.no_grad()
        def load(name):
            with drvgpu.torch.use_pool(name) as pool:
                layers = [torch.nn.Linear(4096, 4096, device="cuda") for _ in range(4)]
                model, graph = torch.nn.Sequential(*layers), torch.cuda.CUDAGraph()
                model(values)
                with torch.cuda.graph(graph):
                    result = model(values) + 0 * torch.rand_like(values)
            assert pool.statistics()["live_bytes"] > 256 << 20
            return pool, model, graph, result, model(values).detach().clone()

        loaded = [load("first"), load("second")]
        for pool, *_ in loaded:
            pool.suspend()
        assert torch.cuda.memory_reserved() < 128 << 20
        assert len(torch.cuda.memory_snapshot()) > 8
        for pool, model, graph, result, expected in loaded * 2:
            pool.resume()
            others = [torch.zeros(8 << 20, device="cuda") for _ in range(3)]
            result.zero_()
            graph.replay()
            assert torch.equal(result, expected) and torch.equal(model(values), expected)
            assert not any(other.any() for other in others)
            pool.suspend()
    """)


def test_without_a_compiler_the_hooks_serve_and_say_what_they_lack(need_on_cuda, python, tmp_path):
    need_on_cuda("torch")
    python(
        """
        import drvgpu, drvgpu_torch, pytest, torch
        with pytest.warns(RuntimeWarning, match="no-compiler.*lack memory statistics"):
            drvgpu_torch.install()
        source, graph = torch.zeros(1000, device="cuda"), torch.cuda.CUDAGraph()
        assert drvgpu_torch.statistics()["total"]["live_bytes"] == 4096
        assert drvgpu.open("cuda").statistics()["live_bytes"] == 4096
        with torch.cuda.graph(graph):
            result = source + 1 + 2
        graph.replay()
        assert result.min().item() == 3
        torch.cuda.set_per_process_memory_fraction(0.001)
        with pytest.raises(RuntimeError, match="CUDA out of memory"):
            torch.empty(1 << 30, device="cuda")
        with pytest.raises(RuntimeError):
            torch.cuda.memory_allocated()
        with pytest.warns(RuntimeWarning, match="cannot see"):
            torch.accelerator.memory_allocated()
        with pytest.warns(RuntimeWarning, match="cannot see"):
            with torch.profiler.profile(profile_memory=True):
                pass
        """,
        quiet=False,
        CXX="no-compiler",
        XDG_CACHE_HOME=str(tmp_path),
    )


def test_installing_after_the_first_tensor_is_refused(need_on_cuda, python):
    need_on_cuda("torch")
    python("""
        import drvgpu, pytest, torch
        tensor = torch.ones(3, device="cuda")
        with pytest.raises(RuntimeError, match="before"):
            drvgpu.torch.install()
        assert tensor.sum().item() == 3
    """)


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="torch is not installed")
def test_the_allocator_is_compiled_once_and_needs_no_gpu_for_that(python, tmp_path):
    code = """
        import drvgpu, torch
        if torch.version.cuda:
            drvgpu.torch.install()
            assert torch.cuda.get_allocator_backend() == "drvgpu"
        print(torch.version.cuda)
    """
    if python(code, XDG_CACHE_HOME=str(tmp_path)).stdout == "None\n":
        pytest.skip("this PyTorch is not for CUDA")
    python(code, XDG_CACHE_HOME=str(tmp_path), CXX="no-compiler")


def test_the_example_of_suspending_runs(need_on_cuda, python):
    need_on_cuda("torch")
    example = Path(__file__).parents[2] / "examples/suspend_model.py"
    assert python(example.read_text()).stdout.startswith(str(4096 * 4097 * 4))
