"""Local paths and `file://` URLs as the source of a download."""

import os
import re
import shutil
import urllib.parse

from safeclient._backends.s3.url import without_secrets
from safeclient._errors import InvalidArgumentError, from_os_error
from safeclient._os.atomic_file import emptied, publish


def copy_local(remote: str, local: str | os.PathLike[str], timeout: float) -> None:
    path = _path_of(remote)
    try:
        with open(path, "rb") as source:

            def fill(descriptor: int) -> None:
                source.seek(0)
                with open(emptied(descriptor), "wb", closefd=False) as target:
                    shutil.copyfileobj(source, target, 2**20)

            publish(local, os.path.abspath(path), timeout, fill)
    except OSError as error:
        raise from_os_error(error, f"cannot read {path!r}") from None


def _path_of(remote: str) -> str:
    if match := re.fullmatch(r"file://(?:localhost)?(/.*)", remote, re.IGNORECASE | re.DOTALL):
        remote = urllib.parse.unquote(match[1], errors="surrogateescape")
    elif re.match(r"\s*([a-z][a-z0-9+.-]*://|s3a?:/)", remote, re.IGNORECASE):
        raise InvalidArgumentError(
            f"cannot download {without_secrets(remote)!r}: "
            "write s3://bucket/key, file:///path or a local path"
        )
    if not remote or "\0" in remote:
        raise InvalidArgumentError(f"{remote!r} is not a path")
    return remote
