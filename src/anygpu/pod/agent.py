"""The program at the far end of a Channel. It carries out one request on a host, and exits.

Its source is sent over the connection, so it needs nothing installed: only the standard library of Python 3.8.
Standard input brings the request, then perhaps a tar archive, then a byte every second. When that ends or
falls silent, the launcher is gone, and whatever the agent started is killed.
"""

from __future__ import annotations

import contextlib
import ctypes
import ctypes.util
import json
import os
import platform
import select
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import threading
import time
from pathlib import Path
from typing import IO, Any, Callable, NoReturn  # noqa: UP035

# Begins every message, to tell it from what a login script prints.
MARK = b"\x01anygpu "
BEAT_SECONDS = 1
SILENCE_SECONDS = 9
GRACE_SECONDS = 2

_PRINT_VERSIONS = """
import importlib.metadata as m, json
def version(name):
    try: return m.version(name)
    except m.PackageNotFoundError: return None
print(json.dumps({name: version(name) for name in ("jax-anygpu", "jax", "jaxlib")}))
"""
# By the public command, since the host may have another release.
_PRINT_DEVICES = """
import json, subprocess, sys
listed = subprocess.run([sys.executable, "-P", "-m", "anygpu.cli", "devices", "--json"], stdout=subprocess.PIPE).stdout
print(json.dumps([f"{x['id']} {x['name']}" for x in json.loads(listed)]))
"""


class Failure(Exception):
    """A request that cannot be met, in words for the user."""


class Agent:
    def __init__(self, request: dict[str, Any]) -> None:
        self.request = request
        data_home = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share")
        self.pod_folder = data_home / "anygpu" / "pods" / request["pod"]
        # Ranks may share a home folder, so each has a folder of its own.
        self.folder = self.pod_folder / str(request["rank"])
        self.work = self.folder / "work"
        self.environment = self.pod_folder / str(request["environment_rank"]) / "env"
        self.marker = self.folder / f"running-{os.getpid()}"
        self.heard_at = time.monotonic()
        self.group: int | None = None
        self.sending = threading.Lock()

    @property
    def python(self) -> str:
        own = self.environment / "bin" / "python"
        return str(own) if own.exists() else sys.executable

    # Requests

    def probe(self) -> dict[str, Any]:
        # client address, client port, server address, server port
        connection = os.environ.get("SSH_CONNECTION", "").split() if self.request["over_ssh"] else []
        facts = {
            "system": f"{platform.system()} {platform.machine()}",
            "python": self.python,
            "versions": self.ask_python(_PRINT_VERSIONS) or {},
            "address": connection[2] if connection else "127.0.0.1",
            "launcher_address": connection[0] if connection else "127.0.0.1",
            "folder": str(self.work),
            "running": [path.read_text() for path in self.folder.glob("running-*") if _is_alive(path)],
            "devices": [],
        }
        if self.request["devices"]:
            facts["devices"] = self.ask_python(_PRINT_DEVICES) or _opencl_devices()
        return facts

    def find_port(self) -> dict[str, Any]:
        address, port = self.request["address"], self.request["port"]
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as listener:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                listener.bind((address, port))
            except OSError as error:
                raise Failure(
                    f"cannot listen on port {port} of {address}: {error.strerror}. "
                    + ("Choose another --port, or leave it out." if port else "Set address=IP in the host file.")
                ) from None
            return {"port": listener.getsockname()[1]}

    def copy(self) -> dict[str, Any]:
        return {"folder": str(self.work)}

    def execute(self) -> dict[str, Any]:
        return self.spawn(self.request["command"])

    def run(self) -> dict[str, Any]:
        script = self.request["script"]
        if self.request["unpack_into"]:
            # A script takes the place of its earlier copy, beside the modules that it imports.
            (sent,) = (self.folder / self.request["unpack_into"]).iterdir()
            in_copied_folder = not os.path.isabs(script) and ".." not in Path(script).parts
            script = script if in_copied_folder and (self.work / script).parent.is_dir() else sent.name
            sent.replace(self.work / script)
        if not (self.work / script).exists():
            raise Failure(f"there is no script {script}, neither here nor in the pod's folder {self.work}.")
        bootstrap = [self.python, "-P", "-m", "anygpu.pod.bootstrap", *self.request["membership"]]
        return self.spawn([*bootstrap, script, *self.request["arguments"]])

    def install(self) -> dict[str, Any]:
        if not (self.environment / "bin" / "pip").exists():
            outcome = self.spawn([sys.executable, "-m", "venv", "--clear", str(self.environment)])
            if outcome["status"]:
                shutil.rmtree(self.environment, ignore_errors=True)
                return outcome
        wheels = self.folder / self.request["unpack_into"]
        for arguments in self.request["pip_runs"]:
            outcome = self.spawn([self.python, "-m", "pip", "install", *arguments], wheels)
            if outcome["status"]:
                break
        return outcome

    def remove(self) -> dict[str, Any]:
        running = [path for path in self.folder.glob("running-*") if _is_alive(path)]
        for marker in running:
            marker.unlink()
        if running:
            time.sleep(BEAT_SECONDS + GRACE_SECONDS + 1)
        if self.folder.exists():
            # Links are removed and not followed, so nothing outside the folder is touched.
            shutil.rmtree(self.folder)
        with contextlib.suppress(OSError):  # the last rank to go finds it empty
            self.pod_folder.rmdir()
        return {}

    # Processes

    def ask_python(self, code: str) -> Any:
        answer = subprocess.run([self.python, "-c", code], stdin=subprocess.DEVNULL, capture_output=True, cwd="/")
        return json.loads(answer.stdout.splitlines()[-1]) if answer.returncode == 0 else None

    def spawn(self, command: list[str], folder: Path | None = None) -> dict[str, Any]:
        """Run a command to its end, passing its output on, and leave none of its children behind."""
        self.marker.write_text(" ".join(self.request.get("title") or command))
        # The guard kills its process group when its input closes: so also when this agent is killed outright.
        guard_command = ["/bin/sh", "-c", "trap '' TERM; read line; kill -s KILL 0"]
        with subprocess.Popen(guard_command, stdin=subprocess.PIPE, preexec_fn=os.setpgrp) as guard:
            self.group = guard.pid
            path = os.pathsep.join([os.path.dirname(self.python), os.environ.get("PATH", os.defpath)])
            try:
                process = subprocess.Popen(
                    command,
                    cwd=folder or self.work,
                    env={**os.environ, "PATH": path, "PYTHONUNBUFFERED": "1", **self.request.get("variables", {})},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    preexec_fn=lambda: os.setpgid(0, guard.pid),
                )
            except OSError as error:
                raise Failure(
                    f"cannot start {command[0]!r}: {error.strerror}. For a shell's syntax, use sh -c 'COMMAND'."
                ) from None
            ended = threading.Event()
            relays = [_start(self.relay, name, getattr(process, name), ended) for name in ("stdout", "stderr")]
            status = process.wait()
            self.group = None
        ended.set()
        for relay in relays:
            relay.join()
        return {"status": status}

    def relay(self, stream: str, pipe: IO[bytes], ended: threading.Event) -> None:
        # A daemon that left the group may hold the pipe for ever, so one read after the end must empty it.
        is_last = False
        while not is_last:
            is_last = ended.is_set()
            if select.select([pipe], [], [], 0 if is_last else BEAT_SECONDS)[0]:
                data = os.read(pipe.fileno(), 1 << 20)
                if not data:
                    return
                self.send({"stream": stream, "data": data.decode("latin-1")})

    def abandon(self) -> NoReturn:
        if group := self.group:
            with contextlib.suppress(OSError):
                os.killpg(group, signal.SIGTERM)
            time.sleep(GRACE_SECONDS)
        self.exit()

    def exit(self) -> NoReturn:
        with contextlib.suppress(OSError):
            self.marker.unlink()
        os._exit(0)  # other threads are blocked on the connection

    # The connection

    def send(self, message: dict[str, Any]) -> None:
        try:
            with self.sending:
                sys.stdout.buffer.write(MARK + json.dumps(message).encode() + b"\n")
                sys.stdout.buffer.flush()
        except OSError:
            self.abandon()

    def read(self, size: int) -> bytes:
        data: bytes = sys.stdin.buffer.read1(size)  # type: ignore[union-attr]
        self.heard_at = time.monotonic()
        return data or self.abandon()

    def listen(self) -> None:
        while True:
            self.read(1 << 10)

    def beat(self) -> None:
        while True:
            self.send({})
            time.sleep(BEAT_SECONDS)

    def watch(self) -> None:
        while time.monotonic() - self.heard_at < SILENCE_SECONDS:
            if self.group and not self.marker.exists():  # the pod is being deleted
                break
            time.sleep(BEAT_SECONDS / 2)
        self.abandon()

    def unpack(self, folder: Path) -> None:
        if folder != self.work:
            shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(exist_ok=True)
        with tarfile.open(fileobj=self, mode="r|") as archive:  # type: ignore[call-overload]
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(folder)

    def serve(self) -> NoReturn:
        _start(self.beat)
        _start(self.watch)
        action, staging = self.request["action"], self.request["unpack_into"]
        try:
            if action not in ("probe", "find_port", "remove"):
                self.work.mkdir(parents=True, exist_ok=True)
            if staging:
                self.unpack(self.folder / staging)
            _start(self.listen)
            result = getattr(self, action)()
        except (Failure, OSError, tarfile.TarError) as error:
            result = {"error": str(error)}
        if staging and self.folder / staging != self.work:
            shutil.rmtree(self.folder / staging, ignore_errors=True)
        self.send({"result": result})
        self.exit()


def _start(function: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _is_alive(marker: Path) -> bool:
    try:
        os.kill(int(marker.name.partition("-")[2]), 0)
    except OSError:
        return False
    return True


def _opencl_devices() -> list[str]:
    """The system's OpenCL devices, for a host that does not have anygpu yet."""
    all_types, device_name = ctypes.c_uint64(0xFFFFFFFF), 0x102B
    try:
        opencl = ctypes.CDLL(ctypes.util.find_library("OpenCL") or "libOpenCL.so.1")
    except OSError:
        return []

    def handles(function: Any, *arguments: Any) -> list[ctypes.c_void_p]:
        found, count = (ctypes.c_void_p * 64)(), ctypes.c_uint(0)
        function(*arguments, len(found), found, ctypes.byref(count))
        return [ctypes.c_void_p(handle) for handle in found[: count.value]]

    names = []
    for driver in handles(opencl.clGetPlatformIDs):
        for device in handles(opencl.clGetDeviceIDs, driver, all_types):
            name = ctypes.create_string_buffer(256)
            opencl.clGetDeviceInfo(device, device_name, ctypes.c_size_t(len(name)), name, None)
            names.append(name.value.decode(errors="replace").strip())
    return names


if __name__ == "__main__":
    Agent(json.loads(sys.stdin.buffer.readline())).serve()
