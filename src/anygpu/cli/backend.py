"""Start JAX on us, for the commands that run programs."""

import argparse
import dataclasses
import os
import subprocess
import sys
from importlib import metadata
from typing import Any

from anygpu import settings
from anygpu.errors import AnygpuError
from anygpu.runtime import choice
from anygpu.runtime.devices import DeviceInfo, list_devices


def add_device_argument(parser: "argparse._ActionsContainer", purpose: str = "the device to run on") -> None:
    parser.add_argument("--device", metavar="ID", type=_device_ids, help=f"{purpose}, as `anygpu devices` lists it")


def _device_ids(text: str) -> str:
    try:
        if settings.parse_selectors(text):
            return text
        raise ValueError("a device id")
    except ValueError as expected:
        raise argparse.ArgumentTypeError(f"unknown device {text!r}; expected {expected}") from None


def start(device_id: str | None, with_cuda: bool = False) -> Any:
    """Our first JAX device, with JAX's CPU beside it. The choices go in the environment, for subprocesses too."""
    if device_id:
        os.environ["ANYGPU_DEVICE"] = device_id
        settings.load.cache_clear()
    chosen("--device" if device_id else None)  # here the error is ours, not wrapped in JAX's
    import jax

    os.environ["JAX_PLATFORMS"] = "anygpu,cpu"
    # Else CUDA's plug-in takes most of the card that we share with it.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax.config.update("jax_platforms", "anygpu,cpu,cuda" if with_cuda and _cuda_works() else "anygpu,cpu")
    try:
        return jax.devices("anygpu")[0]
    except RuntimeError as error:
        raise AnygpuError(f"JAX could not start on anygpu; try `anygpu doctor`. {error}") from None


def chosen(source: str | None = None) -> DeviceInfo:
    current = settings.load()
    current = dataclasses.replace(current, device_source=source or current.device_source)
    return choice.choose(list_devices(), current).devices[0]


def describe() -> str:
    device = chosen()
    return f"{device.id} ({device.name})"


def _cuda_works() -> bool:
    """JAX cannot start at all if a platform that it is told to use is broken."""
    if not any("cuda" in entry.name for entry in metadata.entry_points(group="jax_plugins")):
        return False
    command = [sys.executable, "-c", "import jax; jax.devices()"]
    environment = os.environ | {"JAX_PLATFORMS": "cuda"}
    return subprocess.run(command, env=environment, capture_output=True, check=False).returncode == 0
