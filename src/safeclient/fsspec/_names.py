"""The names that bulk calls work with: `bucket/key`, a whole URL, or an absolute local path.

fsspec's methods take a local file as a `file://` URL, which is percent-decoded. A path is not.
"""

import os
import re
from typing import Any

from fsspec.implementations.local import make_path_posix
from fsspec.utils import stringify_path

from safeclient._local_files.local_tree import as_local_path


def is_local(name: str) -> bool:
    return name.startswith("/")


def quoted(path: str) -> str:
    """As part of a `file://` URL."""
    return re.sub(r"%(?=[0-9a-fA-F]{2})", "%25", path)


def as_argument(name: str) -> str:
    return f"file://{quoted(name)}" if is_local(name) else name


def local_names(paths: Any, advice: str) -> Any:
    """Of one local path or many, each with its final slash. A store's URL is refused."""
    if isinstance(paths, list | tuple):
        return [local_names(path, advice) for path in paths]
    path = make_path_posix(as_local_path("lpath", stringify_path(paths), advice))
    if os.path.basename(path) in {".", ".."}:
        return os.path.join(os.path.realpath(path), "")
    return path
