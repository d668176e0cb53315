"""Runs a user's script as one rank: `python -m anygpu.pod.bootstrap COORDINATOR PORT RANKS RANK ADDRESS SCRIPT...`."""

import functools
import importlib.util
import inspect
import os
import runpy
import sys
import traceback
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from anygpu.errors import AnygpuError
from anygpu.pod.roll_call import RollCall


class _AfterImport:
    """Calls back once a module is imported. Scripts set JAX's variables before they import it, so we must not."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name = name
        self._callback = callback
        self._process = os.getpid()
        self._is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching or os.getpid() != self._process:
            return None
        self._is_searching = True
        spec = importlib.util.find_spec(name)
        self._is_searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_call_back(module: ModuleType) -> None:
                execute(module)
                self._callback()

            spec.loader.exec_module = execute_and_call_back  # type: ignore[method-assign]
        return spec


def _join_pod(roll_call: RollCall, coordinator: str, port: str, ranks: int, rank: int, address: str) -> None:
    import jax

    from anygpu import compat
    from anygpu.runtime.distributed import hosts

    roll_call.wait_for_all()
    # gRPC would otherwise go through the proxy that a host has for the web.
    os.environ["no_grpc_proxy"] = coordinator  # noqa: SIM112
    jax.config.update("jax_check_proxy_envs", False)
    endpoint = f"[{coordinator}]:{port}" if ":" in coordinator else f"{coordinator}:{port}"
    jax.distributed.initialize(
        endpoint,
        ranks,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=endpoint,
    )
    compat.bind_cpu_collectives(address)
    hosts.end_together()
    # A script that was written for Slurm or a TPU pod calls this itself, and finds it done.
    initialize = jax.distributed.initialize

    def take_device_ids(*arguments: Any, **options: Any) -> None:
        ids = inspect.signature(initialize).bind(*arguments, **options).arguments.get("local_device_ids")
        if ids is not None:
            compat.set_local_device_ids([ids] if isinstance(ids, int) else list(ids))

    jax.distributed.initialize = take_device_ids
    # Exit does this, when every rank has come that far.
    jax.distributed.shutdown = lambda: None


def _exit_at_once(status: int) -> NoReturn:
    """An orderly exit would wait for the other ranks, which are waiting for this one."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def main() -> None:
    coordinator, port, ranks, rank, address, *sys.argv = sys.argv[1:]
    script = sys.argv[0]
    try:
        roll_call = RollCall(coordinator, int(port), int(ranks), int(rank))
    except AnygpuError as error:
        sys.exit(str(error))
    join = functools.partial(_join_pod, roll_call, coordinator, port, int(ranks), int(rank), address)
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    sys.meta_path.insert(0, _AfterImport("jax", join))
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as request:
        if isinstance(request.code, int) and request.code:
            _exit_at_once(request.code)
        if request.code:
            print(request.code, file=sys.stderr)
            _exit_at_once(1)
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        _exit_at_once(1)


if __name__ == "__main__":
    main()
