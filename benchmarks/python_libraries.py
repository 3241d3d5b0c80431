"""Compares `drvgpu run` with the libraries' own allocators. It fails if any results differ.

Usage: python_libraries.py [WORKLOAD...]
Each allocator has processes of its own. They all stay alive, and take turns at running a round.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file

WARM_ROUNDS = 3


class Workload(NamedTuple):
    rounds: int
    # Where the host sets the pace, one process differs from the next by a few percent.
    processes: int = 1
    peers: tuple[str, ...] = ("plain", "expandable")
    counts_memory: bool = False


WORKLOADS = {
    "gpt2_train": Workload(27, counts_memory=True),
    "gpt2_decode": Workload(3, counts_memory=True),
    "reduce_overhead": Workload(15, counts_memory=True),
    "four_streams": Workload(9, peers=("plain",), counts_memory=True),
    "torch_empty": Workload(15, 3),
    "torch_record_stream": Workload(15, 3),
    "cupy_empty": Workload(15, 3, ("plain",)),
    "safetensors": Workload(5, 1, ("plain",)),
}


def start(workload: str, allocator: str) -> subprocess.Popen[str]:
    before = ["-m", "drvgpu", "run"] if allocator == "DrvGPU" else []
    settings = {
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True" if allocator == "expandable" else "",
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    }
    command = [
        sys.executable,
        *before,
        str(Path(__file__).with_name("python_workloads.py")),
        workload,
    ]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=os.environ | settings)


def run_round(process: subprocess.Popen[str]) -> Any:
    assert process.stdin and process.stdout
    print(file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def compare(name: str, workload: Workload) -> bool:
    allocators = [*workload.peers, "DrvGPU"]
    with contextlib.ExitStack() as stack:
        turns = allocators * workload.processes
        processes = [stack.enter_context(start(name, allocator)) for allocator in turns]
        rounds = [[run_round(p) for p in processes] for _ in range(WARM_ROUNDS + workload.rounds)]

    step, reserved = {}, {}
    for allocator in allocators:
        own = [
            r
            for row in rounds[WARM_ROUNDS:]
            for r, a in zip(row, turns, strict=True)
            if a == allocator
        ]
        step[allocator] = statistics.median(result[0] for result in own) * 1e6
        reserved[allocator] = own[-1][1] / 2**20
    same = all(result[2] == row[0][2] for row in rounds for result in row)
    for label, figures in [("us a step", step), ("MiB reserved", reserved)][
        : 1 + workload.counts_memory
    ]:
        ratio = figures["DrvGPU"] / min(figures[peer] for peer in workload.peers)
        listed = ", ".join(f"{allocator} {figure:,.2f}" for allocator, figure in figures.items())
        print(f"{name}, {label}: {ratio:.3f} of the best peer's | {listed}", flush=True)
    if not same:
        print(f"{name}: THE RESULTS DIFFER", flush=True)
    return same


def write_weights(path: str) -> None:
    """2 GiB in 288 tensors."""
    elements = (1 << 30) // 288
    save_file({f"w{i}": torch.rand(elements).bfloat16() for i in range(288)}, path)


def main() -> int:
    names = sys.argv[1:] or list(WORKLOADS)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["WEIGHTS"] = f"{folder}/weights.safetensors"
        if "safetensors" in names:
            write_weights(os.environ["WEIGHTS"])
        agreed = [compare(name, WORKLOADS[name]) for name in names]
    return 0 if all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main())
