"""Holds each rank at its import of jax until all have come that far.

JAX's own wait ends after five minutes, and cannot tell a slow rank from one that has ended or that a firewall hides.
So the ranks connect before the script starts, on the port that JAX's coordinator takes over later.
"""

import contextlib
import socket
import struct
import time

from anygpu.errors import AnygpuError
from anygpu.runtime.distributed import sockets

# Ranks start at once, but a login may take half of this.
CONNECT_SECONDS = 60
_RETRY_SECONDS = 0.05
_NUMBER = struct.Struct("!i")
_NOBODY = -1


class RollCall:
    """Rank 0 has a connection to each of the others."""

    def __init__(self, coordinator: str, port: int, ranks: int, rank: int) -> None:
        self._rank = rank
        self._connections = {0: _call(coordinator, port, rank)} if rank else _answer(coordinator, port, ranks)

    def wait_for_all(self) -> None:
        connections = self._connections
        if self._rank:
            _send(connections[0], self._rank)
            missing = _receive(connections[0]) or 0
        else:
            missing = next((rank for rank in connections if _receive(connections[rank]) is None), _NOBODY)
        for connection in connections.values():
            if not self._rank:
                _send(connection, missing)
            connection.close()
        if missing != _NOBODY:
            raise AnygpuError(
                f"Lost contact with another process of this job: rank {missing} ended without importing jax. "
                "Every rank must take part, or none."
            )


def _answer(address: str, port: int, ranks: int) -> dict[int, socket.socket]:
    """Waits without a limit: a rank that cannot get through fails, and the launcher then stops this one."""
    connections: dict[int, socket.socket] = {}
    with sockets.listen(address, port, ranks) as listener:
        while len(connections) < ranks - 1:
            connection, _ = listener.accept()
            connection.settimeout(sockets.GREETING_SECONDS)
            rank = _receive(connection)
            if rank is None or not 0 < rank < ranks or rank in connections:
                connection.close()
                continue
            connection.settimeout(None)
            connections[rank] = connection
    return connections


def _call(address: str, port: int, rank: int) -> socket.socket:
    deadline = time.monotonic() + CONNECT_SECONDS
    while True:
        try:
            connection = socket.create_connection((address, port), timeout=sockets.GREETING_SECONDS)
        except OSError as error:
            if time.monotonic() > deadline:
                raise AnygpuError(
                    f"Cannot reach the first host on port {port} of {address}: {error}. Choose a port that its "
                    "firewall lets through with --port, or set address=IP for it in the host file."
                ) from None
            time.sleep(_RETRY_SECONDS)
        else:
            connection.settimeout(None)
            _send(connection, rank)
            return connection


def _send(connection: socket.socket, number: int) -> None:
    with contextlib.suppress(OSError):  # the next read tells of a rank that is gone
        connection.sendall(_NUMBER.pack(number))


def _receive(connection: socket.socket) -> int | None:
    """None if the other end is gone."""
    received = sockets.receive(connection, _NUMBER.size)
    return int(_NUMBER.unpack(received)[0]) if len(received) == _NUMBER.size else None
