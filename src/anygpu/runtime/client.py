"""The devices that JAX is shown, on this host and on others, as the core's client."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass

from anygpu.runtime import timing
from anygpu.runtime.core import bridge
from anygpu.runtime.core.bridge import core
from anygpu.runtime.core.image import Image
from anygpu.runtime.devices.card import Card, open_card
from anygpu.runtime.devices.survey import DeviceInfo
from anygpu.runtime.distributed.hosts import World


@dataclass(frozen=True, slots=True)
class ClientDevice:
    id: int  # among the devices of all hosts
    process_index: int
    kind: str
    card: Card | None = None  # None on another host
    handle: int = 0


@dataclass(frozen=True, slots=True)
class Client:
    handle: int
    devices: tuple[ClientDevice, ...]  # by id


def create_client(
    compiler: object, version: str, local: Sequence[DeviceInfo], world: World, memory_limit: int | None
) -> Client:
    """The core calls `compiler`'s `compile` and `deserialize`. The limit is for a card, so its devices share it."""
    sharers = collections.Counter(local)
    devices: list[ClientDevice] = []
    for process, count in enumerate(world.device_counts):
        for place in range(count):
            if process != world.process_index:
                # JAX lays out a mesh by its devices' kind, so the hosts of a job are taken to be alike.
                devices.append(ClientDevice(len(devices), process, local[0].name))
                continue
            card = open_card(local[place])
            handle = card.new_device(memory_limit // sharers[card.info] if memory_limit else card.info.memory_bytes)
            devices.append(ClientDevice(len(devices), process, card.info.name, card, handle))
    timing.include_new_devices()

    image = Image()
    image.add_bytes(version)
    image.add(world.process_index, len(devices))
    for device in devices:
        image.add(device.id, device.process_index)
        image.add_bytes(device.kind)
        image.add_bytes(f"AnygpuDevice(id={device.id})")
        image.add(device.handle)
    return Client(core().anygpu_client_new(image.address, bridge.give(compiler)), tuple(devices))
