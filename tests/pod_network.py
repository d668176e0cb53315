"""Hosts that run a real sshd, each in a network namespace. The launcher has a namespace too, with the bridge."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from pod_support import Launcher

SSHD = "/usr/sbin/sshd"


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


class Network:
    def __init__(self, folder, count):
        self.folder = Path(folder)
        stem = f"anygpu-{secrets.token_hex(3)}"
        self.hub, self.namespaces = stem, [f"{stem}-{i}" for i in range(count)]
        self.addresses = [f"10.77.0.{10 + i}" for i in range(count)]
        self.launcher = Launcher(folder, ["ip", "netns", "exec", self.hub])

    def set_cable(self, rank, state):
        ip("-n", self.hub, "link", "set", f"cable{rank}", state)

    def ssh_config(self, key="user_key", known_hosts="known_hosts"):
        aliases = "".join(f"Host host{i}\n HostName {address}\n" for i, address in enumerate(self.addresses))
        return self.launcher.write(
            f"ssh_config_{key}_{known_hosts}",
            f"{aliases}Host *\n IdentitiesOnly yes\n IdentityAgent none\n"
            f" IdentityFile {self.folder / key}\n UserKnownHostsFile {self.folder / known_hosts}\n",
        )

    def _build(self, stack):
        for name in (self.hub, *self.namespaces):
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
            ip("-n", name, "link", "set", "lo", "up")
        ip("-n", self.hub, "link", "add", "bridge0", "type", "bridge")
        ip("-n", self.hub, "address", "add", "10.77.0.1/24", "dev", "bridge0")
        ip("-n", self.hub, "link", "set", "bridge0", "up")
        for key in ("host_key", "user_key", "other_key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.folder / key], check=True)
        self.launcher.write("known_hosts", "10.77.0.* " + (self.folder / "host_key.pub").read_text())
        Path("/run/sshd").mkdir(exist_ok=True)
        for rank, (name, address) in enumerate(zip(self.namespaces, self.addresses, strict=True)):
            ip("-n", self.hub, "link", "add", f"cable{rank}", "type", "veth", "peer", "name", "eth0", "netns", name)
            ip("-n", self.hub, "link", "set", f"cable{rank}", "master", "bridge0", "up")
            ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            ip("-n", name, "link", "set", "eth0", "up")
            self._serve(stack, rank)

    def _serve(self, stack, rank):
        home, pid_file = self.launcher.data / f"host{rank}", self.folder / f"sshd{rank}.pid"
        home.mkdir(parents=True)
        options = {
            "ListenAddress": self.addresses[rank],
            "HostKey": self.folder / "host_key",
            "AuthorizedKeysFile": self.folder / "user_key.pub",
            "AuthenticationMethods": "publickey",
            "StrictModes": "no",
            "UsePAM": "yes",  # without it, an account that has no password counts as locked
            "PidFile": pid_file,
            "SetEnv": f"HOME={home} XDG_DATA_HOME={home}",
        }
        config = self.launcher.write(f"sshd{rank}", "".join(f"{key} {value}\n" for key, value in options.items()))
        server = subprocess.Popen(
            ["ip", "netns", "exec", self.namespaces[rank], SSHD, "-D", "-f", self.folder / config]
        )
        stack.callback(self._end_processes, self.namespaces[rank], server)
        while not pid_file.exists():
            assert server.poll() is None, "sshd did not start"
            time.sleep(0.02)

    @staticmethod
    def _end_processes(namespace, server):
        """A session whose cable was pulled outlives its server."""
        for pid in subprocess.check_output(["ip", "netns", "pids", namespace]).split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), 9)
        server.wait()


@contextlib.contextmanager
def ssh_hosts(folder, count):
    if sys.platform != "linux" or os.geteuid() or not (shutil.which("ip") and os.path.exists(SSHD)):
        pytest.skip("needs root on Linux, with openssh-server and iproute2")
    network = Network(folder, count)
    with contextlib.ExitStack() as stack:
        network._build(stack)
        yield network
