import collections
import pickle
import sys
import threading

import ml_dtypes
import numpy as np
import pytest

import drvgpu

GRID = np.arange(120, dtype=np.int32).reshape(4, 5, 6)
SOURCES = {
    "contiguous": GRID,
    "transposed": GRID.T,
    "stepped": GRID[::2, 1:, ::3],
    "reversed": GRID[::-1, :, ::-1],
    "one column": GRID[:, 0, 0],
    "broadcast": np.broadcast_to(np.float32(3), (3, 4)),
    "scalar": np.array(2.5),
    "empty": np.empty((0,), np.float32),
    "empty inside": GRID[:, 3:3],
    "big-endian": GRID.astype(">i2"),
    "bool": GRID % 3 == 0,
    "complex": GRID * (1 + 2j),
    "records": np.array([(1, 2.0), (3, 4.0)], [("a", "i1"), ("b", "f8")]),
    "dates": np.array(["2020-01-02", "1999-12-31"], "datetime64[D]"),
    "staged": np.arange(3 << 20, dtype=np.int64)[::2],
}


@pytest.mark.parametrize("memory", ["device", "host", "shared"])
@pytest.mark.parametrize("name", SOURCES)
def test_an_array_of_any_layout_comes_back_the_same(gpu, name, memory):
    source = SOURCES[name]
    array = gpu.array(source, memory=memory)
    assert (array.shape, array.dtype, array.nbytes) == (source.shape, source.dtype, source.nbytes)
    assert (array.ndim, array.size, array.memory) == (source.ndim, source.size, memory)
    np.testing.assert_array_equal(array.numpy(), source, strict=True)
    np.testing.assert_array_equal(np.asarray(array), source, strict=True)


def test_lists_and_other_arrays_are_sources_too(gpu, cpu):
    first = cpu.array([[1, 2], [3, 4]], "float32")
    assert gpu.array(first).numpy().tolist() == [[1, 2], [3, 4]]
    assert gpu.array(first, np.int8).numpy().dtype == np.int8
    assert gpu.empty(3).dtype == np.float64
    assert gpu.empty(np.array([2, 3]), "f2", "pinned").memory == "shared"


def test_zeros_are_zero_in_memory_that_was_used(gpu):
    gpu.array(np.full(1000, 7.0))
    assert not gpu.zeros(1000).numpy().any()


def test_the_buffer_of_host_visible_memory_is_the_memory_itself_and_keeps_it(gpu):
    array = gpu.zeros((2, 3), "float32", memory="shared")
    view = memoryview(array)
    assert (view.shape, view.format, view.readonly) == ((2, 3), "f", False)
    view[1, 2] = 5
    assert array.numpy()[1, 2] == 5
    del array
    assert gpu.statistics()["live_bytes"] == 24
    assert view.tolist() == [[0, 0, 0], [0, 0, 5]]
    del view
    assert gpu.statistics()["live_bytes"] == 0


def test_device_memory_has_no_buffer(gpu):
    array = gpu.zeros(4)
    with pytest.raises(BufferError, match="numpy"):
        memoryview(array)
    with pytest.raises(ValueError, match="copy"):
        array.__array__(copy=False)
    assert hasattr(array, "__cuda_array_interface__") == (gpu.backend == "cuda")


def test_a_view_shares_the_bytes(gpu):
    array = gpu.zeros((2, 2), "u2")
    array.view("u1").copy_from(np.ones(8, "u1"))
    assert array.view(shape=(4, 1)).numpy().tolist() == [[257]] * 4
    with pytest.raises(ValueError, match="8 bytes"):
        array.view("u2", 3)


def test_copies_on_a_stream_keep_their_order(gpu):
    stream = gpu.stream(timing=True)
    values = np.arange(1 << 20, dtype=np.int32)
    start = stream.record()
    on_device = gpu.array(gpu.array(values, memory="pinned"), stream=stream)
    back = gpu.empty(values.shape, values.dtype, "pinned")
    back.copy_from(on_device, stream)
    del on_device
    done = stream.record()
    np.testing.assert_array_equal(np.asarray(back), values)
    assert done.seconds_since(start) > 0
    assert done.is_ready()


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((-1,), ValueError, "negative"),
        (((1,) * 100,), ValueError, "extents"),
        (((1 << 40, 1 << 40),), ValueError, "too large"),
        (((0, 1 << 70),), ValueError, "too large"),
        ((1 << 50,), MemoryError, "out of memory"),
        ((2.5,), TypeError, "integer"),
        ((1, object), TypeError, "object"),
        ((1, "f4", "attic"), ValueError, "attic"),
    ],
)
def test_a_wrong_request_raises_pythons_own_error(gpu, arguments, error, words):
    with pytest.raises(error, match=words):
        gpu.empty(*arguments)
    assert gpu.statistics()["live_count"] == 0


def test_a_wrong_copy_changes_nothing(gpu):
    array = gpu.array([1, 2, 3], "i4")
    for source in (np.zeros(4, "i4"), np.zeros(3, "f4"), gpu.zeros(2, "i4")):
        with pytest.raises(ValueError, match="cannot copy"):
            array.copy_from(source)
    with pytest.raises(TypeError, match="pickled"):
        pickle.dumps(array)
    assert array.numpy().tolist() == [1, 2, 3]


def test_another_thread_runs_during_a_copy(cpu):
    source = np.ones(64 << 20, np.uint8)
    array = cpu.empty(source.shape, source.dtype)
    go, copying, seen = threading.Event(), False, []
    watcher = threading.Thread(target=lambda: (go.wait(), seen.append(copying)))
    watcher.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # The GIL now passes only where it is released.
    try:
        copying = True
        go.set()
        for _ in range(20):
            array.copy_from(source)
        copying = False
    finally:
        sys.setswitchinterval(interval)
    watcher.join()
    assert seen == [True]


def test_records_come_from_tuples_and_an_array_has_a_length_but_no_truth(cpu):
    array = cpu.array([(1, 2.5)], [("a", "i4"), ("b", "f8")])
    assert (array.numpy().tolist(), len(array)) == ([(1, 2.5)], 1)
    with pytest.raises(TypeError, match="truth"):
        bool(array)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e5m2fnuz"])
@pytest.mark.parametrize("memory", ["device", "shared"])
def test_the_small_floats_are_numbers(gpu, name, memory):
    array = gpu.array([1, -2], getattr(drvgpu, name), memory)
    assert array.dtype == gpu.empty(1, name).dtype == getattr(ml_dtypes, name)
    assert gpu.array(array, np.float32).numpy().tolist() == [1, -2]
    assert np.asarray(array, np.float32).tolist() == [1, -2]
    assert np.asarray(array).astype(np.float32).tolist() == [1, -2]


def test_a_mask_is_refused_on_every_way_in(cpu):
    masked = np.ma.array([1, 2, 3], mask=[False, True, False])
    array = cpu.zeros(3, masked.dtype)
    for way in (cpu.array, cpu.from_dlpack, array.copy_from):
        with pytest.raises(TypeError, match="mask"):
            way(masked)
    variable = type("Variable", (), {"__array__": lambda *_, **__: masked})()
    for holder in (
        [masked],
        [[1, np.ma.masked]],
        collections.deque([masked]),
        variable,
        [variable],
    ):
        with pytest.raises(TypeError, match="mask"):
            cpu.array(holder, "f4")
    assert not array.numpy().any()
    endless = []
    endless.append(endless)
    with pytest.raises(ValueError, match="dimensions"):
        cpu.array(endless)


def test_a_conversion_is_refused_where_no_copy_is_allowed(cpu):
    array = cpu.zeros(3, "i4", "shared")
    assert np.shares_memory(array.__array__("i4", copy=False), array)
    with pytest.raises(ValueError, match="only in a copy"):
        array.__array__("f4", copy=False)
