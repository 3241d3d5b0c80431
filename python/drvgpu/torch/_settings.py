"""Says which of PyTorch's settings our allocator does not follow."""

import functools
import os
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch

from drvgpu import _nccl

# The pool grows in place, as expandable segments do.
_FOLLOWED = r"per_process_memory_fraction:.*|expandable_segments:True|backend:native|"


def _warn_of(env: str) -> None:
    listed = re.split(r",(?![^[]*\])", "".join(env.split()))
    if ignored := [setting for setting in listed if not re.fullmatch(_FOLLOWED, setting)]:
        warnings.warn(
            f"DrvGPU's allocator ignores {', '.join(ignored)}. Its own settings are variables such "
            "as DRVGPU_VIRTUAL_MEMORY and DRVGPU_BUDGET.",
            RuntimeWarning,
            stacklevel=2,
        )


def _check_environment() -> None:
    _nccl.forbid_registration()
    _warn_of(os.environ.get("PYTORCH_CUDA_ALLOC_CONF", os.environ.get("PYTORCH_ALLOC_CONF", "")))


def _run_before(owner: object, name: str, check: Callable[..., None]) -> None:
    plain = getattr(owner, name)

    @functools.wraps(plain)
    def checked(*arguments: Any, **options: Any) -> Any:
        check(*arguments, **options)
        return plain(*arguments, **options)

    setattr(owner, name, checked)


def watch() -> None:
    """Programs set the variables after their imports too, so they are read when PyTorch does."""
    _nccl.forbid_registration()
    torch.cuda._lazy_call(_check_environment)
    _run_before(torch._C, "_accelerator_setAllocatorSettings", _warn_of)
    if torch.distributed.is_available():
        groups = torch.distributed.distributed_c10d
        _run_before(
            groups, "_new_process_group_helper", lambda *_, **__: _nccl.forbid_registration()
        )
