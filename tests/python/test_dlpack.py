import ctypes

import numpy as np
import pytest

import drvgpu


def read_header(capsule):
    """The major version and the flags of a versioned tensor."""
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    address = get(capsule, b"dltensor_versioned")
    return ctypes.c_uint32.from_address(address).value, ctypes.c_uint64.from_address(
        address + 24
    ).value


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i8", "f2", "f4", "f8", "c8"])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_numpy_takes_host_memory_without_a_copy_and_keeps_it(gpu, shape, dtype):
    array = gpu.zeros(shape, dtype, "shared")
    taken = np.from_dlpack(array)
    array.copy_from(np.ones(shape, dtype))
    del array
    np.testing.assert_array_equal(taken, np.ones(shape, dtype), strict=True)
    assert gpu.statistics()["live_bytes"] == taken.nbytes
    del taken
    assert gpu.statistics()["live_bytes"] == 0


def test_the_capsule_is_of_the_version_asked_for_and_frees_itself_if_unused(gpu):
    array = gpu.zeros(4)
    assert '"dltensor"' in repr(array.__dlpack__())
    assert '"dltensor"' in repr(array.__dlpack__(max_version=(0, 8)))
    assert read_header(capsule := array.__dlpack__(max_version=(2, 0))) == (1, 0)
    assert read_header(copied := array.__dlpack__(max_version=(1, 0), copy=True)) == (1, 2)
    del array
    assert gpu.statistics()["live_count"] == 2
    del capsule, copied
    assert gpu.statistics()["live_count"] == 0


def test_the_host_gets_a_copy_of_device_memory_if_it_asks(gpu):
    array = gpu.array([1, 2, 3], "i2")
    assert (
        array.__dlpack_device__() == {"cpu": (1, 0), "cuda": (2, 0), "opencl": (4, 0)}[gpu.backend]
    )
    assert np.from_dlpack(array, device="cpu", copy=True).tolist() == [1, 2, 3]
    with pytest.raises(BufferError, match="not on"):
        array.__dlpack__(dl_device=(10, 3))


def test_what_dlpack_cannot_say_is_refused(gpu):
    with pytest.raises(BufferError, match=">i2"):
        gpu.zeros(1, ">i2").__dlpack__()
    for stream in (0, -2):
        with pytest.raises(ValueError, match="no stream"):
            gpu.zeros(1).__dlpack__(stream=stream)


def test_an_array_goes_through_dlpack_to_its_own_device(gpu):
    array = gpu.array(np.arange(6, dtype="u2").view(drvgpu.bfloat16).reshape(2, 3))
    same = gpu.from_dlpack(array)
    assert (same.shape, same.dtype) == ((2, 3), drvgpu.bfloat16)
    assert same.numpy().view("u2").tolist() == [[0, 1, 2], [3, 4, 5]]


def test_a_numpy_array_comes_in_without_a_copy(gpu):
    values = np.arange(6.0).reshape(2, 3)
    array = gpu.from_dlpack(values)
    array.copy_from(values * 2)
    assert values[1, 2] == 10
    assert gpu.from_dlpack(values[:0]).shape == (0, 3)
    with pytest.raises(BufferError, match="contiguous"):
        gpu.from_dlpack(values.T)


def test_a_read_only_tensor_stays_so_on_every_way_out(gpu):
    values = np.array([7])
    values.flags.writeable = False
    array = gpu.from_dlpack(values)
    with pytest.raises(ValueError, match="read-only"):
        array.view().copy_from([8])
    with pytest.raises(BufferError, match="read-only"):
        array.__dlpack__()
    assert array.readonly and memoryview(array).readonly
    assert not np.asarray(array).flags.writeable and not np.from_dlpack(array).flags.writeable
    for view in (array.__array__(), memoryview(array).obj):
        with pytest.raises(ValueError, match="WRITEABLE"):
            view.setflags(write=True)
    assert np.from_dlpack(array, copy=True).flags.writeable
    assert array.numpy().tolist() == values.tolist() == [7]


def test_an_empty_tensor_is_in_the_memory_that_a_full_one_is_in(gpu):
    assert [gpu.from_dlpack(np.ones(size)).memory for size in (0, 1)] == ["host"] * 2
