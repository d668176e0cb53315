"""`anygpu devices`: every device of every API, and which are used."""

import argparse
import sys

from anygpu import settings
from anygpu.cli import backend, output
from anygpu.runtime import choice

_FACTS = ("id", "name", "vendor", "kind", "memory_bytes", "platform", "driver_version", "has_f64", "has_f16")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    current, devices = settings.load(), backend.working_devices()
    try:
        made = choice.choose(devices, current)
        reasons, problem = dict.fromkeys(made.devices, made.reason), None
    except choice.NoDeviceError as error:
        reasons, problem = {}, error  # the list is what helps to mend the choice
    entries = [
        {fact: getattr(device, fact) for fact in _FACTS}
        | {"chosen": device in reasons, "reason": reasons.get(device, "")}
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
            if entry["same_card_as"]:
                print(f"{entry['id']} is the same card as {' and '.join(entry['same_card_as'])}.")
    sys.stdout.flush()
    if problem:
        raise problem
    return 0
