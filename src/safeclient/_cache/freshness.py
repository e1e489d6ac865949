"""Whether a cached object may be served without asking the store. Nothing here does I/O.

Invariant: each identity in a record's stamp has seen that version at the record's time of
validation, or later.
"""

import math
import time
from typing import NamedTuple

from safeclient._cache import stamp
from safeclient._cache.entry import Entry
from safeclient._cache.origin import Reader
from safeclient._cache.stamp import NOBODY, Stamp
from safeclient._util.arguments import ONCE, RevalidateAfter


class Freshness(NamedTuple):
    since: float = -math.inf  # an earlier check does not count
    max_age: float = math.inf
    is_checked: bool = True

    @classmethod
    def of(cls, revalidate_after: RevalidateAfter, since: float) -> "Freshness":
        if revalidate_after is None:
            return IMMUTABLE
        return cls(since=since) if revalidate_after == ONCE else cls(max_age=revalidate_after)

    def at(self, now: float) -> "Freshness":
        """For a call that may wait: a check that another makes meanwhile is good enough."""
        if self.max_age == math.inf:
            return self
        return self._replace(since=max(self.since, now - self.max_age), max_age=math.inf)

    def accepts(self, entry: Entry, reader: Reader) -> bool:
        if not self.is_checked:
            return True
        if reader.began:
            if not reader.began_with(stamp.unpack(entry.stamp).revision):
                return False
            if reader.listed is not None:  # the listing was the check
                return True
        return self._is_recent(entry, reader) and stamp.is_seen_by(entry.stamp, reader.identity)

    def confirmed(self, entry: Entry, reader: Reader, when: float) -> Entry:
        """The record once the store has told `reader`, at `when` or later, that it is current."""
        revision, seen_by, _ = stamp.unpack(entry.stamp)
        if self._is_recent(entry, reader) and entry.validated <= when:
            # The time stays, so that jobs with different credentials keep each other's checks.
            other = seen_by[1] if seen_by[0] == reader.identity else seen_by[0]
            return entry._replace(stamp=Stamp(revision, (reader.identity, other), True).pack())
        packed = Stamp(revision, (reader.identity, NOBODY), True).pack()
        return entry._replace(validated=when, stamp=packed)

    def _is_recent(self, entry: Entry, reader: Reader) -> bool:
        validated = entry.validated
        is_of_this_job = validated >= self.since and validated >= reader.began
        return is_of_this_job and 0 <= time.time() - validated < self.max_age


IMMUTABLE = Freshness(is_checked=False)


def doubted(entry: Entry) -> Entry:
    """The record of an object that every reader has to check again."""
    return entry._replace(stamp=stamp.unpack(entry.stamp)._replace(seen_by=(NOBODY, NOBODY)).pack())
