"""The public face of the cache."""

import contextlib
import os
from pathlib import Path
from typing import Any, Literal

from safeclient import _migrations
from safeclient._cache import maintenance
from safeclient._cache.entry import new_hash
from safeclient._cache.layout import default_directory, warn_once_if_unsuitable
from safeclient._cache.ledger.header import NO_LIMIT
from safeclient._cache.stats import CacheStats, read_stats
from safeclient._cache.store import Store
from safeclient._errors import InvalidArgumentError, NoSpaceError
from safeclient._job.pickling import JobOnly, unwrapped
from safeclient._util.arguments import ONCE, RevalidateAfter, check_revalidate_after
from safeclient._util.sizes import format_size, parse_size
from safeclient._util.variables import CACHE_LIMIT, first_set

_SMALLEST_LIMIT = 64 * 1024
_LARGEST_LIMIT = 1 << 60


class Cache:
    """A folder of downloaded objects, shared by all of a user's processes on a node.

    It never takes more than `limit`, needs no clean-up after a kill, and can be forked and pickled.
    Building one creates the folder and sets its limit for everyone who uses it.

    Args:
        directory: The folder, on a local disk. None is `SAFECLIENT_CACHE_DIR`, or else a
            folder of the user's own in the system's temporary folder.
        limit: Bytes, or text like "50gb". None is `SAFECLIENT_CACHE_LIMIT`.
        policy: "auto" suits shuffled epochs as well as skewed reads; "lru" evicts the least
            recently used.
        revalidate_after: With "once", an object that was cached before this `Cache` was made is
            checked with the store before its first use. A number checks any object that was last
            checked more than that many seconds ago. None never checks.
    """

    __module__ = "safeclient"

    def __init__(
        self,
        directory: str | os.PathLike[str] | None = None,
        limit: int | str | None = None,
        policy: Literal["auto", "lru"] = "auto",
        revalidate_after: float | Literal["once"] | None = "once",
    ) -> None:
        name = "the cache's limit"
        if limit is None:
            name, limit = CACHE_LIMIT, first_set(os.environ, CACHE_LIMIT)
            if not limit:
                raise InvalidArgumentError(
                    f"a cache needs a limit: pass one, such as '50gb', or set {CACHE_LIMIT}"
                )
        self._limit = parse_size(limit, name)
        if not _SMALLEST_LIMIT <= self._limit <= _LARGEST_LIMIT:
            raise InvalidArgumentError(
                f"{name} must be from {format_size(_SMALLEST_LIMIT)} to"
                f" {format_size(_LARGEST_LIMIT)}, not {limit!r}; a plain number counts bytes"
            )
        self._policy = str(policy).strip().lower()
        if self._policy not in ("auto", "lru"):
            raise InvalidArgumentError(f"policy must be 'auto' or 'lru', not {policy!r}")
        revalidate_after = check_revalidate_after(revalidate_after)
        new_hash()  # a Python without the hash fails here, not in a worker
        self._directory = resolve_directory(directory)
        lru = self._policy == "lru"
        self._store = Store(str(self._directory), self._limit, lru, revalidate_after)
        # On a full disk, reads go uncached until there is room for the ledger.
        with contextlib.suppress(NoSpaceError):
            self._store.layout.translating_errors(self._store.layout.create)
            warn_once_if_unsuitable(str(self._directory))  # first: locks may fail or hang there
            self._limit = maintenance.set_limit(self._store, self._limit)

    @property
    def directory(self) -> Path:
        """The folder, as an absolute path."""
        return self._directory

    @property
    def limit(self) -> int:
        """The limit that this object was built with, in bytes. `stats()` has the one in force."""
        return self._limit

    def stats(self) -> CacheStats:
        """Counts for all processes that have used the folder."""
        return read_stats(self._store)

    def __getstate__(self) -> dict[str, Any]:
        # A stored pickle is loaded by another job, which has to check everything again.
        store = {"_store": self._store.arguments, "began": JobOnly(self._store.began, None)}
        return vars(self) | {"_directory": str(self._directory)} | store

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_migrations.cache_state(state), _directory=Path(state["_directory"]))
        directory, limit, lru, revalidate_after = vars(self)["_store"]
        began = unwrapped(vars(self).pop("began"))
        self._store = Store(directory, limit, lru, revalidate_after, began)

    def __repr__(self) -> str:
        return f"Cache({str(self._directory)!r}, {self._limit}, policy={self._policy!r})"


def open_keeping_limit(
    directory: str | os.PathLike[str] | None, revalidate_after: RevalidateAfter = ONCE
) -> Cache:
    """For a user who names no limit, and so must not lift another's."""
    return Cache(directory, NO_LIMIT, revalidate_after=revalidate_after)


def default_cache(limit: str) -> Cache:
    """For a reader that was given none. `limit` is for a folder that has no limit yet."""
    if first_set(os.environ, CACHE_LIMIT):
        return Cache()
    cache = open_keeping_limit(None)
    return Cache(None, limit) if cache.limit == NO_LIMIT else cache


def store_of(cache: Cache) -> Store:
    """What the fetcher, the adapters and the commands may use of a cache."""
    return cache._store  # noqa: SLF001, RUF100


def resolve_directory(directory: str | os.PathLike[str] | None) -> Path:
    if directory is None:
        return default_directory()
    text = os.fsdecode(directory) if isinstance(directory, str | os.PathLike) else ""
    if not text.strip() or "://" in text or "\0" in text:
        raise InvalidArgumentError(f"the cache needs a local folder or None, not {directory!r}")
    return Path(os.path.abspath(os.path.expanduser(text)))
