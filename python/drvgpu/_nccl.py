"""Keeps NCCL from handing the pool's pages to other ranks.

A rank that has registered a buffer keeps its pages. We unmap idle pages and swap those of a
suspended pool, so that rank would go on with stale ones.
"""

import os
import warnings


def forbid_registration() -> None:
    names = [f"{prefix}NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK" for prefix in ("TORCH_", "")]
    if os.environ.get("DRVGPU_VIRTUAL_MEMORY") != "0":
        names.append("NCCL_GRAPH_REGISTER")
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")  # It is on by default.
    for name in names:
        if os.environ.get(name, "0").lower() not in ("0", "n", "no", "f", "false"):
            os.environ[name] = "0"
            message = f"DrvGPU turns {name} off: other ranks would keep pages that it has unmapped"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
