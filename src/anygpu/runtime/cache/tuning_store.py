"""The tuner's winners: one JSON file for each device, driver and family of schedules."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from anygpu.errors import AnygpuError
from anygpu.files import write_atomically
from anygpu.ir.target import Target
from anygpu.runtime.cache.disk import cache_key

FORMAT_VERSION = 1

# By a decision's key.
Winners = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True, slots=True)
class TuningStore:
    cache_dir: Path

    @property
    def folder(self) -> Path:
        return self.cache_dir / "tuning"

    def path(self, target: Target) -> Path:
        return self.folder / f"{target.kind_of_kernels}-{cache_key(_owner(target))[:16]}.json"

    def read(self, target: Target) -> dict[str, tuple[int, ...]]:
        """A file that is damaged or of another version counts as empty, which only costs speed."""
        try:
            stored = json.loads(self.path(target).read_bytes())
            if stored["version"] != FORMAT_VERSION:
                return {}
            return {key: tuple(map(int, winner)) for key, winner in stored["winners"].items()}
        except (OSError, ValueError, TypeError, KeyError, AttributeError, OverflowError):
            return {}

    def write(self, target: Target, winners: Winners) -> None:
        stored = {"version": FORMAT_VERSION, **_owner(target), "winners": dict(sorted(winners.items()))}
        try:
            write_atomically(self.path(target), json.dumps(stored) + "\n")
        except OSError as error:
            raise AnygpuError(
                f"Cannot write {self.path(target)}: {error.strerror}. "
                "Set ANYGPU_CACHE_DIR to a folder that you may write."
            ) from None

    def clear(self) -> int:
        """Forgets every device's winners, and returns the number of files that held them."""
        files = list(self.folder.glob("*-*-*.json"))
        for file in files:
            file.unlink(missing_ok=True)
        return len(files)


def _owner(target: Target) -> dict[str, str]:
    return {"device": target.name, "driver": target.driver_version}
