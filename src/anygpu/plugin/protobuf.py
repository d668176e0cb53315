"""Protocol buffers' wire format, for the few messages that PJRT passes and jaxlib does not show."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

_NUMBER, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def message(*fields: tuple[int, int | str | bytes]) -> bytes:
    """From pairs of a field's number and its value. Numbers are not negative."""
    parts = []
    for field, value in fields:
        if isinstance(value, int):
            parts.append(packed(field << 3 | _NUMBER, value))
        else:
            data = value.encode(errors="replace") if isinstance(value, str) else value
            parts += packed(field << 3 | _LENGTH_DELIMITED, len(data)), data
    return b"".join(parts)


def packed(*numbers: int) -> bytes:
    data = bytearray()
    for number in numbers:
        while number >= 0x80:
            data.append(number & 0x7F | 0x80)
            number >>= 7
        data.append(number)
    return bytes(data)


def fields_of(data: bytes) -> dict[int, list[Any]]:
    """By field, its values: numbers, or else bytes. A field that is absent has none."""
    fields: dict[int, list[Any]] = defaultdict(list)
    at = 0
    while at < len(data):
        tag, at = _number_at(data, at)
        value, at = (_FIXED_BYTES[tag & 7], at) if tag & 7 in _FIXED_BYTES else _number_at(data, at)
        if tag & 7 == _NUMBER:
            fields[tag >> 3].append(value)
        else:
            fields[tag >> 3].append(data[at : at + value])
            at += value
    return fields


def unpacked(data: bytes) -> Iterator[int]:
    at = 0
    while at < len(data):
        number, at = _number_at(data, at)
        yield number


def _number_at(data: bytes, at: int) -> tuple[int, int]:
    number = shift = 0
    while data[at] >= 0x80:
        number, shift, at = number | (data[at] & 0x7F) << shift, shift + 7, at + 1
    return number | data[at] << shift, at + 1
