"""Run a user's script in this process as `python SCRIPT` would, for the commands that watch it."""

import argparse
import os
import runpy
import sys
import traceback

from anygpu import settings
from anygpu.cli import backend
from anygpu.errors import AnygpuError

INTERRUPTED = 130


def add_arguments(parser: argparse.ArgumentParser, is_required: bool = True) -> None:
    backend.add_device_argument(parser)
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="SCRIPT is a module's name, as for `python -m`"
    )
    count = None if is_required else argparse.OPTIONAL
    parser.add_argument("script", nargs=count, metavar="SCRIPT", help="a Python file; our options go before it")
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="ARG", help="the script's own arguments")


def run(arguments: argparse.Namespace) -> int:
    """The script's exit status. JAX is set to run on us, and the script starts it."""
    if not arguments.is_module and not os.path.isfile(arguments.script):
        raise AnygpuError(f"There is no script {arguments.script}.")
    backend.select(arguments.device)
    settings.load.cache_clear()  # the script may set variables before it imports JAX
    path, folder = os.path.abspath(arguments.script), os.getcwd()
    sys.argv = [arguments.script, *arguments.words]
    sys.path.insert(0, folder if arguments.is_module else os.path.dirname(path))
    try:
        if arguments.is_module:
            runpy.run_module(arguments.script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(path, run_name="__main__")
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED  # this is how a long training run is cut short, and what it ran so far counts
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, runpy.__name__):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    finally:
        os.chdir(folder)
    return 0
