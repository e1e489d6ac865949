"""Byte counts as people type and read them."""

import re
from fractions import Fraction

from safeclient._errors import InvalidArgumentError

_PREFIXES = "kmgtp"
_SIZE = re.compile(rf"(\d+\.?\d*|\.\d+)\s*(?:([{_PREFIXES}])i?)?b?", re.ASCII)


def parse_size(size: int | float | str, name: str = "size") -> int:
    """Read bytes from a number, or from text like "50gb" or "1.5 GiB" in powers of 1,024."""
    text = f"{size:f}" if isinstance(size, float) else str(size)
    match = _SIZE.fullmatch(" ".join(text.lower().split()))
    if not match:
        raise InvalidArgumentError(
            f"{name} must be a number of bytes or text like '50gb' or '1.5 GiB', not {size!r}"
        )
    number, prefix = match.groups()
    return int(Fraction(number) * 1024 ** (_PREFIXES.index(prefix) + 1 if prefix else 0))


def format_size(size: float) -> str:
    """Write bytes in the largest unit that fits, in a form that `parse_size` reads."""
    power = min(max(int(abs(size)).bit_length() - 1, 0) // 10, len(_PREFIXES))
    if not power:
        return f"{size:.0f} B"
    return f"{size / 1024**power:.1f} {_PREFIXES[power - 1].upper()}iB"
