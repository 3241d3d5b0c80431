"""PyOpenCL's arrays on DrvGPU's pool."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import pyopencl as cl
import pyopencl.array

import drvgpu
from drvgpu import _core

_lock = threading.RLock()


class _Context:
    """The pool of one context and device, and the queues there that we have seen."""

    known: weakref.WeakValueDictionary[tuple[int, int], "_Context"] = weakref.WeakValueDictionary()

    def __init__(self, context: Any, device: Any) -> None:
        own = cl.CommandQueue(context, device)
        self.gpu = drvgpu.Device(_core.adopt_opencl(context.int_ptr, device.int_ptr, own.int_ptr))
        self.idle = self.gpu.stream()
        self.group = _core.StreamGroup()
        self.queues: weakref.WeakValueDictionary[int, _Queue] = weakref.WeakValueDictionary()
        # A single in-order queue may reuse a block that is still busy. No other may.
        self.has_one_order = True


class _Queue:
    def __init__(self, context: _Context, queue: Any) -> None:
        self.context = context
        self.stream = context.gpu.borrow_stream(queue.int_ptr)
        alone = context.group.add(self.stream) == 1
        in_order = not queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        had_one_order, context.has_one_order = context.has_one_order, alone and in_order
        if had_one_order and not alone:
            context.gpu.synchronize()


def _find(queue: Any) -> _Queue:
    """What we keep for a queue, for as long as PyOpenCL's object or an Allocator lives."""
    found: _Queue | None = getattr(queue, "_drvgpu", None)
    if found is not None:
        return found
    with _lock:
        key = (queue.context.int_ptr, queue.device.int_ptr)
        context = _Context.known.get(key) or _Context(queue.context, queue.device)
        found = context.queues.get(queue.int_ptr) or _Queue(context, queue)
        _Context.known[key] = context
        queue._drvgpu = context.queues[queue.int_ptr] = found
    return found


@functools.cache
def _make_parts_keep_their_buffers() -> None:
    """A mapping or a sub-buffer retains only the cl_mem, which the pool would hand out again."""

    def keeping(call: Callable[..., Any], position: int, holder: Callable[[Any], Any]) -> Any:
        @functools.wraps(call)
        def kept(*arguments: Any, **options: Any) -> Any:
            result = call(*arguments, **options)
            whole = arguments[position] if len(arguments) > position else options["buf"]
            holder(result)._drvgpu = getattr(whole, "_drvgpu", None)
            return result

        return kept

    cl.enqueue_map_buffer = keeping(cl.enqueue_map_buffer, 1, lambda result: result[0].base)
    for name in ("get_sub_region", "__getitem__"):
        setattr(cl.Buffer, name, keeping(getattr(cl.Buffer, name), 0, lambda part: part))


class Allocator:
    """For the `allocator` argument of pyopencl.array. Those of one context and device share a pool.

    A buffer is reused after the work on each queue there that has an Allocator.
    """

    def __init__(self, queue: Any) -> None:
        if not isinstance(queue, cl.CommandQueue):
            raise TypeError("an Allocator needs a pyopencl.CommandQueue")
        self._queue = _find(queue)
        _make_parts_keep_their_buffers()

    @property
    def device(self) -> drvgpu.Device:
        """For the pool's statistics and budget."""
        return self._queue.context.gpu

    def __call__(self, size: int) -> Any:
        """A pyopencl.Buffer of at least `size` bytes; None for 0, as from PyOpenCL's allocators."""
        if size < 0:
            raise ValueError(f"cannot allocate {size} bytes")
        if size == 0:
            return None
        context = self._queue.context
        stream = self._queue.stream if context.has_one_order else context.idle
        try:
            block = _core.GroupBlock(context.gpu._manager, size, stream, context.group)
        except MemoryError as error:
            code = cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE
            raise cl.MemoryError(cl._cl._ErrorRecord("drvgpu", code, str(error))) from None
        if stream is context.idle:
            stream.synchronize()
        buffer = cl.Buffer.from_int_ptr(block.ptr)
        buffer._drvgpu = (block, context)
        return buffer


def _watch_queue(call: Callable[..., Any], position: int) -> Callable[..., Any]:
    @functools.wraps(call)
    def watched(*arguments: Any, **options: Any) -> Any:
        queue = arguments[position] if len(arguments) > position else options.get("queue")
        if isinstance(queue, cl.CommandQueue):
            _find(queue)
        return call(*arguments, **options)

    return watched


@functools.cache
def install() -> None:
    """Gives an Allocator to each array that has a queue and none, and watches for other queues."""
    plain_init = pyopencl.array.Array.__init__

    @functools.wraps(plain_init)
    def init(
        self: Any,
        cq: Any,
        shape: Any,
        dtype: Any,
        order: str = "C",
        allocator: Any = None,
        *arguments: Any,
        **options: Any,
    ) -> None:
        queue = cq if isinstance(cq, cl.CommandQueue) else options.get("_queue")
        if allocator is None and queue is not None:
            allocator = Allocator(queue)
        plain_init(self, cq, shape, dtype, order, allocator, *arguments, **options)

    pyopencl.array.Array.__init__ = init
    cl.Kernel.__call__ = _watch_queue(cl.Kernel.__call__, 1)
    for name in dir(cl):
        if name.startswith("enqueue_"):
            setattr(cl, name, _watch_queue(getattr(cl, name), 0))
