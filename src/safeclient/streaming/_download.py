"""Which downloader a remote goes to, how often it is tried, and how its failures read."""

import contextlib
import functools
import itertools
import logging
import os
import re
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import safeclient
from safeclient._backends.stores import REMOTE_SCHEMES
from safeclient._concurrency.thread_pool import Task
from safeclient._concurrency.wait import check_cancelled, is_cancelled, polls
from safeclient._errors import (
    AccessDeniedError,
    IntegrityError,
    InvalidArgumentError,
    NoProgressError,
    NoSpaceError,
    NotFoundError,
    ObjectChangedError,
    SafeClientError,
    TransferError,
    from_os_error,
)
from safeclient._fetcher.any_store import Fetcher
from safeclient._fetcher.base import requests_of
from safeclient._fetcher.requests import Requests
from safeclient._fetcher.s3 import S3Fetcher, default_fetcher, local_files, pickles_keys
from safeclient._http.retry import NEVER, RetryPolicy, retry
from safeclient._interrupts import unless_interrupt
from safeclient._job import signed_urls
from safeclient._local_files.atomic_file import staging
from safeclient._local_files.partial_files import last_write
from safeclient._util.arguments import check_optional
from safeclient._util.text import printable, without_secrets
from safeclient.streaming._compat import upstream

T = TypeVar("T")
Hook = Callable[[str, str, float], object]

_PERMANENT = (NotFoundError, AccessDeniedError, InvalidArgumentError, NoSpaceError)
_REMOVED_FROM_OUTSIDE = RetryPolicy(tries=11, immediate=11)  # a local file, in mid-download
_OURS: dict[type[OSError], type[SafeClientError]] = {
    FileNotFoundError: NotFoundError,
    PermissionError: AccessDeniedError,
    TimeoutError: NoProgressError,
}
_SCHEME = re.compile(r"([a-z][a-z0-9+.-]*)://|(dbfs):/", re.IGNORECASE)
S3_SCHEMES = ("s3", "s3a")

_log = logging.getLogger("safeclient.streaming")
_failed_prefetches = itertools.count(1)


def scheme_of(remote: str) -> str:
    match = _SCHEME.match(remote)
    return (match[1] or match[2]).lower() if match else ""


def shown(remote: str) -> str:
    """A remote as a message may show it: streaming takes sftp passwords in the URL."""
    plain = scheme_of(remote) in (*S3_SCHEMES, "")
    return printable(remote if plain else without_secrets(remote))


def as_streaming_reads(remote: str) -> str:
    """streaming drops all the slashes between a bucket and its key."""
    return re.sub(r"^((?:s3a?|gs|azure)://[^/]*/)/+", r"\1", remote, flags=re.IGNORECASE)


def trying_both_keys(request: Callable[[str], T], remote: str) -> T:
    """A key may really begin with a slash."""
    try:
        return request(as_streaming_reads(remote))
    except NotFoundError:
        if as_streaming_reads(remote) == remote:
            raise
        return request(remote)


def without_file_scheme(remote: str) -> str:
    if scheme_of(remote) != "file":
        return remote
    return urllib.parse.unquote(urllib.parse.urlsplit(remote).path)


def stall_timeout(timeout: float) -> float:
    """How long to watch another's download stand still. Its own timeout tells more, so wait."""
    return 1.25 * timeout + 1


def with_retries(attempt: Callable[[], T], download_retry: int) -> T:
    """Try `download_retry` times in all, as streaming counts, unless trying again cannot help."""
    policy = RetryPolicy(tries=download_retry, first_pause=0.4)

    def classify(error: Exception) -> RetryPolicy:
        if isinstance(error, NotFoundError) and not error.url:
            return _REMOVED_FROM_OUTSIDE
        if not isinstance(error, SafeClientError) or isinstance(error, _PERMANENT):
            return NEVER
        # The fetcher has started such a download over already, as often as it is worth.
        is_exhausted = error.url and isinstance(error, IntegrityError | ObjectChangedError)
        return NEVER if is_exhausted else policy

    return retry(attempt, classify)


@contextlib.contextmanager
def logging_failure(url: str) -> Iterator[None]:
    """Around a prefetch, whose error nobody raises. The 1st, 2nd, 4th and so on are warnings."""
    try:
        yield
    except unless_interrupt(Exception) as error:
        if not is_cancelled():
            level = logging.WARNING if next(_failed_prefetches).bit_count() == 1 else logging.DEBUG
            _log.log(level, "A prefetch of %s failed: %s", shown(url), str(error))
        raise


@dataclass(frozen=True)
class Downloader:
    """A user's choice of `fetcher=` or `download_file=`. With neither, the default fetcher."""

    fetcher: "safeclient.S3Fetcher | None" = None
    hook: Hook | None = None

    @classmethod
    def chosen(cls, fetcher: "safeclient.S3Fetcher | None", hook: Hook | None) -> "Downloader":
        if hook is safeclient.download_file:
            hook = None
        check_optional("fetcher", fetcher, safeclient.S3Fetcher, "an S3Fetcher or a Fetcher")
        check_optional("download_file", hook, Callable, "a function of (remote, local, timeout)")
        if fetcher is not None and hook is not None:
            raise InvalidArgumentError("Give either fetcher or download_file, not both")
        return cls(fetcher, hook)

    @classmethod
    def named_in(cls, arguments: Mapping[str, Any]) -> "Downloader":
        return cls(arguments.get("fetcher"), arguments.get("download_file"))

    def as_arguments(self) -> dict[str, Any]:
        """Plain data for a pickle. It is empty for the default fetcher."""
        is_default = self == Downloader()
        return {} if is_default else {"fetcher": self.fetcher, "download_file": self.hook}

    def uses_a_fetcher_for(self, remote: str) -> bool:
        """Only a `Fetcher` that the user gave takes the other stores from streaming."""
        schemes = REMOTE_SCHEMES if isinstance(self.fetcher, Fetcher) else S3_SCHEMES
        return self.hook is None and scheme_of(remote) in schemes

    def requests_for(self, remote: str) -> Requests | None:
        """None where other code than ours downloads, which tells no versions."""
        download = type(self.fetcher).download_file if self.fetcher else S3Fetcher.download_file
        if self.hook or download not in (S3Fetcher.download_file, Fetcher.download_file):
            return None
        if scheme_of(remote) in ("", "file"):
            return requests_of(local_files)
        if self.uses_a_fetcher_for(remote):
            return requests_of(self.fetcher or default_fetcher())
        return None

    def prepare_for_workers(self, remote: str) -> None:
        if self.uses_a_fetcher_for(remote):
            requests_of(self.fetcher or default_fetcher()).prepare_for_workers(remote)

    def withholding_secret(self, state: Any, name: str) -> Any:
        """A pickle's state, in which the secret of one URL reaches only the job's workers."""
        is_asked_for = self.fetcher is not None and pickles_keys(self.fetcher)
        if is_asked_for or not isinstance(state, dict) or name not in state:
            return state
        return state | {name: signed_urls.for_pickle(state[name])}

    def fetch(
        self,
        remote: str,
        staged: str,
        timeout: float,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        """Make one attempt to download into a staging folder."""
        is_local = self.hook is None and scheme_of(remote) in ("", "file")
        if is_local or self.uses_a_fetcher_for(remote):
            download = (self.fetcher or safeclient).download_file
            trying_both_keys(lambda url: download(url, staged, timeout), remote)
            return
        hook = upstream.download_with_streaming if self.hook is None else self.hook
        os.makedirs(os.path.dirname(staged), exist_ok=True)
        # On another thread, because foreign code may never return.
        call = Task(functools.partial(hook, remote, staged, timeout)).start()
        failure, written = f"Cannot download {shown(remote)}", 0.0

        def progress() -> float:
            nonlocal written
            if written < (written := last_write(os.path.dirname(staged))):
                on_progress()
            return written

        # It cannot be cancelled either, and needs its staging folder until it ends.
        if not any(call.wait() for _ in polls(stall_timeout(timeout), progress, cancellable=False)):
            raise NoProgressError(f"{failure}: nothing was written for {timeout:g} s")
        if call.error:
            check_cancelled()
            raise _restate(call.error, failure, remote) from call.take_error()
        if not Path(staged).is_file():
            kind = TransferError if Path(staged).parent.is_dir() else NotFoundError  # removed
            raise kind(f"{failure}: download_file returned without writing the file")

    def fetch_whole(self, remote: str, local: str, timeout: float) -> None:
        """Make one attempt, after which `local` is complete or absent."""
        whole_or_absent(lambda staged: self.fetch(remote, staged, timeout), local)


def whole_or_absent(fetch: Callable[[str], None], local: str) -> None:
    """Have `fetch` write to a staging folder, and give the result the name `local`."""
    folder, name = os.path.split(os.path.abspath(local))
    with staging(folder, name) as stage:
        fetch(os.path.join(stage, name))
        os.replace(os.path.join(stage, name), local)


def _restate(error: BaseException, failure: str, remote: str) -> Exception:
    """Name the object, in a class that a DataLoader can raise again in the training process."""
    if isinstance(error, OSError) and error.errno and not isinstance(error, SafeClientError):
        return from_os_error(error, failure)
    reason = printable(str(error).replace(remote, shown(remote)))
    kinds = (ours for theirs, ours in _OURS.items() if isinstance(error, theirs))
    restated = next(kinds, TransferError)(f"{failure}: {type(error).__name__}: {reason}")
    restated.url = shown(remote)
    return restated
