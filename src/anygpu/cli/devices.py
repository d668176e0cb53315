"""`anygpu devices`: every device of every API, and which are used."""

import argparse
import sys

from anygpu import settings
from anygpu.cli import backend, output
from anygpu.plugin.guard import choosing, verdicts
from anygpu.runtime.devices import choice
from anygpu.runtime.devices.survey import DeviceInfo

_FACTS = ("id", "name", "vendor", "kind", "memory_bytes", "platform", "driver_version", "has_f64", "has_f16")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    current, devices = settings.load(), backend.working_devices()
    try:
        made, _ = choosing.choose(devices, current, verdicts.remembered)
        reasons, problem = dict.fromkeys(made.devices, made.reason), None
    except choice.NoDeviceError as error:
        reasons, problem = {}, error  # the list is what helps to mend the choice
    tests = {d: str(verdicts.remembered(d) or "it is tested on first use") for d in devices if verdicts.needs_test(d)}
    twins = {d: [other.id for other in devices if other != d and choice.same_card(d, other)] for d in devices}
    entries = [
        {fact: getattr(device, fact) for fact in _FACTS}
        | {"chosen": device in reasons, "reason": reasons.get(device, ""), "self_test": tests.get(device, "")}
        | {"same_card_as": twins[device], "lacks": list(device.lacks)}
        for device in devices
    ]
    if arguments.json:
        output.print_json(entries)
    elif devices:
        rows = [("*" if device in reasons else "", *_row(device)) for device in devices]
        header = "", "id", "name", "vendor", "kind", "memory", "driver", "f64", "f16"
        output.print_table(header, rows, right=("memory",))
        if reasons:
            print(f"\n* Chosen: {made.reason}.")
        for device in devices:
            if device in tests:
                print(f"{device.id}: {tests[device]}.")
            if device.lacks:
                print(choice.describe_lack(device))
            if twins[device]:
                print(f"{device.id} is the same card as {' and '.join(twins[device])}.")
    sys.stdout.flush()
    if problem:
        raise problem
    return 0


def _row(device: DeviceInfo) -> tuple[str, ...]:
    features = ("yes" if has else "no" for has in (device.has_f64, device.has_f16))
    memory = output.size(device.memory_bytes)
    return device.id, device.name, device.vendor, device.kind, memory, device.driver_version, *features
