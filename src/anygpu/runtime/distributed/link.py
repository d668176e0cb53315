"""One TCP connection to each other process of a job, and exchanges of bytes over all of them at once."""

import itertools
import selectors
import socket
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from anygpu.errors import AnygpuError
from anygpu.runtime.distributed import sockets

Bytes = NDArray[np.uint8]
Endpoint = tuple[str, int]

JOIN_SECONDS = 300


class Link:
    def __init__(self, me: int, connections: Mapping[int, socket.socket]) -> None:
        self._me, self._connections = me, connections
        for connection in connections.values():
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            connection.setblocking(False)

    def exchange(self, traffic: NDArray[np.int64], outgoing: Bytes, incoming: Bytes) -> None:
        """Every process with bytes to send or to receive calls this, with the same `traffic[sender, receiver]`.

        `outgoing` is packed by receiver, and `incoming` by sender.
        """
        unsent, unfilled = _by_peer(outgoing, traffic[self._me]), _by_peer(incoming, traffic[:, self._me])
        ready = {*unsent, *unfilled}
        while unsent or unfilled:
            for peer in ready:
                self._advance(peer, unsent, is_sending=True)
                self._advance(peer, unfilled, is_sending=False)
            with selectors.DefaultSelector() as selector:
                for peer in (waiting := {*unsent, *unfilled}):
                    events = selectors.EVENT_WRITE * (peer in unsent) | selectors.EVENT_READ * (peer in unfilled)
                    selector.register(self._connections[peer], events, peer)
                ready = {key.data for key, _ in selector.select()} if waiting else set()

    def _advance(self, peer: int, rests: dict[int, memoryview], *, is_sending: bool) -> None:
        connection = self._connections[peer]
        try:
            while peer in rests:
                if not (count := (connection.send if is_sending else connection.recv_into)(rests[peer])):
                    raise ConnectionError("it has ended, and takes no part in this collective")
                rests[peer] = rests[peer][count:]
                if not rests[peer]:
                    del rests[peer]
        except BlockingIOError:
            pass
        except OSError as error:
            self.close()  # the streams are out of step, and whoever waits for us must hear of it
            raise AnygpuError(f"Lost contact with another process of this job, number {peer}: {error}.") from None

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()


def _by_peer(packed: Bytes, sizes: NDArray[np.int64]) -> dict[int, memoryview]:
    bounds = itertools.pairwise([0, *itertools.accumulate(sizes.tolist())])
    return {peer: packed.data[start:end] for peer, (start, end) in enumerate(bounds) if end > start}


def listen(address: str, port: int, peers: int) -> socket.socket:
    try:
        return sockets.listen(address, port, peers)
    except OSError as error:
        raise AnygpuError(
            f"Cannot listen on port {port} of {address}: {error}. Set ANYGPU_PEER_PORT to another."
        ) from None


def connect(me: int, listener: socket.socket, endpoints: Sequence[Endpoint], job: bytes) -> Link:
    """Each process calls those before it, and says which job it belongs to and who it is."""
    connections = {}
    for peer, (address, port) in enumerate(endpoints[:me]):
        try:
            connections[peer] = socket.create_connection((address, port), JOIN_SECONDS)
            connections[peer].sendall(job + me.to_bytes(4, "little"))
        except OSError as error:
            raise AnygpuError(
                f"Cannot reach process {peer} of this job at port {port} of {address}: {error}. If a firewall is in "
                "the way, open one port on every host and name it with --peer-port or ANYGPU_PEER_PORT."
            ) from None
    listener.settimeout(JOIN_SECONDS)
    while len(connections) < len(endpoints) - 1:
        try:
            connection, _ = listener.accept()
        except TimeoutError:
            raise AnygpuError("Lost contact with another process of this job, which never connected.") from None
        connection.settimeout(sockets.GREETING_SECONDS)
        greeting = sockets.receive(connection, len(job) + 4)
        if greeting[:-4] == job:
            connections[int.from_bytes(greeting[-4:], "little")] = connection
        else:
            connection.close()
    return Link(me, connections)
