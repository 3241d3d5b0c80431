"""Which threads allocate in a pool: the one that opened a scope, and those that work for it."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

import drvgpu
from drvgpu.torch import _compile


@contextlib.contextmanager
def _enter(scope: int) -> Iterator[int]:
    """Gives the thread's scope before. One that has been closed is as none."""
    outer = _compile.load().DrvGpuTorchEnterScope(scope)
    try:
        yield outer
    finally:
        _compile.load().DrvGpuTorchEnterScope(outer)


def _run_in(scope: int, job: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    with _enter(scope):
        return job(*arguments, **options)


@functools.cache
def _pass_scopes_to_threads() -> None:
    plain_start = threading.Thread.start
    plain_submit: Callable[..., Any] = ThreadPoolExecutor.submit

    @functools.wraps(plain_start)
    def start(thread: Any) -> None:
        with _enter(0) as scope:
            if scope:
                plain_run = thread.run

                def run() -> None:
                    del thread.run  # It refers to the thread, and would keep it for the collector.
                    _run_in(scope, plain_run)

                thread.run = run
            plain_start(thread)

    # The scope goes with the job and not with a new worker, which serves other threads too.
    @functools.wraps(plain_submit)
    def submit(executor: Any, job: Any, /, *arguments: Any, **options: Any) -> Any:
        with _enter(0) as scope:
            job = functools.partial(_run_in, scope, job) if scope else job
            return plain_submit(executor, job, *arguments, **options)

    threading.Thread.start = start  # type: ignore[assignment, method-assign]
    ThreadPoolExecutor.submit = submit  # type: ignore[method-assign]


def _renew_workspaces() -> None:
    """cuBLAS's workspaces serve every model, and would be slow on the host."""
    if not torch.cuda.is_initialized():
        return
    _compile.load().DrvGpuTorchKeepFreesForGraphs(True)
    try:
        torch._C._cuda_clearCublasWorkspaces()
    finally:
        _compile.load().DrvGpuTorchKeepFreesForGraphs(False)


@contextlib.contextmanager
def allocate_in(pool: drvgpu.Pool) -> Iterator[None]:
    _pass_scopes_to_threads()
    scope = _compile.load().DrvGpuTorchOpenScope(pool._manager.address)
    if not scope:
        raise drvgpu.DeviceError("this process cannot use the pool")
    try:
        _renew_workspaces()
        with _enter(scope):
            yield
    finally:
        _compile.load().DrvGpuTorchCloseScope(scope)
        _renew_workspaces()
