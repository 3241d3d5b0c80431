import errno
import gc
import importlib.resources
import multiprocessing
import socket
import subprocess
import sys

import numpy as np
import pytest

import drvgpu

MIB = 1 << 20


def test_importing_needs_only_numpy_and_opens_no_driver(python):
    python("""
        import sys
        import drvgpu
        assert not {"torch", "cupy", "numba", "pyopencl"} & set(sys.modules)
        maps = open("/proc/self/maps").read()
        assert "libOpenCL" not in maps and "libcuda" not in maps
        assert drvgpu.BACKENDS[-1] == "cpu"
    """)
    files = importlib.resources.files("drvgpu")
    assert (files / "py.typed").is_file() and (files / "_core.pyi").is_file()


def test_a_device_is_opened_once(gpu, monkeypatch):
    monkeypatch.setenv("DRVGPU_BACKEND", gpu.backend)
    assert drvgpu.open() is drvgpu.open(gpu.backend.upper(), 0) is gpu
    assert gpu.name in repr(gpu)
    with pytest.raises(ValueError, match="99"):
        drvgpu.open(gpu.backend, 99)
    with pytest.raises(ValueError, match="voodoo"):
        drvgpu.open("voodoo")


def test_statistics_count_by_type_and_by_tag(gpu):
    with drvgpu.tag("outer"):
        first = gpu.empty(100, "u1")
        with drvgpu.tag('in"ner'):
            second = gpu.empty(30, "u1", "shared")
    gpu.empty(1000, "u1")
    figures = gpu.statistics()
    assert figures["live_bytes"] == first.nbytes + second.nbytes
    assert (figures["peak_bytes"], figures["types"]["Shared"]["live_bytes"]) == (1130, 30)
    assert [(t["tag"], t["live_bytes"]) for t in figures["tags"]] == [
        ("outer", 100),
        ('in"ner', 30),
    ]
    assert "outer" in gpu.report()
    gpu.reset_statistics()
    assert gpu.statistics()["peak_bytes"] == 130


def test_a_budget_refuses_and_the_device_goes_on(gpu):
    gpu.set_budget("16M")
    assert gpu.budget() == 16 * MIB
    kept = gpu.empty(12 * MIB, "u1")
    assert gpu.available() <= 4 * MIB
    with pytest.raises(MemoryError, match="budget 16 MiB"):
        gpu.empty(8 * MIB, "u1")
    del kept
    gpu.empty(8 * MIB, "u1")
    assert gpu.trim() >= 8 * MIB
    for size in (-1, "lots"):
        with pytest.raises(ValueError, match=str(size)):
            gpu.set_budget(size)


@pytest.mark.parametrize(("mode", "after"), [("keep", 7), ("discard", 0), ("on_host", 7)])
def test_a_pool_leaves_the_device_and_comes_back_at_the_same_address(paged, mode, after):
    pool = paged.pool("model")
    weights = pool.array(np.full(8 * MIB, 7, "u1"))
    address = weights.pointer()
    pool.suspend(mode)
    assert (pool.suspended, pool.statistics()["reserved_bytes"]) == (mode, 0)
    if mode != "on_host":
        with pytest.raises(ValueError, match="suspended"):
            weights.numpy()
    pool.resume()
    assert (pool.suspended, weights.pointer()) == (None, address)
    del pool
    assert (weights.numpy() == after).all()


def test_a_borrowed_stream_keeps_its_owner(gpu):
    class Foreign:
        own = gpu.stream()

        def __cuda_stream__(self):
            return 0, self.own.handle

    foreign = Foreign()
    references = sys.getrefcount(foreign)
    stream = gpu.borrow_stream(foreign)
    assert (stream.handle, sys.getrefcount(foreign)) == (foreign.own.handle, references + 1)
    assert gpu.zeros(3, stream=stream).numpy().tolist() == [0, 0, 0]
    del stream
    gc.collect()
    assert sys.getrefcount(foreign) == references


RECEIVER = """
import socket, sys, drvgpu
gpu = drvgpu.open(sys.argv[1])
link = socket.socket(fileno=0)
array, written = gpu.receive(link, "i4", (2, 2)), gpu.receive_event(link)
array.copy_from(array.numpy() * 2)
written.record()
link.send(b"!")
link.recv(1)
"""


def test_another_process_writes_to_a_shareable_array(paged):
    array = paged.array([[1, 2], [3, 4]], "i4", shareable=True)
    written = paged.shared_event()
    ours, theirs = socket.socketpair()
    with (
        subprocess.Popen([sys.executable, "-c", RECEIVER, paged.backend], stdin=theirs) as child,
        ours,
    ):
        theirs.close()
        array.send(ours)
        written.send(ours)
        assert ours.recv(1) == b"!"
        written.wait()
        assert array.numpy().tolist() == [[2, 4], [6, 8]]
    assert child.returncode == 0


def test_sharing_fails_with_pythons_own_errors(paged):
    ours, theirs = socket.socketpair()
    with ours:
        ours.settimeout(0.01)
        with pytest.raises(TimeoutError):
            paged.receive(ours)
        with pytest.raises(ValueError, match="Shareable"):
            paged.zeros(1).send(ours)
        theirs.close()
        with pytest.raises(OSError) as failure:
            paged.zeros(1, shareable=True).send(ours)
    assert failure.value.errno == errno.EPIPE


def test_everything_may_be_left_to_the_exit(gpu, python):
    result = python(
        """
        import atexit, sys, threading
        import numpy as np
        import drvgpu
        gpu = drvgpu.open(sys.argv[1])
        stream, pool = gpu.stream(), gpu.pool()
        kept = [pool.zeros(1 << 20, stream=stream), gpu.zeros(9).__dlpack__(), stream.record()]
        kept += [np.from_dlpack(gpu.zeros(9, memory="shared")), gpu.from_dlpack(np.ones(3)), kept]
        scope = drvgpu.tag("never ended")
        scope.__enter__()
        atexit.register(lambda: print(gpu.array([4, 2]).numpy()))
        """,
        gpu.backend,
    )
    assert result.stdout == "[4 2]\n"


def test_a_forked_child_is_refused_and_harms_nothing(gpu, python):
    python(
        """
        import os, sys, warnings
        import drvgpu
        warnings.simplefilter("ignore", DeprecationWarning)
        gpu = drvgpu.open(sys.argv[1])
        stream, pool = gpu.stream(), gpu.pool()
        array, pinned = pool.array([1, 2, 3], stream=stream), gpu.zeros(1 << 20, memory="shared")
        calls = [array.numpy, array.wait, array.pointer, array.__dlpack__, pinned.__array__,
                 gpu.statistics, gpu.trim, gpu.stream, gpu.pool, pool.suspend, stream.synchronize,
                 lambda: gpu.zeros(1), lambda: drvgpu.open(sys.argv[1]).empty(1)]
        if (child := os.fork()) == 0:
            for call in calls:
                try:
                    call()
                except drvgpu.DeviceError as error:
                    assert "forked" in str(error)
                else:
                    sys.exit(f"{call} was not refused")
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0
        assert array.numpy().tolist() == [1, 2, 3]
        """,
        gpu.backend,
    )


def test_daemon_threads_may_be_in_our_calls_at_the_exit(gpu, python):
    python(
        """
        import sys, threading, time
        import drvgpu
        gpu = drvgpu.open(sys.argv[1])

        def repeat(call):
            while True:
                call()

        for call in (gpu.zeros(9).wait, gpu.zeros(9).numpy, lambda: gpu.empty(9)):
            threading.Thread(target=repeat, args=(call,), daemon=True).start()
        time.sleep(0.1)
        """,
        gpu.backend,
    )


def test_a_plain_suspend_leaves_arrays_readable(paged):
    pool = paged.pool()
    array = pool.array(np.arange(1000))
    pool.suspend()
    assert pool.suspended == "on_host"
    assert (array.numpy() == np.arange(1000)).all()


def test_a_suspended_array_is_not_exported(paged):
    pool = paged.pool()
    array = pool.zeros(1 << 20)
    pool.suspend("keep")
    with pytest.raises(ValueError, match="suspended"):
        array.__dlpack__(stream=-1)


def test_a_pipe_of_multiprocessing_carries_an_array(paged):
    ours, theirs = multiprocessing.Pipe()
    paged.array([4, 2], np.uint8, shareable=True).send(ours)
    assert paged.receive(theirs).numpy().tolist() == [4, 2]
