"""`anygpu devices`: every device of every API, and which are used."""

import argparse
import sys

from anygpu import settings
from anygpu.cli import backend, output
from anygpu.plugin import metal_guard
from anygpu.runtime import choice

_FACTS = ("id", "name", "vendor", "kind", "memory_bytes", "platform", "driver_version", "has_f64", "has_f16")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    current, devices = settings.load(), backend.working_devices()
    try:
        made = metal_guard.choose(devices, current, metal_guard.remembered)
        reasons, problem = dict.fromkeys(made.devices, made.reason), None
    except choice.NoDeviceError as error:
        reasons, problem = {}, error  # the list is what helps to mend the choice
    tests = {d: str(metal_guard.remembered(d) or "it is tested on first use") for d in devices if d.api == "metal"}
    entries = [
        {fact: getattr(device, fact) for fact in _FACTS}
        | {"chosen": device in reasons, "reason": reasons.get(device, ""), "self_test": tests.get(device, "")}
        | {"same_card_as": [other.id for other in devices if other != device and choice.same_card(device, other)]}
        for device in devices
    ]
    if arguments.json:
        output.print_json(entries)
    elif devices:
        rows = [
            ("*" if d in reasons else "", d.id, d.name, d.vendor, d.kind, output.size(d.memory_bytes), d.driver_version)
            + tuple("yes" if has else "no" for has in (d.has_f64, d.has_f16))
            for d in devices
        ]
        header = "", "id", "name", "vendor", "kind", "memory", "driver", "f64", "f16"
        output.print_table(header, rows, right=("memory",))
        if reasons:
            print(f"\n* Chosen: {made.reason}.")
        for entry in entries:
            if entry["self_test"]:
                print(f"{entry['id']}: {entry['self_test']}.")
            if entry["same_card_as"]:
                print(f"{entry['id']} is the same card as {' and '.join(entry['same_card_as'])}.")
    sys.stdout.flush()
    if problem:
        raise problem
    return 0
