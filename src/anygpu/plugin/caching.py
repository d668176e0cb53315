"""The user's disk cache, and the hash that keeps one compiler's entries from another's. It does not import JAX."""

import functools
from pathlib import Path

import jaxlib

import anygpu
from anygpu import settings
from anygpu.runtime.cache.disk import DiskCache, cache_key


def disk_cache() -> DiskCache:
    return DiskCache(settings.load().cache_dir, settings.load().cache_limit)


@functools.cache
def compiler_key() -> str:
    package = Path(anygpu.__file__).parent
    files = sorted(file for folder in ("compiler", "ir") for file in (package / folder).rglob("*.*"))
    return cache_key(jaxlib.__version__, *(file.read_bytes() for file in files if file.suffix != ".pyc"))
