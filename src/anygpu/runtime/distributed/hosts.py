"""The processes of a `jax.distributed` job, and moving bytes between them over jaxlib's Gloo.

jaxlib offers Gloo only through its CPU client, so a private one runs programs that hold nothing but
`collective_permute` on bytes. No arithmetic happens there.
"""

import collections
import contextlib
import functools
import ipaddress
import itertools
import json
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygpu import compat, features
from anygpu.errors import AnygpuError

Bytes = NDArray[np.uint8]
# Messages of one size, as (sender, receiver), in which no process sends twice or receives twice.
Round = tuple[int, tuple[tuple[int, int], ...]]

_JOIN_SECONDS = 300


class Link:
    """This process's connections to all the others."""

    def __init__(self, client: Any, process_index: int) -> None:
        self._client = client
        self._me = process_index
        self._program = functools.lru_cache(maxsize=1024)(self._compile)

    def exchange(self, traffic: NDArray[np.int64], outgoing: Bytes, incoming: Bytes) -> None:
        """Every process with bytes to send or to receive calls this, with the same `traffic[sender, receiver]`.

        `outgoing` is packed by receiver, and `incoming` by sender.
        """
        program, sends, receives = self._program(np.asarray(traffic, np.int64).tobytes())
        # A process that sits a round out still has to hand over a buffer, which nothing reads.
        inputs = [np.empty(size, np.uint8) if at is None else outgoing[at : at + size] for at, size in sends]
        try:
            outputs = compat.execute_on_own_device(program, inputs)
        except (RuntimeError, ValueError) as error:
            raise AnygpuError(f"Lost contact with another process of this job: {error}") from None
        for at, output in zip(receives, outputs, strict=True):
            if at is not None:
                incoming[at : at + output.size] = output

    @features.required(features.Feature.HOSTS)
    def _compile(self, matrix: bytes) -> tuple[Any, list[tuple[int | None, int]], list[int | None]]:
        """The program, and for each of its rounds where this process's messages lie in its packed blocks."""
        count = self._client.device_count()
        traffic = np.frombuffer(matrix, np.int64).reshape(count, count)
        rounds = rounds_of(traffic)
        send_at = [0, *itertools.accumulate(traffic[self._me].tolist())]
        receive_at = [0, *itertools.accumulate(traffic[:, self._me].tolist())]
        sends = [(next((send_at[b] for a, b in pairs if a == self._me), None), size) for size, pairs in rounds]
        receives = [next((receive_at[a] for a, b in pairs if b == self._me), None) for _, pairs in rounds]
        options = compat.compile_options()
        options.num_replicas = count
        return compat.compile_on_all_devices(self._client, _permutes(rounds), options), sends, receives


@dataclass(frozen=True, slots=True)
class World:
    process_index: int
    device_counts: tuple[int, ...]  # of each process
    link: Link | None = None

    def exchange(self, traffic: NDArray[np.int64], outgoing: Bytes, incoming: Bytes) -> None:
        if self.link is None:
            raise AnygpuError("Programs cannot span hosts on Windows, where jaxlib has no Gloo. Use WSL 2.")
        self.link.exchange(traffic, outgoing, incoming)


def join(local_device_count: int) -> World:
    """Meet the job's other processes, which all call this once. Without `jax.distributed`, there are none."""
    import jax

    if not jax.distributed.is_initialized() or (job := compat.distributed_state()).num_processes == 1:
        return World(0, (local_device_count,))
    coordinator = job.coordinator_address.rpartition(":")[0].strip("[]")
    own_view = socket.getaddrinfo(coordinator, None, type=socket.SOCK_STREAM)[0][4][0]
    _publish(job, f"member/{job.process_id}", [local_device_count, own_view])
    counts, views = zip(*(_await(job, f"member/{i}") for i in range(job.num_processes)), strict=True)
    return World(job.process_id, counts, None if sys.platform == "win32" else _connect(job, address_towards(views)))


def rounds_of(traffic: NDArray[np.int64]) -> list[Round]:
    """In each round every process sends to the one a fixed distance on, so that no link is shared."""
    rounds = collections.defaultdict(list)
    for sender, receiver in np.argwhere(traffic).tolist():
        rounds[(receiver - sender) % len(traffic), int(traffic[sender, receiver])].append((sender, receiver))
    return [(size, tuple(pairs)) for (_, size), pairs in sorted(rounds.items())]


def address_towards(coordinator_addresses: Sequence[str]) -> str:
    """This machine's address on the network that leads to the coordinator, given how each process resolves that.

    Many systems resolve their own name to loopback, so another host's view of the coordinator comes first.
    """
    target = min(coordinator_addresses, key=lambda address: ipaddress.ip_address(address).is_loopback)
    with socket.socket(_family(target), socket.SOCK_DGRAM) as route:
        route.connect((target, 1))  # picks a route and sends nothing
        return str(route.getsockname()[0])


def _connect(job: Any, address: str) -> Link:
    # JAX's own CPU client writes the same keys as ours, so ours meets through a service of its own.
    me, count, service = job.process_id, job.num_processes, None
    if me == 0:
        endpoint = _free_endpoint(address)
        service = compat.coordination_service(endpoint, count)
        _publish(job, "service", endpoint)
    coordination = compat.coordination_client(_await(job, "service"), me, _JOIN_SECONDS)
    coordination.connect()
    link = Link(compat.gloo_client(coordination, me, count, address), me)
    # The first program connects all pairs. After it, any subset can exchange, and the service is not needed.
    ring = np.roll(np.eye(count, dtype=np.int64), 1, axis=1)
    with _without_stdout():  # Gloo announces its connections there
        link.exchange(ring, np.zeros(1, np.uint8), np.zeros(1, np.uint8))
    coordination.shutdown()
    if service:
        service.shutdown()
    return link


@contextlib.contextmanager
def _without_stdout() -> Iterator[None]:
    saved = os.dup(1)
    try:
        with open(os.devnull, "wb") as sink:
            os.dup2(sink.fileno(), 1)
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _permutes(rounds: Sequence[Round]) -> str:
    types = [f"tensor<{size}xui8>" for size, _ in rounds]
    lines = [f"func.func @main({', '.join(f'%x{i}: {t}' for i, t in enumerate(types))}) -> ({', '.join(types)}) {{"]
    for i, (_, pairs) in enumerate(rounds):
        lines.append(
            f'%y{i} = "stablehlo.collective_permute"(%x{i}) '
            f"{{source_target_pairs = dense<{json.dumps(pairs)}> : tensor<{len(pairs)}x2xi64>}} "
            f": ({types[i]}) -> {types[i]}"
        )
    return "\n".join([*lines, f"return {', '.join(f'%y{i}' for i in range(len(types)))} : {', '.join(types)}", "}"])


def _publish(job: Any, key: str, value: Any) -> None:
    job.client.key_value_set(f"anygpu/{key}", json.dumps(value))


def _await(job: Any, key: str) -> Any:
    try:
        return json.loads(job.client.blocking_key_value_get(f"anygpu/{key}", 1000 * _JOIN_SECONDS))
    except RuntimeError as error:
        raise AnygpuError(
            f"Another process of this job did not start anygpu ({error}). "
            "Every host needs it installed, a device, and the same JAX_PLATFORMS."
        ) from None


def _free_endpoint(address: str) -> str:
    with socket.socket(_family(address)) as listener:
        listener.bind((address, 0))
        port = listener.getsockname()[1]
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
