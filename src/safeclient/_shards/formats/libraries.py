"""The optional libraries, each imported when a shard first needs it."""

import functools
import importlib
from typing import Any

from safeclient._concurrency.fork import LONGEST_FORK, delay_fork


@functools.cache
def library(module: str, needed_for: str) -> Any:
    try:
        with delay_fork(LONGEST_FORK):  # a child would inherit the import's lock
            return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{module} is needed for {needed_for}: pip install 'safeclient[shards]'", name=module
        ) from error
