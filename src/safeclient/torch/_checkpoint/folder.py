"""A checkpoint's folder, and the names of its files. Nothing here is read through a cache.

All that a save writes has the save's ID in its name, but for the metadata that commits it.
"""

import contextlib
import datetime
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from safeclient._backends.base import ObjectInfo
from safeclient._backends.stores import REMOTE_SCHEMES, is_web, scheme_of
from safeclient._concurrency.wait import block_on
from safeclient._errors import (
    AccessDeniedError,
    CredentialsError,
    InvalidArgumentError,
    NotFoundError,
)
from safeclient._fetcher.any_store import default_for_any_store
from safeclient._fetcher.base import BaseFetcher, requests_of, writes_of
from safeclient._http.failures import ARCHIVED, NO_SUCH_BUCKET
from safeclient._transfer import download
from safeclient._util.arguments import check_optional, check_path

METADATA = ".metadata"
DATA, SIDE_FILE, INDEX, BACKUP = "distcp", "checksums", "index", "backup"
LEASE, REVOKED = MARKS = "lease", "revoked"
PRUNING = "pruning"  # under an ID of the prune's own
_KINDS = "|".join([DATA, SIDE_FILE, INDEX, BACKUP, *MARKS])
OWN_NAME = re.compile(rf"__(\d+)_0\.([0-9a-f]{{32}})\.({_KINDS})")
PRUNE_NAME = re.compile(rf"__0_0\.([0-9a-f]{{32}})\.{PRUNING}")
RANK_METADATA = re.compile(r"__(\d+)\.metadata")
STOCK_DATA = re.compile(r"__\d+_\d+\.distcp")

AT_ONCE = 16  # requests
_END_OF_HEAD = "__0_1"  # sorts after the commit and rank 0's files, and before other ranks'
_HEAD_PAGE = 32
_MOST_OTHER_NAMES = 5000  # of a folder that shows no sign of a save
# AWS names the right that is lacking. With these, the denial is not for a missing key.
_RIGHT_TO_DECRYPT, _RIGHT_TO_GET = "kms:Decrypt", "s3:GetObject"
_LISTING_IS_NEEDED = "Finding checkpoints needs the right to list, which on S3 is s3:ListBucket"

CheckpointId = str | os.PathLike[str]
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


def saves_in(listing: Listing) -> set[str]:
    return set(filter(None, map(save_id_of, listing)))


def saves_with(kind: str, listing: Listing) -> list[str]:
    """The saves that have a file of this kind."""
    return sorted(each for each in saves_in(listing) if own_name(kind, each) in listing)


def is_of_a_save(name: str) -> bool:
    """Whether our writer, torch's or a prune has made a file of this name."""
    patterns = OWN_NAME, PRUNE_NAME, STOCK_DATA, RANK_METADATA
    return name == METADATA or any(pattern.fullmatch(name) for pattern in patterns)


def commit_in(listing: Listing) -> str | None:
    """The file that commits the checkpoint. A backup stands in for one that a prune has hit."""
    for name in METADATA, rank_metadata(0):
        if name in listing:
            return name
    backups = [own_name(BACKUP, each) for each in saves_with(BACKUP, listing)]
    return max(backups, key=lambda name: written_at(listing[name]), default=None)


def is_by_rank(commit: str, listing: Listing) -> bool:
    """Whether the save that this file commits had `use_collectives=False`."""
    backed_up = save_id_of(commit)
    return own_name(INDEX, backed_up) in listing if backed_up else commit != METADATA


def save_ids_in(metadata: bytes) -> set[str]:
    """Without running the pickle. It names its side file, as well as its data."""
    return {match[1].decode() for match in re.finditer(rb"_0\.([0-9a-f]{32})\.", metadata)}


class Folder:
    def __init__(self, url: Any, fetcher: BaseFetcher | None) -> None:
        given = check_optional("fetcher", fetcher, BaseFetcher, "a safeclient.Fetcher")
        self.fetcher: BaseFetcher = given or default_for_any_store()
        self.requests = requests_of(self.fetcher)
        text = check_path("the checkpoint's URL", url)
        self.backend = self.requests.backend_for(text)
        self.url = str(self.backend.parse(text, as_prefix=True)).removesuffix("/")
        if is_web(text) and re.search(r"\?|//[^/]*@", text):
            raise InvalidArgumentError(f"a checkpoint's URL takes no query or password: {self.url}")

    def __truediv__(self, name: str) -> str:
        return f"{self.url}/{name}"

    def child(self, name: str) -> "Folder":
        """`name` is as a listing gives it, or "" for this folder."""
        return Folder(self / name, self.fetcher)

    @property
    def is_local(self) -> bool:
        return not scheme_of(self.url)

    @property
    def place(self) -> str:
        """The same for each spelling of a local path."""
        return os.path.realpath(self.url) if self.is_local else self.url

    def list(self) -> Listing:
        """One level. A folder's name ends in "/"."""
        return dict(self._entries())

    def head(self, page_size: int | None = _HEAD_PAGE) -> Listing:
        """The start of `list`, with the commit and rank 0's files: one request for any save."""
        is_sorted = self.backend.lists_in_order(self.backend.parse(self / "", as_prefix=True))
        head: Listing = {}
        has_a_save = False
        for name, info in self._entries(page_size if is_sorted else None):
            if has_a_save and name >= _END_OF_HEAD:
                if is_sorted:
                    break
                continue
            has_a_save = has_a_save or is_of_a_save(name)
            head[name] = info
            if not has_a_save and len(head) >= _MOST_OTHER_NAMES and name >= _END_OF_HEAD:
                break
            if is_sorted and len(head) == page_size:  # small pages would be slow from here on
                return self.head(None)
        return head

    def links(self) -> dict[str, str]:
        """Each link to a folder in a local folder, with its target. A listing leaves them out."""
        if not self.is_local or not os.path.isdir(self / ""):
            return {}
        with contextlib.suppress(FileNotFoundError), os.scandir(self / "") as entries:
            linked = [each for each in entries if each.is_symlink() and os.path.isdir(each)]
            return {f"{each.name}/": os.path.realpath(each) for each in linked}
        return {}

    def _entries(self, page_size: int | None = None) -> Iterator[tuple[str, ObjectInfo]]:
        contexts = self.requests.contexts(self / "", as_prefix=True)
        try:
            for info in self.backend.list(contexts, False, page_size):
                if info.url != self / "":
                    yield info.url.removeprefix(self / ""), info
        except AccessDeniedError as denial:
            if _is_for_lack_of_rights(denial):
                denial.args = (f"{denial}. {_LISTING_IS_NEEDED}",)
            raise

    def read(self, name: str) -> bytes | None:
        context = self.requests.context_for(self / name)
        context.may_be_missing = True
        try:
            return block_on(download.read(context))[0]
        except NotFoundError as error:
            if error.code == NO_SUCH_BUCKET:
                raise
            return None

    def shows(self, name: str) -> bool:
        return is_visible(self.fetcher, self / name)

    def current_commit(self) -> Commit | None:
        """In the order in which torch's reader looks."""
        try:
            if (data := self.read(METADATA)) is not None:
                return Commit(METADATA, data)
        except AccessDeniedError as denial:
            if not (self._may_mean_missing(METADATA, denial) and self.shows(rank_metadata(0))):
                raise
        if (data := self.read(rank_metadata(0))) is not None:
            return Commit(rank_metadata(0), data)
        listing: Listing = {}
        with contextlib.suppress(AccessDeniedError):
            listing = {} if self.backend.is_read_only else self.head()
        if (found := commit_in(listing)) and (data := self.read(found)) is not None:
            return Commit(rank_metadata(0) if is_by_rank(found, listing) else METADATA, data)
        return None

    def _may_mean_missing(self, name: str, denial: AccessDeniedError) -> bool:
        is_plain = _is_for_lack_of_rights(denial) and denial.code in {None, "", "AccessDenied"}
        if not is_plain or _RIGHT_TO_GET in str(denial):
            return False
        return not _is_listed(self.fetcher, self / name)

    def write(self, name: str, data: bytes, overwrite: bool = True) -> None:
        self.fetcher.put(self / name, data, overwrite=overwrite)

    def check_create_only(self, name: str) -> None:
        context = self.requests.context_for(self / name)
        block_on(self.backend.check_create_only(context, writes_of(self.fetcher).defaults))

    def remove_if_empty(self) -> None:
        self.backend.remove_folder(self.backend.parse(self.url, as_prefix=True))

    def delete(self, names: Iterable[str]) -> None:
        self.fetcher.delete([self / name for name in names])


def is_visible(fetcher: BaseFetcher, url: str) -> bool:
    """Like `exists`, for a role that may not list, and to which S3 therefore denies a missing key.

    To a role that may neither get nor list, nothing is visible.
    """
    try:
        return fetcher.exists(url)
    except AccessDeniedError as denial:
        if not _is_for_lack_of_rights(denial):
            raise
    return _is_listed(fetcher, url)


def _is_for_lack_of_rights(denial: AccessDeniedError) -> bool:
    is_about_the_object = denial.code == ARCHIVED or _RIGHT_TO_DECRYPT in str(denial)
    return denial.status == 403 and not (
        is_about_the_object or isinstance(denial, CredentialsError)
    )


def _is_listed(fetcher: BaseFetcher, url: str) -> bool:
    if not is_web(url):
        with contextlib.suppress(AccessDeniedError):
            nearby = itertools.islice(fetcher.list(url, recursive=False), _MOST_OTHER_NAMES)
            return any(info.url == url for info in nearby)
    return False


def written_at(info: ObjectInfo) -> float:
    """By the server's clock."""
    return (info.modified or datetime.datetime.fromtimestamp(0)).timestamp()


class Storage:
    """What the writer and the reader share: a folder, and a pickle of its URL and fetcher."""

    def __init__(self, url: str, fetcher: BaseFetcher | None = None) -> None:
        self._folder = Folder(url, fetcher)

    @property
    def checkpoint_id(self) -> str:
        return self._folder.url

    def reset(self, checkpoint_id: CheckpointId | None = None) -> None:
        if checkpoint_id:
            self._folder = Folder(checkpoint_id, self._folder.fetcher)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: CheckpointId) -> bool:
        return scheme_of(str(checkpoint_id)) in {"", "file", *REMOTE_SCHEMES}

    def __getstate__(self) -> dict[str, Any]:
        """With a subclass's own attributes, and nothing of a save or load that is under way."""
        own = {
            name: value for name, value in vars(self).items() if name not in {"_folder", "_call"}
        }
        return {"version": 1, "url": self._folder.url, "fetcher": self._folder.fetcher, "own": own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state["own"], _folder=Folder(state["url"], state["fetcher"]))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._folder.url!r})"
