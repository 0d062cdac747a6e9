"""Messages between a flow's process and one of its workers."""

import pickle
import socket
import threading
from multiprocessing.connection import Connection
from typing import Any


class Channel:
    """A message is a kind, a small picklable body and a payload of bytes. Any thread may send."""

    def __init__(self, descriptor: int) -> None:
        self._connection = Connection(descriptor)
        self._lock = threading.Lock()

    @staticmethod
    def pair() -> tuple["Channel", "Channel"]:
        ends = socket.socketpair()
        for end in ends:
            end.setblocking(True)  # The user may have set a default timeout.
        return Channel(ends[0].detach()), Channel(ends[1].detach())

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, kind: str, body: Any = None, payload: bytes | None = None) -> None:
        header = pickle.dumps((kind, body, payload is not None))
        with self._lock:
            self._connection.send_bytes(header)
            if payload is not None:
                self._connection.send_bytes(payload)

    def receive(self) -> tuple[str, Any, bytes]:
        """Raises `EOFError` or `OSError` once the other end is gone."""
        kind, body, has_payload = pickle.loads(self._connection.recv_bytes())
        return kind, body, self._connection.recv_bytes() if has_payload else b""

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def abandon(self) -> None:
        """Close in a forked child, which may have inherited the lock held."""
        self._lock = threading.Lock()
        self.close()
