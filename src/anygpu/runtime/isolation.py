"""Call a function in a new process, so that a crash or a hang is an exception here."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from anygpu.errors import AnygpuError

T = TypeVar("T")


class IsolatedError(AnygpuError):
    """The message is a predicate, such as `crashed with SIGSEGV`."""


class ProcessLostError(IsolatedError):
    """The process crashed or hung."""


class TimedOutError(ProcessLostError):
    """It hung, or the machine is busy."""


def isolated(call: Callable[[], T], timeout_s: float, variables: Mapping[str, str | None] | None = None) -> T:
    """`call` must be one that pickle can carry. `variables` are added to the environment; None unsets one."""
    # Files, not pipes: a driver may print anything, and its own subprocesses may outlive it.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, tempfile.TemporaryFile() as log:
        Path(folder, "call").write_bytes(pickle.dumps(call))
        command = [sys.executable, "-P", "-c", f"import {__name__} as m, sys; m.serve(sys.argv[1])", folder]
        environment = {name: value for name, value in {**os.environ, **(variables or {})}.items() if value is not None}
        try:
            process = subprocess.run(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, timeout=timeout_s
            )
        except subprocess.TimeoutExpired:
            raise TimedOutError(f"hung, and was stopped after {timeout_s:g} s") from None
        if process.returncode or not Path(folder, "outcome").exists():
            log.seek(0)
            last_words = log.read().decode(errors="replace").strip().splitlines()[-1:]
            raise ProcessLostError(": ".join([describe_exit(process.returncode), *last_words]))
        succeeded, value = pickle.loads(Path(folder, "outcome").read_bytes())
    if not succeeded:
        raise IsolatedError(f"failed: {value}")
    result: T = value
    return result


def serve(folder: str) -> None:
    """The other process's side."""
    try:
        outcome = True, pickle.loads(Path(folder, "call").read_bytes())()
    except Exception as error:
        outcome = False, str(error) or type(error).__name__
    Path(folder, "outcome").write_bytes(pickle.dumps(outcome))


def describe_exit(status: int) -> str:
    if status < 0:
        return f"crashed with {next((known.name for known in signal.Signals if known == -status), f'signal {-status}')}"
    # Windows has no signals, and ends a process with the code of its fault.
    return f"crashed with 0x{status:08X}" if status >= 0xC0000000 else f"ended with status {status}"
