"""Ordinary programs for python_libraries.py. All but `safetensors` know nothing of DrvGPU.

Usage: python_workloads.py NAME. Each line of input runs one round, and gets a line of JSON.
"""

import json
import os
import random
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

# It does the same work at each call. It returns its count of steps, and what it computed.
Round = Callable[[], tuple[int, Any]]
CALLS = 5_000


def make_gpt2() -> Any:
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    with torch.device("cuda"):
        return GPT2LMHeadModel(GPT2Config())


def make_tokens(batch: int, length: int) -> Any:
    return torch.randint(50_000, (batch, length), device="cuda")


def train(model: Any, forward: Any, batches: list[Any]) -> Round:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def run() -> tuple[int, Any]:
        losses = []
        for tokens in batches:
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = forward(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            optimizer.step()
            losses.append(loss.detach().clone())
        return len(batches), torch.stack(losses).tolist()

    return run


def gpt2_train() -> Round:
    model, lengths = make_gpt2(), random.Random(0)
    return train(model, model, [make_tokens(8, lengths.randint(128, 1024)) for _ in range(12)])


def gpt2_decode() -> Round:
    model = make_gpt2().eval().bfloat16()
    prompts = [make_tokens(batch, length) for batch, length in ((32, 200), (64, 500), (16, 900))]

    def run() -> tuple[int, Any]:
        options = {"min_new_tokens": 24, "max_new_tokens": 24, "pad_token_id": 0}
        texts = [model.generate(prompt, **options) for prompt in prompts]
        return 24 * len(prompts), [text.sum().item() for text in texts]

    return run


def reduce_overhead() -> Round:
    model = make_gpt2()
    compiled = torch.compile(model, mode="reduce-overhead")
    return train(model, compiled, [make_tokens(4, 512) for _ in range(12)])


def four_streams() -> Round:
    """Four streams serve batches of varying length with one model, as a server does."""
    model, lengths = make_gpt2().eval().bfloat16(), random.Random(0)
    streams = [torch.cuda.Stream() for _ in range(4)]
    batches = [make_tokens(16, lengths.randint(128, 1024)) for _ in range(32)]

    def run() -> tuple[int, Any]:
        sums = []
        for number, tokens in enumerate(batches):
            with torch.cuda.stream(streams[number % len(streams)]), torch.no_grad():
                sums.append(model(tokens).logits.argmax(-1).sum())
        return len(batches), lambda: torch.stack(sums).tolist()

    return run


def repeat(call: Callable[[], object]) -> Round:
    def run() -> tuple[int, Any]:
        for _ in range(CALLS):
            call()
        return CALLS, None

    return run


def torch_empty() -> Round:
    device = torch.device("cuda", 0)
    return repeat(lambda: torch.empty(1 << 18, device=device))


def torch_record_stream() -> Round:
    device, side = torch.device("cuda", 0), torch.cuda.Stream()
    return repeat(lambda: torch.empty(1 << 18, device=device).record_stream(side))


def cupy_empty() -> Round:
    import cupy

    return repeat(lambda: cupy.empty(1 << 18, cupy.float32))


def safetensors() -> Round:
    from safetensors.torch import load_file

    path = os.environ["WEIGHTS"]

    def run() -> tuple[int, Any]:
        if torch.cuda.get_allocator_backend() == "drvgpu":
            import drvgpu

            loaded = {k: torch.from_dlpack(v) for k, v in drvgpu.load_safetensors(path).items()}
        else:
            loaded = load_file(path, device="cuda")
        return 1, lambda: {k: v.view(torch.int16).sum().item() for k, v in loaded.items()}

    return run


def main() -> None:
    torch.manual_seed(0)
    run: Round = globals()[sys.argv[1]]()
    for _ in sys.stdin:
        torch.cuda.synchronize()
        start = time.perf_counter()
        steps, result = run()
        torch.cuda.synchronize()
        seconds = (time.perf_counter() - start) / steps
        result = result() if callable(result) else result  # a check that is not to be timed
        print(json.dumps([seconds, torch.cuda.max_memory_reserved(), result]), flush=True)


if __name__ == "__main__":
    main()
