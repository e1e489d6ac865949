"""Holding a dataset to the data as it was when the dataset was made.

A dataset's URLs carry what it knows of that moment, so that it reaches our code through any wrapper
or subclass of the fetcher.
"""

import time

from safeclient._backends.base import Context
from safeclient._cache.origin import WITHOUT_CREDENTIALS, Reader
from safeclient._cache.stamp import Revision, fingerprint_of
from safeclient._cache.store import Store
from safeclient._errors import ObjectChangedError, SafeClientError
from safeclient._http.context import RequestContext
from safeclient._util.arguments import ONCE


class Snapshot:
    def __init__(self, way_out: str, began: float | None = None) -> None:
        """`way_out` tells the user how to read data that is meant to change."""
        self.way_out, self.began = way_out, time.time() if began is None else began
        self.listing_is_comparable = True  # some servers list other ETags than they serve

    def url(self, url: str, listed: int | None = None) -> "SnapshotUrl":
        """`listed` is the fingerprint of the ETag that the dataset's listing gave."""
        held = SnapshotUrl(url)
        held.snapshot, held.listed = self, listed if self.listing_is_comparable else None
        return held

    def changed(self, context: Context) -> SafeClientError:
        return context.error(
            ObjectChangedError,
            "the data has changed since this job began to read it, and going on would mix two "
            f"versions. Start the job again. If the data is meant to change, {self.way_out}",
        )


class SnapshotUrl(str):
    snapshot: Snapshot
    listed: int | None

    def reader(self, identity: bytes = WITHOUT_CREDENTIALS.identity) -> Reader:
        return Reader(identity, self.snapshot.began, self.listed)

    def verify(self, context: Context, revision: Revision) -> None:
        """Raise unless the dataset began with this version."""
        if self.reader().began_with(revision):
            return
        if self.listed is not None and _listed_now(context) == self.listed:
            self.snapshot.listing_is_comparable = False
        else:
            raise self.snapshot.changed(context)


def held_in(url: object, store: Store | None) -> SnapshotUrl | None:
    """Any other `revalidate_after` says that the data never changes, or that it is meant to."""
    if type(url) is SnapshotUrl and (store is None or store.revalidate_after == ONCE):
        return url
    return None


def _listed_now(context: Context) -> int | None:
    def new_context() -> Context:
        return RequestContext(context.backend, context.url, context.metrics, context.timeout)

    listing = context.backend.list(new_context, recursive=False)
    etags = (info.etag for info in listing if info.url == str(context.url))
    return fingerprint_of(next(etags, ""))
