"""The objects under a prefix: chosen by ending or glob, without markers."""

import collections
import itertools
import re
from collections.abc import Iterable, Iterator

from safeclient._backends.base import ObjectInfo
from safeclient._backends.stores import scheme_of
from safeclient._errors import InvalidArgumentError
from safeclient._fetcher.base import list_whole, overrides, requests_of
from safeclient._fetcher.s3 import S3Fetcher
from safeclient._util.arguments import check_optional, wrong_type
from safeclient._util.globs import matcher

# The console's, EMR's, and what Hadoop, Spark and Databricks leave beside a job's output.
_MARKER = re.compile(
    r"(?:/|_\$folder\$|/_(?:SUCCESS(?:\.crc)?|(?:common_)?metadata)|/_(?:started|committed)_\w+|/\.[^/]+\.crc)\Z"
)
_OF_A_JOB = re.compile(
    r"(?:^|/)(?:_temporary|_logs|_spark_metadata|_delta_log|\.(?:spark|hive)-staging[^/]*)/"
)
HIDDEN = re.compile(r"(?:^|/)(?:\.|__MACOSX/|(?i:thumbs\.db|desktop\.ini)\Z)")


class Selection:
    """Checked when it is made, and listed when it is iterated."""

    def __init__(
        self,
        fetcher: S3Fetcher,
        prefix: str,
        suffix: str | Iterable[str],
        glob: str | None,
        in_folders: bool = False,
    ) -> None:
        is_one = isinstance(suffix, str) or not isinstance(suffix, Iterable)
        endings = [suffix] if is_one else list(suffix)
        if not all(isinstance(each, str) for each in endings):
            raise wrong_type("suffix", "a str or a tuple of them", suffix)
        self._fetcher, self._in_folders = fetcher, in_folders
        self._endings = tuple(str(each).lower() for each in endings)
        self._glob = check_optional("glob", glob, str, "a pattern, such as '**/*.jpg'") or ""
        if "://" in self._glob or self._glob.startswith("/"):
            raise InvalidArgumentError("glob is matched below the prefix: write it like '*/*.jpg'")
        self.prefix, self._suffix = prefix, suffix
        self.has_delta_log = False  # whether the listing has passed over a Delta Lake table's log
        self.root = str(requests_of(fetcher).parse(prefix, as_prefix=True))
        if (glob or in_folders) and self.root and not self.root.endswith("/"):
            self.root += "/"
        if not scheme_of(self.root) or scheme_of(self.root) == "file":
            self.root = re.sub(r"(?<=[^/:])/+\Z", "/", self.root)  # as a folder's listing has it

    def __repr__(self) -> str:
        """Ranks that ask for different objects, or with other keys, must not get each other's."""
        identity = requests_of(self._fetcher).identity(self.prefix, as_prefix=True)
        chosen = self.root, self._endings, self._glob, self._in_folders
        return repr((self._fetcher, identity, *chosen))

    def why_empty(self) -> str:
        ending = f" that end in {self._suffix!r}" if self._suffix else ""
        matching = f" that match {self._glob!r}" if self._glob else ""
        where = "in folders under" if self._in_folders else "under"
        has_pattern = not self._glob and re.search(r"[*\[]", self.root)
        hint = ". A pattern goes in glob=" if has_pattern else ""
        return f"there are no objects{ending}{matching} {where} {self.prefix!r}{hint}"

    def __iter__(self) -> Iterator[ObjectInfo]:
        example_of: dict[bool, str] = {}  # by whether it is in the folder that the prefix names
        for info in self._chosen():
            example_of.setdefault(info.url.startswith(f"{self.root}/"), info.url)
            if len(example_of) > 1 and not self.root.endswith("/"):
                raise InvalidArgumentError(self._why_ambiguous(example_of[False]))
            yield info

    def _why_ambiguous(self, other: str) -> str:
        parent, _, start = self.root.rpartition("/")
        return (
            f"{self.root!r} names a folder, and is also the start of {other!r}. For the folder, "
            f"write {self.root + '/'!r}. For both, write from_prefix({parent + '/'!r}, "
            f"glob={f'{{{start}*,{start}*/**}}'!r})"
        )

    def _chosen(self) -> Iterator[ObjectInfo]:
        matches = matcher(self._glob) if self._glob else None
        for info in _without_empty_parents(self._listed()):
            url, below = info.url, info.url.removeprefix(self.root)
            if _MARKER.search(url) or _OF_A_JOB.search(below):
                self.has_delta_log |= "_delta_log" in below.split("/")
                continue
            if self._in_folders and ("/" not in below.lstrip("/") or HIDDEN.search(below)):
                continue
            if url.lower().endswith(self._endings) and (not matches or matches(below.split("/"))):
                yield info

    def folder_of(self, url: str) -> str:
        return url.removeprefix(self.root).lstrip("/").partition("/")[0]

    def _listed(self) -> Iterable[ObjectInfo]:
        fetcher, requests = self._fetcher, requests_of(self._fetcher)
        prefix = self.prefix
        if self._glob or self._in_folders:
            prefix = self.root + re.split(r"[*?\[{]", self._glob)[0]
        has_own_list = overrides(fetcher, "list")
        listing = fetcher.list(prefix) if has_own_list else list_whole(fetcher, prefix)
        listing = iter(listing)  # some servers are known only by their first reply
        listing = itertools.chain(list(itertools.islice(listing, 1)), listing)
        backend = requests.backend_for(prefix)
        if backend.lists_in_order(backend.parse(prefix, as_prefix=True)):
            return listing
        return sorted(listing, key=lambda info: info.url)  # ranks must agree on the order


def _without_empty_parents(listing: Iterable[ObjectInfo]) -> Iterator[ObjectInfo]:
    """Hadoop's older clients mark the folder `a/` with an empty object `a`."""
    held: collections.deque[ObjectInfo] = collections.deque()
    undecided: list[ObjectInfo] = []  # each one's URL begins the next one's
    for info in listing:
        while undecided and info.url >= (folder := undecided[-1].url + "/"):
            if info.url.startswith(folder):
                held.remove(undecided[-1])
            undecided.pop()
        held.append(info)
        if info.size == 0 and not info.url.endswith("/"):
            undecided.append(info)
        while held and not (undecided and held[0] is undecided[0]):
            yield held.popleft()
    yield from held
