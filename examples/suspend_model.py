"""Takes a PyTorch model off the device, and brings it back."""

import torch

import drvgpu

drvgpu.torch.install()
values = torch.ones(8, 4096, device="cuda")

with drvgpu.torch.use_pool("policy") as pool:
    model = torch.nn.Linear(4096, 4096, device="cuda")
before = model(values).sum().item()

pool.suspend()  # The weights go to the host, and their memory to whoever needs it.
pool.resume()
assert model(values).sum().item() == before
print(pool.statistics()["live_bytes"], "bytes went and came back")
