"""Asking a stream's remote for its index, its files and their ETags."""

import collections
import filecmp
import functools
import itertools
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from safeclient._backends.base import Context, NotModified, Version
from safeclient._backends.file_source import file_etag
from safeclient._concurrency.wait import block_on
from safeclient._errors import (
    AccessDeniedError,
    CredentialsError,
    NoProgressError,
    NotFoundError,
    SafeClientError,
    from_os_error,
)
from safeclient._interrupts import ignoring, unless_interrupt
from safeclient._local_files import atomic_file
from safeclient._local_files.file_locks import Descriptor
from safeclient._look_ahead.window import fetch_all
from safeclient._transfer import download
from safeclient._transfer.range_reader import current_version
from safeclient.streaming._download import (
    Downloader,
    as_streaming_reads,
    scheme_of,
    shown,
    trying_both_keys,
    with_retries,
    without_file_scheme,
)
from safeclient.streaming._node.shared_state import digest

T = TypeVar("T")

INDEX = "index.json"
_REQUESTS_AT_ONCE = 32
# Millions of per-sample files may lie beside the shards. A listing is left after this many entries.
_ENTRIES_FOR_EACH_FILE, _ENTRIES_AT_LEAST = 10, 3000


@dataclass
class Source:
    """A passing view of one stream. Both folders include its split."""

    remote: str
    local: str
    downloader: Downloader
    timeout: float
    download_retry: int
    request_file: Callable[[str, str], None]
    """The stream's own way to download a name to a path relative to `local`."""
    is_redirected: bool
    """Whether a subclass decides where the files come from."""
    on_progress: Callable[[], None] = lambda: None

    @property
    def tells_versions(self) -> bool:
        return not self.is_redirected and bool(self.downloader.requests_for(self.remote))

    @property
    def is_a_folder(self) -> bool:
        return scheme_of(self.remote) in ("", "file")

    def names(self) -> tuple[str, str]:
        """Digests of where the data is, and of who asks for it."""
        url = as_streaming_reads(self._url(INDEX))
        if requests := self.downloader.requests_for(url):
            return digest(requests.cache_name(url)), requests.identity(url)
        return digest(url), ""

    def shown(self, name: str = "") -> str:
        return shown(self._url(name))

    def path(self, name: str) -> str:
        return os.path.join(self.local, name)

    def is_original(self, name: str) -> bool:
        """Whether links make the file in `local` the remote's own, which must not be touched."""
        url, (folder, base) = self._url(name), os.path.split(self.path(name))
        if scheme_of(url) not in ("", "file"):
            return False
        ours = os.path.join(os.path.realpath(folder), base)
        return os.path.realpath(without_file_scheme(url)) == ours

    def is_copy_of(self, name: str, etag: str) -> bool:
        """For a remote that is a folder: whether `local` has the bytes of that version."""
        if not (self.is_a_folder and etag):
            return False
        original = without_file_scheme(self._url(name))
        with ignoring(OSError):
            filecmp.clear_cache()  # which goes by sizes and times
            is_same = filecmp.cmp(original, self.path(name), shallow=False)
            return is_same and file_etag(os.stat(original)) == etag
        return False

    def read_index(self) -> tuple[bytes, str]:
        """Its bytes, and its ETag if that can be known."""
        if not self.tells_versions:
            return with_retries(self._read_index_blindly, self.download_retry), ""
        read = functools.partial(self.request, _read, INDEX)
        data, version = with_retries(read, self.download_retry)
        return data, version.etag

    def _read_index_blindly(self) -> bytes:
        try:
            with atomic_file.staging(self.local, INDEX) as stage:
                staged = os.path.join(stage, INDEX)
                self.request_file(INDEX, os.path.relpath(staged, self.local))
                return Path(staged).read_bytes()
        except OSError as error:
            raise from_os_error(error, f"Cannot read {self.shown(INDEX)}") from error.__cause__

    def etag_of(self, name: str, last_seen: str | None = None) -> str:
        """By a request that is conditional on `last_seen`, and brings one byte at most."""

        def ask(context: Context) -> str:
            try:
                return block_on(current_version(context, last_seen)).etag
            except NotModified:
                return last_seen or ""

        return with_retries(functools.partial(self.request, ask, name), self.download_retry)

    def asked_etags(self, names: Collection[str], last_seen: Mapping[str, str]) -> dict[str, str]:
        """By a request each. A file that is missing or refused is left out: its read will raise."""

        def ask(name: str) -> str:
            try:
                return self.etag_of(name, last_seen.get(name))
            except (NotFoundError, AccessDeniedError) as error:
                if isinstance(error, CredentialsError):
                    raise
                return ""
            finally:
                self.on_progress()

        etags = fetch_all(ask, names, _REQUESTS_AT_ONCE)
        return {name: etag for name, etag in zip(names, etags, strict=True) if etag}

    def listed_etags(self, names: Collection[str]) -> dict[str, str]:
        """As many as listings give, which is none where the store or the role cannot list."""
        found: dict[str, str] = {}
        try:
            if not self._list("", names, found):
                by_folder = collections.defaultdict(list)
                for name in set(names) - found.keys():
                    by_folder[os.path.dirname(name)].append(name)
                for group in by_folder.values():
                    if len(group) > 1:
                        start = os.path.commonprefix(group)  # noqa: RUF071
                        self._list(start, group, found)
        except unless_interrupt(SafeClientError) as error:
            if isinstance(error, NoProgressError | CredentialsError):
                raise
        return {name: etag for name, etag in found.items() if etag}

    def _list(self, start: str, names: Collection[str], found: dict[str, str]) -> bool:
        """Add those of `names` that begin with `start`. False if the listing was too long."""
        folder = as_streaming_reads(self._url(""))
        requests = self.downloader.requests_for(folder)
        assert requests, "only for a source that tells versions"
        backend = requests.backend_for(folder)
        root = str(backend.parse(folder, as_prefix=True))
        prefix = backend.parse(folder + start, as_prefix=True)
        new_context = functools.partial(requests.context, backend, prefix, self.timeout)
        listing = backend.list(new_context, any("/" in name[len(start) :] for name in names))
        wanted = set(names)
        most = _ENTRIES_AT_LEAST + _ENTRIES_FOR_EACH_FILE * len(wanted)
        for each in itertools.islice(listing, most):
            self.on_progress()
            if (name := each.url.removeprefix(root)) in wanted:
                found[name] = each.etag
                wanted.remove(name)
                if not wanted:
                    return True
        return next(listing, None) is None

    def _url(self, name: str) -> str:
        return os.path.join(self.remote, name)

    def request(self, call: Callable[[Context], T], name: str) -> T:
        """Make `call` on the context of one file."""

        def at(url: str) -> T:
            requests = self.downloader.requests_for(url)
            assert requests, "only for a source that tells versions"
            context = requests.context_for(url, self.timeout)
            context.on_progress = lambda count: self.on_progress()
            return call(context)

        return trying_both_keys(at, self._url(name))


def _read(context: Context) -> tuple[bytes, Version]:
    return block_on(download.read(context))


def save(context: Context, staged: str) -> Version:
    """Make one attempt to download into a staging folder. Returns the version that came."""
    with Descriptor(staged, os.O_RDWR | os.O_CREAT, 0o666) as file:
        version = block_on(download.write(context, file.fd))
        os.close(os.dup(file.fd))  # NFS reports a failed write only on a close
    return version
