"""A checkpoint's folder, and the names of its files. Nothing here is read through a cache.

All that a save writes has the save's ID in its name, but for the metadata that commits it.
"""

import datetime
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from safeclient._backends.base import ObjectInfo
from safeclient._backends.stores import is_web
from safeclient._errors import InvalidArgumentError, NotFoundError, raise_if_interrupt
from safeclient._fetcher.any_store import default_for_any_store
from safeclient._fetcher.base import BaseFetcher, requests_of
from safeclient._request.status import NO_SUCH_BUCKET
from safeclient._transfer import download
from safeclient._util.arguments import check_optional, check_path

METADATA = ".metadata"
DATA, SIDE_FILE, INDEX, LEASE = "distcp", "checksums", "index", "lease"
OWN_NAME = re.compile(rf"__(\d+)_0\.([0-9a-f]{{32}})\.({DATA}|{SIDE_FILE}|{INDEX}|{LEASE})")
RANK_METADATA = re.compile(r"__(\d+)\.metadata")
STOCK_DATA = re.compile(r"__\d+_\d+\.distcp")

Listing = dict[str, ObjectInfo]


class Commit(NamedTuple):
    name: str
    data: bytes


def own_name(kind: str, save_id: str, rank: int = 0) -> str:
    return f"__{rank}_0.{save_id}.{kind}"


def rank_metadata(rank: int) -> str:
    """Of a save with `use_collectives=False`. Rank 0's is the one that commits it."""
    return f"__{rank}{METADATA}"


def save_id_of(name: str) -> str | None:
    match = OWN_NAME.fullmatch(name)
    return match[2] if match else None


def save_ids_in(metadata: bytes) -> set[str]:
    """Without running the pickle. It names its side file, as well as its data."""
    return {match[1].decode() for match in re.finditer(rb"_0\.([0-9a-f]{32})\.", metadata)}


def fetcher_or_default(fetcher: Any) -> BaseFetcher:
    given = check_optional("fetcher", fetcher, BaseFetcher, "a safeclient.Fetcher")
    return given or default_for_any_store()


class Folder:
    def __init__(self, url: Any, fetcher: BaseFetcher) -> None:
        self.fetcher, self.requests = fetcher, requests_of(fetcher)
        self.backend = self.requests.backend_for(text := check_path("the checkpoint's URL", url))
        self.url = str(self.backend.parse(text, as_prefix=True)).removesuffix("/")
        if is_web(text) and re.search(r"\?|//[^/]*@", text):
            raise InvalidArgumentError(f"a checkpoint's URL takes no query or password: {self.url}")

    def __truediv__(self, name: str) -> str:
        return f"{self.url}/{name}"

    def list(self) -> Listing:
        """One level. A folder's name ends in "/"."""
        found = self.fetcher.list(self / "", recursive=False)
        return {info.url.removeprefix(self / ""): info for info in found if info.url != self / ""}

    def read(self, name: str) -> bytes | None:
        try:
            return download.read(self.requests.context_for(self / name))[0]
        except NotFoundError as error:
            raise_if_interrupt(error)
            if error.code == NO_SUCH_BUCKET:
                raise
            return None

    def current_commit(self) -> Commit | None:
        """In the order in which torch's reader looks."""
        for name in METADATA, rank_metadata(0):
            if (data := self.read(name)) is not None:
                return Commit(name, data)
        return None

    def write(self, name: str, data: bytes, overwrite: bool = True) -> None:
        self.fetcher.put(self / name, data, overwrite=overwrite)

    def remove_if_empty(self) -> None:
        self.backend.remove_folder(self.backend.parse(self.url, as_prefix=True))

    def delete(self, names: Iterable[str]) -> None:
        self.fetcher.delete([self / name for name in names])


def written_at(info: ObjectInfo) -> float:
    """By the server's clock."""
    return (info.modified or datetime.datetime.fromtimestamp(0)).timestamp()
