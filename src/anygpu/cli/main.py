"""Find the subcommand, run it, and turn ordinary mistakes into one message.

A subcommand is the module `anygpu.cli.<name>`, imported only when it is used. It has
`add_arguments(parser)` and `run(arguments) -> int`, the exit status.
"""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from importlib import metadata

from anygpu.errors import AnygpuError

COMMANDS = {
    "devices": "list the devices, and say which are used and why",
    "setup": "test the devices and save a choice",
    "doctor": "find what stops JAX from running here, and say how to mend it",
    "check": "test every kind of kernel on a device, and measure its speed",
    "bench": "time checked programs beside JAX's CPU",
    "profile": "run a script and show the time of each kernel",
    "tune": "find the fastest schedules for a script's kernels on this device",
    "cache": "show or clear the kernel cache",
    "pod": "run a script on several hosts",
}


def build_parser(command: str | None) -> argparse.ArgumentParser:
    """The parser of all commands, with the arguments of this one."""
    parser = argparse.ArgumentParser(
        prog="anygpu", description="Run JAX on any GPU with an OpenCL, Metal or Vulkan driver."
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name == command:
            module = importlib.import_module(f"anygpu.cli.{name}")
            module.add_arguments(subparser)
            subparser.set_defaults(run_command=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    for stream in (sys.stdout, sys.stderr):
        # A console's code page may lack a letter of a path or of a card's name.
        if isinstance(stream, io.TextIOWrapper) and stream.errors == "strict":
            stream.reconfigure(errors="backslashreplace")
    parser = build_parser(words[0] if words else None)
    arguments = parser.parse_args(words)
    if arguments.version:
        print(f"jax-anygpu {metadata.version('jax-anygpu')}")
        return 0
    if not hasattr(arguments, "run_command"):
        parser.print_help()
        return 2
    try:
        status: int = arguments.run_command(arguments)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # As in `anygpu devices | head -1`. Python flushes again at exit, and must find a sink.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (AnygpuError, OSError) as error:
        print(f"anygpu: {error}", file=sys.stderr)
        return 1
