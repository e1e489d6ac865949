"""How long to wait before trying again."""

import random

_FIRST_SECONDS = 0.05
_LONGEST_SECONDS = 5.0
# Not the global generator: training seeds it alike in every rank, and relies on its sequence.
_jitter = random.SystemRandom()


def backoff(failures: int, seconds_left: float) -> float:
    """A random wait that doubles with each failure in a row, and leaves time for another try."""
    ceiling = min(_FIRST_SECONDS * 2.0 ** min(failures - 1, 16), _LONGEST_SECONDS)
    return _jitter.uniform(0.25, 1) * min(ceiling, max(seconds_left / 2, _FIRST_SECONDS))
