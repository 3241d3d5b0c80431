"""Turns a memory snapshot of PyTorch into a trace (docs/trace-format.md). It needs no PyTorch."""

import csv
import itertools
import os
import pickle
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TextIO, TypeVar

_T = TypeVar("_T")

_LARGEST_FILE = 4 << 30
_EARLIER = "(before the recording)"
_SEGMENT_SIGNS = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}


class SnapshotError(Exception):
    """The file is not a snapshot that can be read."""


class _Block(NamedTuple):
    address: int
    size: int
    stream: int
    tag: str
    pool: str


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise SnapshotError(f"it names the class {f'{module}.{name}'[:80]!r}, and so is not loaded")


def is_pickle(path: str) -> bool:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return file.read(1) == pickle.PROTO


def _load(path: str) -> object:
    size = os.path.getsize(path)
    if size > _LARGEST_FILE:
        raise SnapshotError("it is larger than the limit of 4 GiB")
    # A damaged length or index in a few bytes of pickle can ask for any amount of memory.
    limits = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    room = used + (256 << 20) + 64 * size
    if limits[0] == resource.RLIM_INFINITY or room < limits[0]:
        resource.setrlimit(resource.RLIMIT_AS, (room, limits[1]))
    try:
        with open(path, "rb") as file:
            return _PlainData(file).load()
    except SnapshotError:
        raise
    except Exception as error:  # The pickle module does not say which it may raise.
        raise SnapshotError(f"the pickle is damaged or cut short: {error!r:.200}") from error
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def _get(record: object, key: str, kind: type[_T], default: _T | None = None) -> _T:
    value = record.get(key, default) if isinstance(record, dict) else None
    if not isinstance(value, kind) or (isinstance(value, int) and not 0 <= value < 1 << 64):
        raise SnapshotError(f"it is not a PyTorch memory snapshot: {key!r} is missing or wrong")
    return value


def _name_caller(record: object) -> str:
    """The innermost line of Python outside PyTorch, or else inside it."""
    chosen = None
    for frame in _get(record, "frames", list, [])[:256]:
        file = _get(frame, "filename", str, "")
        if file.endswith(".py") or file.startswith("<"):
            if "/torch/" not in file:
                chosen = frame
                break
            chosen = chosen or frame
    if chosen is None:
        return ""
    file = os.path.basename(_get(chosen, "filename", str)[-100:])
    name = f"{file}:{_get(chosen, 'line', int, 0)} {_get(chosen, 'name', str, '')[:100]}"
    return " ".join(name.split())


def _name_pool(record: dict[str, Any], key: str) -> str:
    numbers = record.get(key)
    if not isinstance(numbers, tuple | list) or len(numbers) != 2 or not any(numbers):
        return ""
    return "PyTorch pool " + ".".join(str(_get({key: each}, key, int)) for each in numbers)


def _read_block(event: dict[str, Any], tag: str) -> _Block:
    numbers = (_get(event, "addr", int), _get(event, "size", int), _get(event, "stream", int, 0))
    return _Block(*numbers, tag, _name_pool(event, "pool_id"))


def _list_active(segments: list[Any]) -> Iterator[_Block]:
    seen = set()
    for segment in segments:
        address = _get(segment, "address", int)
        for block in _get(segment, "blocks", list):
            address, size = _get(block, "address", int, address), _get(block, "size", int)
            if address in seen:
                raise SnapshotError(f"two blocks of its segments are at {address:#x}")
            seen.add(address)
            if _get(block, "state", str) != "inactive":
                yield _Block(
                    address,
                    _get(block, "requested_size", int, size),
                    _get(segment, "stream", int, 0),
                    _name_caller(block) or _EARLIER,
                    _name_pool(segment, "segment_pool_id"),
                )
            address += size


class _Recording:
    """One device's history. The segments are those at its end, so its start is worked out."""

    def __init__(self, events: list[Any], segments: list[Any]) -> None:
        self.events = events
        self.actions = [_get(event, "action", str) for event in events]
        # Memory that another stream still uses is free only when that has completed.
        self.free = next(
            (name for name in ("free_completed", "free") if name in self.actions), "free_requested"
        )
        self.earlier: list[_Block] = []
        last_action: dict[int, str] = {}
        changes = [0]
        for action, event in zip(self.actions, events, strict=True):
            sign = _SEGMENT_SIGNS.get(action)
            changes.append(sign * _get(event, "size", int) if sign else 0)
            if action in ("alloc", self.free):
                if _get(event, "addr", int) not in last_action and action != "alloc":
                    self.earlier.append(_read_block(event, _EARLIER))
                last_action[event["addr"]] = action
        self.earlier_frees = len(self.earlier)
        active = list(_list_active(segments))
        self.earlier += (block for block in active if block.address not in last_action)
        self.later = sum(last_action.get(block.address) == "free_completed" for block in active)
        self.has_private_pools = any(_name_pool(each, "segment_pool_id") for each in segments)

        sums = list(itertools.accumulate(changes))
        final = sum(_get(segment, "total_size", int) for segment in segments)
        first = max(final - sums[-1], -min(sums))
        self.reserved = [first + change for change in sums]

    def list_warnings(self) -> Iterator[str]:
        if not self.events:
            yield "it has no history: call torch.cuda.memory._record_memory_history() first"
        elif self.earlier:
            yield (
                f"{len(self.earlier)} blocks are from before the recording began, and it frees "
                f"{self.earlier_frees} of them; they are placed at its start"
            )
        if self.later:
            yield f"left out {self.later} live blocks that were allocated after its history ends"
        if self.has_private_pools:
            yield "our figure has all blocks in one pool, while PyTorch kept private pools apart"

    def list_rows(self) -> Iterator[tuple[str | int, ...]]:
        known = any(self.reserved)

        def row(op: str, block: _Block, event: object, reserved: int) -> tuple[str | int, ...]:
            time = 1000 * _get(event, "time_us", int, 0)
            timed = time != 0 or not self.events
            return (op, *block, time if timed else "", reserved if known else "")

        live = {block.address: block for block in self.earlier}
        for block in self.earlier:
            yield row("alloc", block, self.events[0] if self.events else {}, self.reserved[0])
        for number, (action, event) in enumerate(zip(self.actions, self.events, strict=True), 1):
            if action not in ("alloc", self.free):
                continue
            address = _get(event, "addr", int)
            if (address in live) == (action == "alloc"):
                fault = "allocated while it is live" if address in live else "freed a second time"
                raise SnapshotError(f"entry {number}: {address:#x} is {fault}")
            if action == "alloc":
                live[address] = _read_block(event, _name_caller(event))
                yield row("alloc", live[address], event, self.reserved[number])
            else:
                block = live.pop(address)._replace(tag="", pool="")
                yield row("free", block, event, self.reserved[number])


def _describe_failures(device: int, events: list[Any]) -> str:
    """Empty if the device never ran out of memory."""
    failures = [event for event in events if _get(event, "action", str) == "oom"]
    if not failures:
        return ""
    last = failures[-1]
    size, free = (_get(last, key, int, 0) / 2**20 for key in ("size", "device_free"))
    caller = _name_caller(last)
    return (
        f"device {device} ran out of memory: {caller or 'the program'} asked for {size:,.1f} MiB "
        f"with {free:,.1f} MiB free; "
        f"the figures leave out {len(failures)} allocations that had failed"
    )


def write_trace(path: str, device: int | None, output: TextIO) -> None:
    """With no `device`, it takes one that ran out of memory, or else the longest history."""
    snapshot = _load(path)
    if isinstance(snapshot, list):  # what torch.cuda.memory_snapshot() gives
        snapshot = {"segments": snapshot}
    segments: dict[int, list[Any]] = {}
    for segment in _get(snapshot, "segments", list):
        segments.setdefault(_get(segment, "device", int, 0), []).append(segment)
    traces = dict(enumerate(_get(snapshot, "device_traces", list, [])))
    if not all(isinstance(events, list) for events in traces.values()):
        raise SnapshotError("it is not a PyTorch memory snapshot: 'device_traces' is wrong")
    used = sorted({index for index, events in traces.items() if events} | segments.keys())
    if device is not None and device not in used:
        raise SnapshotError(f"it has nothing of device {device}, only of {used[:16]}")
    failures = {index: _describe_failures(index, events) for index, events in traces.items()}
    if device is None:
        device = max(used or [0], key=lambda at: (bool(failures.get(at)), len(traces.get(at, ()))))
    recording = _Recording(traces.get(device, []), segments.get(device, []))

    warnings = list(filter(None, [failures.pop(device, ""), *failures.values()]))[:16]
    warnings += recording.list_warnings()
    if len(used) > 1:
        warnings.append(f"this is device {device} of {used[:16]}; --recorded-device chooses")
    output.writelines(["# allocator: PyTorch\n", *(f"# warning: {text}\n" for text in warnings)])
    output.write("op,id,bytes,stream,tag,pool,time_ns,reserved_bytes\n")
    csv.writer(output, lineterminator="\n").writerows(recording.list_rows())
