"""The check's prefix, reached by plain requests, with none of safeclient's ways round a store."""

import abc
import concurrent.futures
import time
from collections.abc import Callable
from typing import NamedTuple

from safeclient._backends.rest import Request
from safeclient._concurrency.wait import block_on
from safeclient._fetcher.base import requests_of
from safeclient._http.source import UploadSource

_MOST_ROUNDS = 12  # a version can appear as another goes, and a folder goes after what it holds


class Leftover(NamedTuple):
    """An object, a version, an unfinished upload or a folder."""

    key: str
    remove: Callable[[], object]


class Place(abc.ABC):
    kind: str  # as the contract suite calls it
    checksums: tuple[str, ...]  # that a write can carry

    def __init__(self, fetcher, root):
        self.fetcher, self.root = fetcher, root
        self.backend = requests_of(fetcher).backend_for(root)
        self.url = self.backend.parse(root, as_prefix=True)
        self.prefix = self.url.key
        self.folder = self.prefix.removesuffix("/")  # the key of a folder that the store has made
        self.unlisted = set()

    @abc.abstractmethod
    def put(self, name, data, create_only=False, wrong_checksum=None):
        """False if the store refuses it."""

    @abc.abstractmethod
    def begin_in_parts(self, name, data):
        """Begins a create-only upload. Returns the function that ends it, as `put` ends."""

    @abc.abstractmethod
    def versions(self):
        """A `Leftover` for each version of each object whose key starts with `folder`."""

    def secrets(self):
        """Those that no variable may hold, such as a profile's."""
        return ()

    def leftovers(self):
        return self.versions()

    def remove_all(self):
        """Returns what stays, and why."""
        failures = []
        for _ in range(_MOST_ROUNDS):
            found = self._own_leftovers()
            if not found:
                time.sleep(0.3)  # the server may still be storing a killed test's last request
                if not (found := self._own_leftovers()):
                    return []
            with concurrent.futures.ThreadPoolExecutor(16) as pool:
                failures = list(filter(None, pool.map(_failure_to_remove, found)))
            if len(failures) == len(found):
                break
        return failures or [f"{each.key} comes back" for each in self._own_leftovers()]

    def _own_leftovers(self):
        """A server may ignore a listing's prefix."""
        return [each for each in self.leftovers() if f"{each.key}/".startswith(self.prefix)]


class RestPlace(Place):
    """GCS and Azure, whose backends lend their credentials and connections."""

    def send(self, method, url, headers=(), body=b"", statuses=range(200, 300)):
        context = requests_of(self.fetcher).context_for(f"{self.root}request")
        request = Request(method, url, tuple(headers), UploadSource.of(body))
        return block_on(self.backend.call(context, request, lambda reply: reply, statuses))

    def is_accepted(self, *request):
        return self.send(*request, statuses=[200, 201, 400, 409, 412]).status < 300


def _failure_to_remove(leftover):
    try:
        leftover.remove()
    except Exception as error:
        return f"{leftover.key}: {type(error).__name__}: {error}"
    return None
