"""Tells the program's tensors from the state that libraries keep for the whole process.

No list of such state could be complete: cuDNN's dropout state, workspaces, the seeds of graphs and
cached tables are some of it. So a block is the program's only if a Python tensor or its gradient
has it, and no imported module holds that tensor. A parameter is always the program's.
"""

import contextlib
import gc
import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch


def _pick_tensors(things: list[Any]) -> Iterator[Any]:
    """isinstance would run the code of proxies, and take a second for a million objects."""
    kinds = set(map(type, things))
    wanted = {kind for kind in kinds if issubclass(kind, torch.Tensor)}
    return itertools.compress(things, map(wanted.__contains__, map(type, things)))


def _list_addresses(tensors: Iterable[Any]) -> set[int]:
    addresses = set()
    with torch._C.DisableTorchFunction():
        for tensor in tensors:
            for part in (tensor, tensor.grad if tensor.is_leaf else None):
                # Sparse tensors and wrappers have no storage of their own.
                with contextlib.suppress(RuntimeError):
                    if part is not None and (storage := part.untyped_storage()).is_cuda:
                        addresses.add(storage.data_ptr())
    return addresses


def _list_held_by_modules() -> list[Any]:
    """What the modules' globals lead to, but not through the main module or a running function."""
    main = sys.modules.get("__main__")
    seen = {id(main), id(getattr(main, "__dict__", None))}
    held: list[Any] = []
    latest: list[Any] = list(sys.modules.values())
    while latest:
        fresh = {id(each): each for each in filter(gc.is_tracked, latest) if id(each) not in seen}
        seen.update(fresh)
        latest = [each for each in fresh.values() if type(each) is not types.FrameType]
        held += latest
        latest = gc.get_referents(*latest)
    return held


def list_library_blocks() -> list[tuple[int, int]]:
    """The address and size of each live block that is not known to be the program's."""
    held = _pick_tensors(_list_held_by_modules())
    theirs = _list_addresses(t for t in held if not issubclass(type(t), torch.nn.Parameter))
    own = _list_addresses(_pick_tensors(gc.get_objects())) - theirs
    return [
        (block["address"], block["size"])
        for segment in torch.cuda.memory_snapshot()
        for block in segment["blocks"]
        if block["state"] != "inactive" and block["address"] not in own
    ]
