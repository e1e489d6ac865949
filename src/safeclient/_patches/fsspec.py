"""fsspec's registry, after `safeclient.fsspec.install()`."""

import sys
from typing import Any


def replace_implementation(fsspec: Any, scheme: str, class_name: str) -> None:
    """By name, so that fsspec imports the class when the scheme is first used."""
    fsspec.register_implementation(scheme, class_name, clobber=True)
    # fsspec prefers a class that it has already loaded, and has no call to forget one.
    sys.modules["fsspec.registry"]._registry.pop(scheme, None)
