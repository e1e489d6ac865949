"""Fetching ahead without sending requests that there is no room for.

An object's size is known only once its response starts. So a prefetch first reserves the usual
size, or the true one if it has been refused before, and corrects that when it learns better.
"""

from safeclient._cache import policy
from safeclient._cache.entry import PASSING
from safeclient._cache.fill import NoRoomError
from safeclient._cache.layout import charge
from safeclient._cache.origin import Origin
from safeclient._cache.request import Request
from safeclient._cache.room import is_tidy_due

_SIZES_KEPT = 1024


class Prefetches:
    """One process's prefetches."""

    def __init__(self) -> None:
        self._refused: dict[bytes, int] = {}

    def fetch(self, request: Request, origin: Origin) -> bool:
        file = request.ledger.open(request.timeout)
        entry, tick, _ = file.glance(request.digest)
        if entry and request.is_fresh(entry):
            if entry.state == PASSING or request.ledger.lru:
                file.touch(entry, tick)  # to stay until its read
            return True
        header = file.read_header()
        expected = self._refused.get(request.digest, header.usual_prefetch if header else 0)
        if header and not is_tidy_due(header):
            ahead = header.prefetched + header.reserved
            if not policy.may_prefetch(charge(expected), ahead, header.capacity):
                return False
        try:
            with request:
                if not request.find_or_claim(wait=False) and request.claim:
                    request.download(origin, expected)
        except NoRoomError:
            if request.size is not None:
                if len(self._refused) >= _SIZES_KEPT:
                    self._refused.clear()
                self._refused[request.digest] = request.size
            return False
        self._refused.pop(request.digest, None)
        return True
