"""Host files: one `[user@]host[:port]` per line, in rank order. MPI's host files read as they are."""

import ipaddress
import re
from dataclasses import dataclass
from pathlib import Path

from anygpu.errors import AnygpuError
from anygpu.settings import read_text

# No part may begin with a dash, which ssh would take for an option.
_DESTINATION = re.compile(
    r"(?:ssh://)?(?:(?P<user>\w[\w.@-]*)@)?"
    r"(?:(?:(?P<name>\w[\w.-]*)|\[(?P<bracketed>[0-9a-f:.]+)\])(?::(?P<port>\d+))?|(?P<bare>[0-9a-f]*:[0-9a-f:.]*:[0-9a-f.]*))",
    re.ASCII | re.IGNORECASE,
)
# A pod runs one rank on each host, which takes all of its devices, so MPI's counts have no effect.
_MPI_COUNTS = ("slots", "max_slots", "max-slots")


@dataclass(frozen=True, slots=True)
class Host:
    """What is left out comes from ssh's own configuration."""

    name: str
    user: str | None = None
    port: int | None = None
    # Where the other hosts reach this one; by default, the address at which ssh reached it.
    address: str | None = None

    def __str__(self) -> str:
        name = f"[{self.name}]" if self.port and ":" in self.name else self.name
        return (f"{self.user}@" if self.user else "") + name + (f":{self.port}" if self.port else "")


def read_hosts(path: Path) -> tuple[Host, ...]:
    if path.is_dir() or not path.exists():
        raise AnygpuError(f"There is no host file {path}. It should list one [user@]host[:port] per line.")
    hosts = []
    first_lines: dict[tuple[str, int], int] = {}
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        # Joining files leaves byte-order marks in the middle.
        entry = line.partition("#")[0].replace("\N{BYTE ORDER MARK}", "").strip()
        if not entry:
            continue
        try:
            host = _parse_entry(entry)
        except ValueError as problem:
            raise AnygpuError(f"{path}, line {number}: cannot read {entry!r}: {problem}.") from None
        first = first_lines.setdefault((host.name.lower().rstrip("."), host.port or 22), number)
        if first != number:
            raise AnygpuError(f"{path}, line {number}: {host} is already on line {first}. List each host once.")
        hosts.append(host)
    if not hosts:
        raise AnygpuError(f"{path} lists no hosts. Write one [user@]host[:port] per line.")
    return tuple(hosts)


def _parse_entry(entry: str) -> Host:
    destination, *words = re.sub(r"\s*=\s*", "=", entry).split()
    match = _DESTINATION.fullmatch(destination)
    if not match:
        raise ValueError("expected [user@]host[:port]")
    port = int(match["port"]) if match["port"] else None
    if port is not None and not 0 < port < 65536:
        raise ValueError("a port is a number from 1 to 65535")
    address = None
    for word in words:
        key, _, value = word.lower().partition("=")
        if key == "address":
            address = str(ipaddress.ip_address(value))
        elif key not in _MPI_COUNTS or not value.isdecimal():
            raise ValueError(f"only slots=N and address=IP may follow the host, not {word!r}")
    return Host(
        match["name"] or str(ipaddress.IPv6Address(match["bracketed"] or match["bare"])), match["user"], port, address
    )
