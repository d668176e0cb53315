"""`anygpu setup`: prove the devices, and save the choice of one."""

import argparse
import os
import sys
from collections.abc import Mapping, Sequence

from anygpu import settings
from anygpu.cli import backend, saved_choice
from anygpu.errors import AnygpuError
from anygpu.runtime.devices import choice
from anygpu.runtime.devices.survey import DeviceInfo
from anygpu.runtime.isolation import IsolatedError
from anygpu.tools.diagnosis.trial import Speed, try_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    how = parser.add_mutually_exclusive_group()
    backend.add_device_argument(how, "test and save this device")
    how.add_argument(
        "--auto", action="store_true", help="save the fastest card without asking, on OpenCL if that works"
    )
    how.add_argument("--reset", action="store_true", help="forget the saved choice")


def run(arguments: argparse.Namespace) -> int:
    if arguments.reset:
        print(saved_choice.forget(settings.config_file(os.environ)))
        return 0
    current, devices = settings.load(), backend.working_devices()
    if arguments.device:
        chosen = choice.resolve(settings.parse_selectors(arguments.device), devices, "--device")
        if len(_speeds(chosen)) < len(chosen):
            raise AnygpuError("Nothing was saved, as the test failed. Try `anygpu doctor`.")
    else:
        speeds = _speeds(devices)
        if not speeds:
            raise AnygpuError("No device works. `anygpu doctor` says what to install or mend.")
        usual = choice.each_card_once(list(speeds))
        chosen = _fastest_with_its_twins({d: speed for d, speed in speeds.items() if d in usual or d.kind != "cpu"})
        print(f"Recommended: {_ids(chosen)}, the fastest.")
        if arguments.auto and chosen[0] not in usual:
            print(
                f"--auto keeps OpenCL, which raw kernels may need. `anygpu setup --device {_ids(chosen)}` changes that."
            )
            chosen = _fastest_with_its_twins({device: speeds[device] for device in usual})
        if not arguments.auto:
            if not (sys.stdin and sys.stdin.isatty()):
                raise AnygpuError("Nothing was saved: there is no terminal to ask on. Pass --auto or --device ID.")
            chosen = _ask(chosen, list(speeds))
    selectors = [choice.lasting_selector(device, devices) for device in chosen]
    saved_choice.save(current.config_file, selectors, f"{_ids(chosen)} when it was saved")
    print(f"Saved {_ids(chosen)} in {current.config_file}. JAX now runs there by default.")
    if current.device_source == "ANYGPU_DEVICE":
        print("ANYGPU_DEVICE is set, and beats the saved choice until you unset it.")
    return 0


def _ids(devices: Sequence[DeviceInfo]) -> str:
    return ",".join(device.id for device in devices)


def _speeds(devices: Sequence[DeviceInfo]) -> dict[DeviceInfo, Speed]:
    """Of the devices that work."""
    speeds = {}
    for device in devices:
        print(f"{device.id}  {device.name} ({device.kind}): ", end="", flush=True)
        if device.lacks:
            print(f"it lacks {', '.join(device.lacks)}")
            continue
        try:
            speeds[device] = try_device(device)
            print(f"correct, {speeds[device]}")
        except IsolatedError as error:
            print(f"the test {error}")
    return speeds


def _fastest_with_its_twins(speeds: Mapping[DeviceInfo, Speed]) -> tuple[DeviceInfo, ...]:
    """Saving one card alone would take the others away from a machine with several."""
    fastest = max(speeds, key=lambda device: speeds[device].f32 * speeds[device].f16)
    return tuple(device for device in speeds if (device.library, device.name) == (fastest.library, fastest.name))


def _ask(recommended: tuple[DeviceInfo, ...], working: Sequence[DeviceInfo]) -> tuple[DeviceInfo, ...]:
    while True:
        try:
            answer = input(f"Device to use [{_ids(recommended)}]: ").strip()
        except EOFError:
            raise AnygpuError("Nothing was saved.") from None
        if answer.lower() in ("", "y", "yes"):
            return recommended
        if answer.lower() in ("n", "no", "q", "quit"):
            raise AnygpuError("Nothing was saved.")
        selector = f"{recommended[0].api}:{answer}" if answer.isdecimal() else answer
        try:
            return choice.resolve(settings.parse_selectors(selector), working, "The answer") or recommended
        except (ValueError, choice.NoDeviceError):
            print(f"Type one or more of {_ids(working)}; Enter takes the recommended one, and q quits.")
