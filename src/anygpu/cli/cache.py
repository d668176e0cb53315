"""`anygpu cache`: show or clear the cache of plans and kernels."""

import argparse

from anygpu import settings
from anygpu.cli import output
from anygpu.runtime.cache.disk import DiskCache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show", help="show by default")
    output.add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    cache = DiskCache(settings.load().cache_dir, settings.load().cache_limit)
    if arguments.action == "clear":
        cache.clear()
    entries, nbytes = cache.usage()
    if arguments.json:
        usage = {"entries": entries, "bytes": nbytes, "limit_bytes": cache.limit_bytes}
        output.print_json({"folder": str(cache.root), **usage})
    else:
        print(f"{cache.root}: {entries} entries, {output.size(nbytes)} of at most {output.size(cache.limit_bytes)}")
    return 0
