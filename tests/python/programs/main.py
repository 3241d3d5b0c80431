"""Usage: main.py MODULE.PROGRAM. Prints the allocator's name and the program's result as JSON."""

import importlib
import json
import sys

import torch

if __name__ == "__main__":
    module, name = sys.argv[1].split(".")
    torch.manual_seed(0)
    result = getattr(importlib.import_module(module), name)()
    print(json.dumps([torch.cuda.get_allocator_backend(), result]))
