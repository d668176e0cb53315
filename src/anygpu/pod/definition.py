"""What a pod is, and the file that remembers it: `pods/NAME.json`, beside the settings file."""

import dataclasses
import json
import re
from dataclasses import dataclass
from pathlib import Path

from anygpu import settings
from anygpu.errors import AnygpuError
from anygpu.pod.hostfile import Host

FILE_VERSION = 1


@dataclass(frozen=True, slots=True)
class Pod:
    name: str
    # Random, so that pods of one name, made on two machines, do not share a folder on a host.
    token: str
    hosts: tuple[Host, ...]  # by rank
    is_local: bool
    # Interpreters to look for on a host. The first that is there is used.
    pythons: tuple[str, ...]
    devices_per_host: int | None = None
    ssh_config: str | None = None

    @property
    def ranks(self) -> range:
        return range(len(self.hosts))

    def describe(self, rank: int) -> str:
        return f"rank {rank} ({self.hosts[rank]})"


def path_of(name: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]{0,63}", name, re.ASCII):
        raise AnygpuError(f"{name!r} cannot name a pod. Use up to 64 letters, digits, dots, dashes and underscores.")
    return _folder() / f"{name}.json"


def names() -> list[str]:
    return sorted(path.stem for path in _folder().glob("*.json"))


def save(pod: Pod) -> None:
    path = path_of(pod.name)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{pod.token}")
    draft.write_text(json.dumps({"version": FILE_VERSION, **dataclasses.asdict(pod)}, indent=2) + "\n")
    draft.replace(path)


def load(name: str) -> Pod:
    path = path_of(name)
    if not path.exists():
        known = f"The pods are {', '.join(names())}." if names() else "`anygpu pod create` makes one."
        raise AnygpuError(f"There is no pod named {name}. {known}")
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields.pop("version")) != FILE_VERSION:
            raise AnygpuError(
                f"{path} has version {version}, and this anygpu reads {FILE_VERSION}. Upgrade jax-anygpu."
            )
        hosts = tuple(Host(**host) for host in fields["hosts"])
        return Pod(**fields | {"name": name, "hosts": hosts, "pythons": tuple(fields["pythons"])})
    except (ValueError, TypeError, KeyError, AttributeError):
        raise AnygpuError(f"{path} is damaged. Run `anygpu pod delete {name} --force` and create it again.") from None


def _folder() -> Path:
    return settings.load().config_file.parent / "pods"
