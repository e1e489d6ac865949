"""The ways in which Azure's users write a blob's URL. All that follows the container is the key."""

import re
from typing import NamedTuple

from safeclient._backends.keys import check_key
from safeclient._errors import InvalidArgumentError
from safeclient._util.text import without_secrets

SCHEMES = ("az", "azure", "abfs", "abfss")
# A token is good for every account, so it goes to no other host.
_CLOUDS = r"core\.(?:windows\.net|chinacloudapi\.cn|usgovcloudapi\.net)"
_HOST = rf"(?P<account>[a-z0-9]{{3,24}})(?:\.(?:blob|dfs)\.(?P<cloud>{_CLOUDS}))"
_CONTAINER = r"(?P<container>\$?[a-z0-9-]{1,63})"
_START, _KEY = rf"\s*(?P<root>(?:{'|'.join(SCHEMES)})://", ")(?:/(?P<key>.*))?"
_CONTAINER_FIRST, _ACCOUNT_FIRST = (
    re.compile(_START + middle + _KEY, re.DOTALL | re.ASCII | re.IGNORECASE)
    for middle in (f"{_CONTAINER}(?:@{_HOST}?)?", f"{_HOST}?/{_CONTAINER}")
)


class BlobUrl(NamedTuple):
    root: str  # up to the key, as it was written
    account: str  # empty for the environment's
    cloud: str
    container: str
    key: str

    def __str__(self) -> str:
        return f"{self.root}/{self.key}"


def parse_url(text: str, as_prefix: bool, default_account: str) -> BlobUrl:
    match = _CONTAINER_FIRST.fullmatch(text)
    # streaming's azure:// starts with the account.
    is_streamings = match and match["root"].lower() == f"azure://{default_account}"
    if not match or is_streamings:
        match = _ACCOUNT_FIRST.fullmatch(text)
    if not match:
        raise InvalidArgumentError(
            f"{without_secrets(text)!r} names no container: write az://container/key or "
            "abfs://container@account.dfs.core.windows.net/key"
        )
    if re.search(r"\?(.*&)?sig=", text):
        raise InvalidArgumentError(
            f"{without_secrets(text)!r} holds a SAS: put it in AZURE_STORAGE_SAS_TOKEN, or read "
            "the blob by its https:// URL"
        )
    parts = match.groupdict("")
    check_key(text, key := parts.pop("key"), as_prefix, "az://container/key")
    # It would reach another folder or container. A prefix is sent in the query, as it is.
    if ".." in key and not as_prefix and ".." in re.split(r"[/\\]", key):
        raise InvalidArgumentError(f"Azure would read the '..' in {text!r} as the parent folder")
    if not as_prefix and ("\\" in key or key.endswith(".")):
        raise InvalidArgumentError(
            f"Azure would take {text!r} for another blob: it reads a backslash as a slash, and "
            "drops a dot at the end of a name"
        )
    return BlobUrl(key=key, **{name: part.lower() for name, part in parts.items()})
