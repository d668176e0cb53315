"""Shows the ranks' output as it comes, and remembers each rank's last lines."""

import collections
import re
import sys
from typing import Literal

from anygpu.pod.channel import Output

Style = Literal["marked", "raw", "hidden"]

_LINES_KEPT, _BYTES_KEPT_OF_EACH = 20, 4000
# A lone carriage return ends a line too, or a progress bar would show only when it is full.
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")


class Console:
    def __init__(self, style: Style) -> None:
        self._style = style
        self._unfinished: dict[tuple[int, str], list[bytes]] = {}
        self._last: dict[int, collections.deque[bytes]] = collections.defaultdict(
            lambda: collections.deque(maxlen=_LINES_KEPT)
        )

    def show(self, output: Output) -> None:
        key, data = (output.rank, output.stream), output.data
        # Only the new bytes are searched, so a long line costs no more than its length.
        if end := max(data.rfind(b"\n"), data.rfind(b"\r")) + 1:
            first, *others = _LINE.findall(data[:end])
            self._add_lines(*key, [b"".join([*self._unfinished.pop(key, []), first]), *others])
        if end < len(data):
            self._unfinished.setdefault(key, []).append(data[end:])
        if self._style == "raw":
            _write(output.stream, output.data)

    def finish(self, rank: int) -> None:
        for stream in ("stdout", "stderr"):
            if rest := self._unfinished.pop((rank, stream), []):
                self._add_lines(rank, stream, [b"".join([*rest, b"\n"])])

    def last_lines(self, rank: int) -> list[str]:
        return [line.decode(errors="replace").rstrip() for line in self._last[rank]]

    def _add_lines(self, rank: int, stream: str, lines: list[bytes]) -> None:
        self._last[rank].extend(line[-_BYTES_KEPT_OF_EACH:] for line in lines[-_LINES_KEPT:])
        if self._style == "marked":
            _write(stream, b"".join(b"[%d] %s" % (rank, line) for line in lines))


def _write(stream: str, data: bytes) -> None:
    file = getattr(sys, stream)
    file.flush()
    file.buffer.write(data)
    file.buffer.flush()
