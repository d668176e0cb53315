"""Listens and reads over TCP. A pod's ranks load this before the user's script, so it must not import NumPy."""

import contextlib
import socket

# For a caller to say who it is.
GREETING_SECONDS = 5


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def listen(address: str, port: int, peers: int) -> socket.socket:
    return socket.create_server((address, port), family=family_of(address), backlog=peers + 16)


def receive(connection: socket.socket, size: int) -> bytes:
    """Fewer bytes if the other end is gone, or is silent past the connection's timeout."""
    received = b""
    with contextlib.suppress(OSError):
        while len(received) < size and (more := connection.recv(size - len(received))):
            received += more
    return received
