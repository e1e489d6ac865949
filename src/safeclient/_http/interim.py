"""Interim replies, such as `103 Early Hints`: any number of them may come before the real one."""

import re

# 101 is final: HTTP ends with it.
_INTERIM = re.compile(rb"HTTP/1\.[01] 1(?!01)\d\d.*?\r?\n\r?\n", re.DOTALL)
_STARTS = b"HTTP/1.1 1", b"HTTP/1.0 1"
FIRST_DIGIT = len("HTTP/1.1 ")


def is_interim(status: int) -> bool:
    return 100 <= status < 200 and status != 101


def without_interim(received: bytes) -> bytes:
    """What follows the whole interim replies at the start."""
    start = 0
    while found := _INTERIM.match(received, start):
        start = found.end()
    return received[start:]


def may_be_interim(received: bytes) -> bool:
    """Whether more bytes can make an interim reply of these."""
    fits = any(start.startswith(received[: len(start)]) for start in _STARTS)
    return fits and not received.startswith(b"101", FIRST_DIGIT)
