"""Lets a rank ask another for state while that one does something else.

These are plain sockets and not gloo, whose receives cannot be called off and end with the first rank that dies.
Requests are JSON, and answers are read as tensors and plain data only.
"""

import contextlib
import io
import json
import os
import secrets
import selectors
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from fxplace.core import torch_compat
from fxplace.distributed import rendezvous
from fxplace.errors import PeerError

Address = tuple[str, int, str]
"""A host, a port, and a secret that only the ranks know."""
_LONGEST_REQUEST = 2**12
_POLL_SECONDS = 0.005
_PATIENCE_AT_EXIT = 2.0
_connections: dict[tuple[int, Address], socket.socket] = {}
"""By process too, since a fork must not speak on its parent's."""
_asking = threading.RLock()


class NotYet(Exception):
    """The answer will be there once this rank has caught up."""


class StateServer:
    def __init__(self, answer: Callable[..., Any], is_in_a_call: Callable[[], bool]) -> None:
        """`answer` runs on the server's thread. What it raises is raised on the rank that has asked."""
        host = rendezvous.own_address()
        self._listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self.address: Address = host, self._listener.getsockname()[1], secrets.token_hex(16)
        self.readers: dict[Address, float] = {}
        """The other ranks, with the seconds for which each may keep this one waiting."""
        self.has_seen_failure = False
        """Until then, a rank that is silent may only be busy, as in a long write that holds the GIL."""
        self._answer = answer
        self._is_in_a_call = is_in_a_call
        self._last_read = 0.0
        self._answering = threading.Lock()
        threading.Thread(target=self._serve, name="fxplace state server", daemon=True).start()
        # Unlike an `atexit` function, a thread also holds up the end of a `multiprocessing` child.
        threading.Thread(target=self._outlast_readers, name="fxplace exit", daemon=False).start()

    def _serve(self) -> None:
        selector = selectors.DefaultSelector()
        selector.register(self._listener, selectors.EVENT_READ)
        while True:
            for key, _ in selector.select():
                connection: Any = key.fileobj
                if connection is self._listener:
                    with contextlib.suppress(OSError):
                        selector.register(_prompt(connection.accept()[0]), selectors.EVENT_READ)
                    continue
                try:
                    self._reply(connection)
                except (OSError, ValueError, TypeError):
                    selector.unregister(connection)
                    connection.close()

    def _reply(self, connection: socket.socket) -> None:
        secret, *request = json.loads(connection.recv(_LONGEST_REQUEST))
        if not secrets.compare_digest(secret, self.address[2]):
            raise ValueError
        with self._answering:
            try:
                data = _packed("value", self._answer(*request) if request else self._activity())
            except NotYet:
                data = _packed("not yet", None)
            except Exception as error:
                data = _packed("error", str(error))
        connection.settimeout(max(self.readers.values(), default=_PATIENCE_AT_EXIT))
        connection.sendall(len(data).to_bytes(8))
        connection.sendall(data)
        self._last_read = time.monotonic() if request else self._last_read

    def _activity(self) -> str:
        return "done" if not threading.main_thread().is_alive() else "calling" if self._is_in_a_call() else "reading"

    def _outlast_readers(self) -> None:
        """Rank 0 may still be saving when the others reach the end of the script."""
        threading.main_thread().join()
        ended = time.monotonic()
        # After an uncaught error, the launcher should hear of it at once.
        for address, timeout in () if hasattr(sys, "last_value") else list(self.readers.items()):
            last_outside_call, silence = time.monotonic(), _PATIENCE_AT_EXIT if self.has_seen_failure else timeout
            with contextlib.suppress(PeerError):
                while (activity := ask(address, "", [], silence)) != "done":
                    now = time.monotonic()
                    last_outside_call = now if activity == "reading" else last_outside_call
                    # A rank that stays in a call waits for this one, and must learn that it has gone.
                    if now > min(last_outside_call + _PATIENCE_AT_EXIT, max(ended, self._last_read) + timeout):
                        break
                    time.sleep(10 * _POLL_SECONDS)
        self._answering.acquire(timeout=_PATIENCE_AT_EXIT)  # No thread may be inside torch when Python shuts down.


def ask(address: Address, what: str, request: list[Any], timeout: float) -> Any:
    """`what` starts the message of any error."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            kind, value = _exchange(address, request, timeout)
        except OSError as error:
            raise PeerError(f"{what}, which has ended, frozen or been cut off ({error}).") from error
        if kind == "value":
            return value
        if kind == "error" or time.monotonic() > deadline:
            raise PeerError(f"{what}, {value or 'which did not finish its call within the timeout.'}")
        time.sleep(_POLL_SECONDS)


def _exchange(address: Address, request: list[Any], timeout: float) -> Any:
    key = os.getpid(), address
    with _asking:
        # Until the answer is in, it is not kept: after an interrupt, the next request would get this one's answer.
        connection = _connections.pop(key, None) or _prompt(socket.create_connection(address[:2], timeout))
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(connection.close)
            connection.settimeout(timeout)
            connection.sendall(json.dumps([address[2], *request]).encode())
            data = _receive(connection, int.from_bytes(_receive(connection, 8)))
            on_failure.pop_all()
        _connections[key] = connection
    with torch_compat.outside_trace():
        return torch.load(io.BytesIO(data), weights_only=True, mmap=False)


def _prompt(connection: socket.socket) -> socket.socket:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _receive(connection: socket.socket, count: int) -> bytearray:
    rest = memoryview(data := bytearray(count))
    while rest:
        if not (received := connection.recv_into(rest)):
            raise ConnectionError("the connection was closed")
        rest = rest[received:]
    return data


def _packed(kind: str, value: Any) -> memoryview:
    torch.serialization.save((kind, value), file := io.BytesIO())
    return file.getbuffer()
