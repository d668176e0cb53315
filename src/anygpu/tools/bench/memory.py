"""The peak device memory of one row. A device's peak never falls, so each row needs a process of its own."""

import sys

import jax

from anygpu.tools.bench.program import Loaded
from anygpu.tools.bench.rows import ROWS, Race


def peak_bytes(name: str) -> int:
    row, device = ROWS[name], jax.devices("anygpu")[0]
    assert isinstance(row, Race)
    loaded = Loaded(row.build(), device)
    for _ in range(2):
        loaded()
    return int(device.memory_stats()["peak_bytes_in_use"])


if __name__ == "__main__":
    print(peak_bytes(sys.argv[1]))
