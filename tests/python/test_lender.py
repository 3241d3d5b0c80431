"""The thread that serves sent tensors. Any descriptor stands in for pages."""

import os
import socket

import pytest

from drvgpu import _lender


def export(device, address, size):
    if size == 0:
        raise MemoryError("no room")
    return address, [(device, os.open(os.devnull, os.O_RDONLY)) for _ in range(size)]


def borrow(lender, size):
    with _lender.borrow(lender, 5, 7, size) as (offset, pages):
        assert all(os.read(descriptor, 1) == b"" for _, descriptor in pages)
        return offset, [size for size, _ in pages]


def test_a_failure_a_stranger_or_a_stalled_receiver_holds_up_nobody_else():
    lender = _lender.start(export)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as stalled:
        stalled.connect(lender.address)
        with pytest.raises(RuntimeError, match="MemoryError: no room"):
            borrow(lender, 0)
        with pytest.raises(RuntimeError, match="does not answer"):
            borrow(lender._replace(key=bytes(32)), 1)
        assert borrow(lender, 400) == (7, [5] * 400)


def test_with_no_descriptor_left_it_rests_and_then_serves(python):
    python("""
        import os, resource, socket, time
        from drvgpu import _lender
        lender = _lender.start(lambda *_: (7, []))
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        waiting = [socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) for _ in range(3)]
        hoard = []
        try:
            while True:
                hoard.append(os.dup(0))
        except OSError:
            pass
        for receiver in waiting:
            receiver.connect(lender.address)
        start = time.process_time()
        time.sleep(0.5)
        assert time.process_time() - start < 0.25
        for descriptor in hoard:
            os.close(descriptor)
        with _lender.borrow(lender, 0, 0, 0) as answer:
            assert answer == (7, [])
    """)
