"""Trains a small transformer on each allocator, and compares losses, step time and footprint.

Usage: PYTHONPATH=build/default/lib python3 benchmarks/torch_training.py
It fails if the losses differ. Each allocator runs in a process of its own.
"""

import json
import os
import random
import subprocess
import sys
import time
from typing import Any

STEPS = 50
WARM_UP_STEPS = 5
BATCH = 24
VOCABULARY = 8192
WIDTH = 512
LENGTHS = (64, 768)
SETTINGS = {"default": "", "expandable": "expandable_segments:True", "DrvGPU": ""}


def train(allocator: str) -> dict[str, Any]:
    import torch

    if allocator == "DrvGPU":
        import drvgpu_torch

        drvgpu_torch.install()
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    nn = torch.nn
    layer = nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, dropout=0.0, batch_first=True)
    embed, head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
    encoder = nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)
    model = nn.ModuleList([embed, encoder, head]).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    lengths = random.Random(0)
    batches = [
        torch.randint(VOCABULARY // 8, (BATCH, lengths.randint(*LENGTHS))).pin_memory()
        for _ in range(STEPS)
    ]

    feeder = torch.cuda.Stream()
    losses = []
    start = 0.0
    for step, batch in enumerate(batches):
        if step == WARM_UP_STEPS:
            torch.cuda.synchronize()
            start = time.perf_counter()
        with torch.cuda.stream(feeder):
            tokens = batch.cuda(non_blocking=True)
        torch.cuda.current_stream().wait_stream(feeder)
        tokens.record_stream(torch.cuda.current_stream())
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1] - 1, device="cuda")
        logits = head(encoder(embed(tokens[:, :-1]), mask, is_causal=True))
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    torch.cuda.synchronize()
    seconds = (time.perf_counter() - start) / (STEPS - WARM_UP_STEPS)

    if allocator == "DrvGPU":
        reserved = drvgpu_torch.statistics()["total"]["peak_reserved_bytes"]
    else:
        reserved = torch.cuda.max_memory_reserved()
    return {
        "device": torch.cuda.get_device_name(),
        "losses": [loss.item() for loss in losses],
        "step_ms": seconds * 1e3,
        "reserved_mib": reserved / 2**20,
    }


def run_apart(allocator: str) -> dict[str, Any]:
    environment = os.environ | {
        "PYTORCH_CUDA_ALLOC_CONF": SETTINGS[allocator],
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    }
    output = subprocess.check_output([sys.executable, __file__, allocator], env=environment)
    result: dict[str, Any] = json.loads(output)
    return result


def main() -> int:
    if len(sys.argv) == 2:
        print(json.dumps(train(sys.argv[1])))
        return 0
    results = {allocator: run_apart(allocator) for allocator in SETTINGS}
    stock = results["default"]
    print(f"{stock['device']}: loss {stock['losses'][0]:.3f} to {stock['losses'][-1]:.3f}")
    for allocator, result in results.items():
        print(
            f"{allocator}: {result['step_ms']:.2f} ms a step, "
            f"{result['reserved_mib']:.0f} MiB reserved, "
            f"losses {'the same' if result['losses'] == stock['losses'] else 'DIFFER'}"
        )
    return 0 if results["DrvGPU"]["losses"] == stock["losses"] else 1


if __name__ == "__main__":
    sys.exit(main())
