"""The disk cache of plans and driver binaries. Whatever goes wrong with it only costs speed."""

import contextlib
import hashlib
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

_FORMAT = "v1"
_DIGEST_BYTES = 32
# The ledger grows by one byte for each page that any process writes, so its size tells when to trim without a scan.
_LEDGER = "ledger"
_PAGE_BYTES = 4096


def cache_key(*parts: object) -> str:
    digest = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else repr(part).encode()
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()


@dataclass(frozen=True, slots=True)
class DiskCache:
    root: Path
    limit_bytes: int

    @property
    def folder(self) -> Path:
        return self.root / _FORMAT

    def get(self, key: str) -> bytes | None:
        path = self.folder / key
        try:
            entry = path.read_bytes() if self.is_private() else b""
        except OSError:
            return None
        data = entry[_DIGEST_BYTES:]
        if entry[:_DIGEST_BYTES] != _checksum(key, data):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # trimming spares what was used last
        return data

    def put(self, key: str, data: bytes) -> None:
        if len(data) > self.limit_bytes // 4:
            return
        with contextlib.suppress(OSError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self.is_private():
                return
            self._write(key, _checksum(key, data) + data)
            with open(self.folder / _LEDGER, "ab") as ledger:
                ledger.write(bytes(_pages(_DIGEST_BYTES + len(data))))
            if (self.folder / _LEDGER).stat().st_size * _PAGE_BYTES > self.limit_bytes:
                self._trim(self.limit_bytes * 3 // 4)

    def usage(self) -> tuple[int, int]:
        """The number of entries, and their bytes."""
        entries = self._entries()
        return len(entries), sum(status.st_size for _, status in entries)

    def clear(self) -> None:
        """Removes only what we wrote. Raises OSError if that is not allowed."""
        for path, _ in self._entries():
            path.unlink(missing_ok=True)
        (self.folder / _LEDGER).unlink(missing_ok=True)

    def is_private(self) -> bool:
        """Entries are code that we run, so nobody else may be able to write them."""
        status = self.folder.stat()
        return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)

    def _write(self, name: str, data: bytes) -> None:
        descriptor, temporary = tempfile.mkstemp(dir=self.folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
            os.replace(temporary, self.folder / name)
        except BaseException:
            os.unlink(temporary)
            raise

    def _entries(self) -> list[tuple[Path, os.stat_result]]:
        entries = []
        for path in self.folder.glob("*"):
            with contextlib.suppress(OSError):  # another process may be trimming
                if path.name != _LEDGER:
                    entries.append((path, path.stat()))
        return entries

    def _trim(self, allowed_bytes: int) -> None:
        kept = total = 0
        for path, status in sorted(self._entries(), key=lambda entry: -entry[1].st_mtime_ns):
            total += _pages(status.st_size)
            if total * _PAGE_BYTES <= allowed_bytes:
                kept = total
            else:
                path.unlink(missing_ok=True)
        self._write(_LEDGER, bytes(kept))


def _checksum(key: str, data: bytes) -> bytes:
    digest = hashlib.sha256(key.encode())
    digest.update(data)
    return digest.digest()


def _pages(size: int) -> int:
    return -(-size // _PAGE_BYTES)
