"""The processes of a `jax.distributed` job: how they meet, which devices each takes, and how they part."""

import atexit
import contextlib
import ipaddress
import itertools
import json
import os
import secrets
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygpu import compat, settings
from anygpu.errors import AnygpuError
from anygpu.runtime.devices.survey import DeviceInfo
from anygpu.runtime.distributed import link, sockets
from anygpu.runtime.distributed.link import Bytes, Link

# From these JAX works out `local_device_ids` by itself, whether or not the host has that many cards.
_LOCAL_RANK_VARIABLES = ("OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")
_A_WEEK = 7 * 24 * 3600

_links: list[Link] = []


@dataclass(frozen=True, slots=True)
class World:
    process_index: int
    device_counts: tuple[int, ...]  # of each process
    link: Link | None = None

    def exchange(self, traffic: NDArray[np.int64], outgoing: Bytes, incoming: Bytes) -> None:
        assert self.link
        self.link.exchange(traffic, outgoing, incoming)


def join(devices: Sequence[DeviceInfo]) -> tuple[World, tuple[DeviceInfo, ...]]:
    """Meet the job's other processes, which all call this once. Also gives this one's share of the devices."""
    import jax

    if not jax.distributed.is_initialized():
        return World(0, (len(devices),)), tuple(devices)
    job, named = compat.distributed_state(), compat.local_device_ids()
    if job.num_processes == 1:
        devices = share_of(devices, named, 0, 1)
        return World(0, (len(devices),)), devices
    me, coordinator = job.process_id, job.coordinator_address.rpartition(":")[0].strip("[]")
    own_view = socket.getaddrinfo(coordinator, None, type=socket.SOCK_STREAM)[0][4][0]
    address = address_towards(_gather(job, "view", own_view))
    seats = _gather(job, "seat", [address, sorted({device.identity for device in devices})])
    devices = share_of(devices, named, seats[:me].count(seats[me]), seats.count(seats[me]))
    port = settings.load().peer_port
    port = port + [seat[0] for seat in seats[:me]].count(address) if port else 0
    with link.listen(address, port, job.num_processes) as listener:
        member = [len(devices), [address, listener.getsockname()[1]], secrets.token_hex(8)]
        counts, endpoints, tokens = zip(*_gather(job, "member", member), strict=True)
        _links.append(link.connect(me, listener, endpoints, tokens[0].encode()))
    return World(me, counts, _links[-1]), devices


def share_of(devices: Sequence[DeviceInfo], named: Sequence[int], place: int, sharers: int) -> tuple[DeviceInfo, ...]:
    """For the process at this place among those of one host that see the same cards."""
    cards = list(dict.fromkeys(devices))
    if len(named) == 1 and any(os.environ.get(variable) == str(named[0]) for variable in _LOCAL_RANK_VARIABLES):
        place, sharers = named[0], max(sharers, len(cards) if sharers > 1 else 1)
    elif named:
        if max(named) >= len(devices):
            raise AnygpuError(
                f"local_device_ids is {list(named)}, and this host's devices are 0 to {len(devices) - 1}."
            )
        return tuple(devices[number] for number in named)
    each = max(len(cards) // sharers, 1)
    own = [cards[number % len(cards)] for number in range(place * each, (place + 1) * each)]
    is_virtual = len(devices) > len(cards)
    return tuple(itertools.islice(itertools.cycle(own), len(devices) if is_virtual else each))


def leave() -> None:
    """A process that still expects something of this one gets an error."""
    while _links:
        _links.pop().close()


def end_together() -> None:
    """From now on, exit waits for the other processes. JAX's own wait gives up after five minutes, and kills them."""
    job, process = compat.distributed_state(), os.getpid()

    def wait() -> None:
        if os.getpid() == process and job.client:
            leave()
            _publish(job, "view", None)  # in case it never joined
            _gather(job, "finished", True, _A_WEEK)

    atexit.register(wait)


def address_towards(coordinator_addresses: Sequence[str]) -> str:
    """This machine's address on the network that leads to the coordinator, given how each process resolves that.

    Many systems resolve their own name to loopback, so another host's view of the coordinator comes first.
    """
    target = min(coordinator_addresses, key=lambda address: ipaddress.ip_address(address).is_loopback)
    with socket.socket(sockets.family_of(target), socket.SOCK_DGRAM) as route:
        route.connect((target, 1))  # picks a route and sends nothing
        return str(route.getsockname()[0])


def _publish(job: Any, topic: str, value: Any) -> None:
    """The first word on a topic stands."""
    with contextlib.suppress(RuntimeError):
        job.client.key_value_set(f"anygpu/{topic}/{job.process_id}", json.dumps(value))


def _gather(job: Any, topic: str, value: Any, seconds: int = link.JOIN_SECONDS) -> list[Any]:
    _publish(job, topic, value)
    try:
        keys = (f"anygpu/{topic}/{process}" for process in range(job.num_processes))
        values = [json.loads(job.client.blocking_key_value_get(key, 1000 * seconds)) for key in keys]
    except RuntimeError as error:
        raise AnygpuError(
            f"Another process of this job did not start anygpu ({error}). "
            "Every host needs it installed, a device, and the same JAX_PLATFORMS."
        ) from None
    if None in values:
        raise AnygpuError(f"Process {values.index(None)} of this job ended before it had started anygpu.")
    return values
