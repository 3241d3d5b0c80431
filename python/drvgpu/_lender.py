"""Gives other processes the descriptors of pooled pages, which have no CUDA IPC handle."""

import contextlib
import hmac
import os
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import arbitrary_address  # type: ignore[attr-defined]
from typing import NamedTuple

Pages = list[tuple[int, int]]  # each size, with its descriptor
Export = Callable[[int, int, int], tuple[int, Pages]]
"""From a device, an address and a size to the pages, and the address's offset in them."""

_PATIENCE_S = 30
_REQUEST = struct.Struct("32s3Q")  # the key, and Export's arguments
_ANSWER = struct.Struct("?2Q")  # whether it succeeded, the offset, and the count of pages
_SIZE = struct.Struct("Q")
_LONGEST_MESSAGE = 4096


class Lender(NamedTuple):
    address: str
    key: bytes


def _lend(connection: socket.socket, key: bytes, export: Export) -> None:
    # A receiver that fails or stalls gets its own error.
    with connection, contextlib.suppress(OSError, struct.error), contextlib.ExitStack() as stack:
        connection.settimeout(_PATIENCE_S)
        given, *block = _REQUEST.unpack(connection.recv(_REQUEST.size))
        if not hmac.compare_digest(given, key):
            return
        try:
            offset, pages = export(*block)
        except Exception as error:  # The receiver raises it.
            reason = f"{type(error).__name__}: {error}".encode(errors="replace")
            connection.send((_ANSWER.pack(False, 0, 0) + reason)[:_LONGEST_MESSAGE])
            return
        for _, descriptor in pages:
            stack.callback(os.close, descriptor)
        connection.send(_ANSWER.pack(True, offset, len(pages)))
        for size, descriptor in pages:
            socket.send_fds(connection, [_SIZE.pack(size)], [descriptor])


def _accept(listener: socket.socket, key: bytes, export: Export) -> None:
    arguments = (listener.accept()[0], key, export)
    try:
        threading.Thread(target=_lend, args=arguments, daemon=True).start()
    except RuntimeError:  # Python may start no thread while it waits for its children at the exit.
        _lend(*arguments)


def _serve(listener: socket.socket, key: bytes, export: Export) -> None:
    while True:
        try:
            _accept(listener, key, export)
        except (OSError, MemoryError):
            time.sleep(0.05)  # until there are descriptors and memory again


def start(export: Export) -> Lender:
    """Serves each receiver on a thread of its own, until the process ends."""
    lender = Lender(arbitrary_address("AF_UNIX"), os.urandom(32))
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.setblocking(True)
    listener.bind(lender.address)
    listener.listen(socket.SOMAXCONN)
    arguments = (listener, lender.key, export)
    threading.Thread(target=_serve, args=arguments, name="drvgpu-lender", daemon=True).start()
    return lender


@contextlib.contextmanager
def borrow(lender: Lender, device: int, address: int, size: int) -> Iterator[tuple[int, Pages]]:
    """What the lender's Export gives. The descriptors are closed afterwards."""
    with contextlib.ExitStack() as stack:
        sender = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        sender.settimeout(10 * _PATIENCE_S)
        pages = []
        try:
            sender.connect(lender.address)
            sender.send(_REQUEST.pack(lender.key, device, address, size))
            answer = sender.recv(_LONGEST_MESSAGE)
            succeeded, offset, count = _ANSWER.unpack_from(answer)
            for _ in range(count):
                part, descriptors, *_ = socket.recv_fds(sender, _SIZE.size, 1)
                if not descriptors:
                    raise OSError("no descriptor came, or this process has too many open")
                stack.callback(os.close, descriptors[0])
                pages.append((_SIZE.unpack(part)[0], descriptors[0]))
        except (OSError, struct.error) as error:
            raise RuntimeError(f"the tensor's sender does not answer: {error}") from error
        if not succeeded:
            reason = answer[_ANSWER.size :].decode(errors="replace")
            raise RuntimeError(f"the sender cannot share the tensor: {reason}")
        yield offset, pages
