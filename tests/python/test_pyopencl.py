import gc
import os

import numpy as np
import pytest

import drvgpu

cl = pytest.importorskip("pyopencl")
arrays = pytest.importorskip("pyopencl.array")
MIB = 1 << 20


@pytest.fixture(scope="module")
def device():
    try:
        found = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.Error:
        found = []
    if not found and "opencl" not in os.environ.get("DRVGPU_TEST_REQUIRE", ""):
        pytest.skip("there is no OpenCL device")
    return max(found, key=lambda device: bool(device.type & cl.device_type.GPU))


@pytest.fixture
def context(device):
    return cl.Context([device])


def test_arithmetic_reuses_the_pools_buffers(context):
    queue = cl.CommandQueue(context)
    allocator = drvgpu.pyopencl.Allocator(queue)
    array = arrays.to_device(queue, np.arange(1000, dtype=np.float32), allocator=allocator)
    for _ in range(50):
        array = array + 1
    assert array.get().sum() == 999 * 500 + 50_000
    figures = allocator.device.statistics()
    assert figures["live_bytes"] == 4000
    assert figures["cache_hits"] >= 48
    assert drvgpu.pyopencl.Allocator(cl.CommandQueue(context)).device is allocator.device
    assert arrays.zeros(queue, 0, np.float32, allocator=allocator).get().size == 0


def test_exhaustion_is_pyopencls_error(context):
    queue = cl.CommandQueue(context)
    allocator = drvgpu.pyopencl.Allocator(queue)
    allocator.device.set_budget(8 * MIB)
    with pytest.raises(cl.MemoryError, match="budget 8 MiB") as failure:
        arrays.empty(queue, 9 * MIB, np.uint8, allocator=allocator)
    assert failure.value.what.is_out_of_memory()
    assert allocator(MIB).size >= MIB
    with pytest.raises(TypeError, match="CommandQueue"):
        drvgpu.pyopencl.Allocator(context)


@pytest.mark.parametrize("busy", [0, 1])
def test_a_buffer_that_a_queue_has_yet_to_read_is_not_given_out(context, busy):
    queues = [cl.CommandQueue(context), cl.CommandQueue(context)]
    allocators = [drvgpu.pyopencl.Allocator(queue) for queue in queues]
    source = arrays.to_device(queues[0], np.full(1000, 7, np.int32), allocator=allocators[0])
    copy = arrays.empty_like(source)
    gate = cl.UserEvent(context)
    try:
        cl.enqueue_copy(queues[busy], copy.data, source.data, byte_count=4000, wait_for=[gate])
        handle = source.data.int_ptr
        del source
        assert handle not in [allocator(4000).int_ptr for allocator in allocators]
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    assert (copy.get(queues[busy]) == 7).all()


def test_a_buffer_may_outlive_its_allocator_and_queue(context):
    queue = cl.CommandQueue(context)
    buffer = drvgpu.pyopencl.Allocator(queue)(16)
    cl.enqueue_copy(queue, buffer, np.arange(4, dtype=np.int32))
    del queue
    gc.collect()
    values = np.empty(4, np.int32)
    cl.enqueue_copy(cl.CommandQueue(context), values, buffer)
    assert values.tolist() == [0, 1, 2, 3]


def test_run_gives_the_pool_to_an_unmodified_program(device, python):
    result = python(
        """
        import numpy as np, pyopencl as cl, pyopencl.array as arrays
        context = cl.create_some_context(interactive=False)
        queue, other = cl.CommandQueue(context), cl.CommandQueue(context)
        doubled = arrays.to_device(queue, np.arange(4, dtype=np.int32)) * 2
        print(doubled.get(), doubled.allocator.device.statistics()["live_bytes"])

        copy, gate = arrays.empty_like(doubled), cl.UserEvent(context)
        queue.finish()
        cl.enqueue_copy(other, copy.data, doubled.data, byte_count=16, wait_for=[gate])
        del doubled
        arrays.to_device(queue, np.zeros(4, np.int32))
        gate.set_status(cl.command_execution_status.COMPLETE)
        print(copy.get(other))
        """,
        before=["-m", "drvgpu", "run"],
        quiet=False,
    )
    assert result.stdout == "[0 2 4 6] 16\n[0 2 4 6]\n"


def test_run_installs_the_pool_when_our_module_is_imported_first(device, python):
    python(
        """
        import drvgpu.pyopencl, pyopencl as cl
        queue = cl.CommandQueue(cl.create_some_context(interactive=False))
        assert isinstance(cl.array.zeros(queue, 4, "i4").allocator, drvgpu.pyopencl.Allocator)
        """,
        before=["-m", "drvgpu", "run"],
        quiet=False,
    )


def test_a_mapping_or_a_sub_buffer_keeps_its_block(context):
    queue = cl.CommandQueue(context)
    allocator, values = drvgpu.pyopencl.Allocator(queue), np.arange(4096, dtype=np.int32)
    mapped = cl.array.to_device(queue, values, allocator).map_to_host()
    part = cl.array.to_device(queue, values, allocator).base_data[0:4096]
    later = [cl.array.zeros(queue, 4096, np.int32, allocator=allocator) for _ in range(2)]
    read = np.empty(1024, np.int32)
    cl.enqueue_copy(queue, read, part)
    assert (mapped == values).all() and (read == values[:1024]).all()
    del mapped, part, later
    assert allocator.device.statistics()["live_bytes"] == 0
