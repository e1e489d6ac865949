"""From a sampler's key to a place in a dataset."""

import operator
from typing import Any

from safeclient._errors import suppress


def as_index(key: Any, count: int) -> int | None:
    """None if the key is not an index of `count` items."""
    with suppress(TypeError):
        index = operator.index(key)
        if -count <= index < count:
            return index % count
    return None
