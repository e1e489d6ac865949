"""Names that are imported on first use, so that a program loads only what it asks for."""

import importlib
from collections.abc import Callable
from typing import Any

from safeclient._concurrency.fork import LONGEST_FORK, delay_fork


def lazy_names(namespace: dict[str, Any], modules: dict[str, str]) -> Callable[[str], Any]:
    """A `__getattr__` for a package, given its globals and the module under it of each name."""
    package = namespace["__name__"]

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        with delay_fork(LONGEST_FORK):  # a child would inherit the import's lock
            found = getattr(importlib.import_module(f"{package}.{modules[name]}"), name)
        return namespace.setdefault(name, found)

    return find
