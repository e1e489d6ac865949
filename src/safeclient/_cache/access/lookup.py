"""One call's dealings with the cache: find the object, wait for it, or claim and download it."""

import math
import time

from safeclient._cache.access.claim import Claim
from safeclient._cache.access.read import confirm
from safeclient._cache.access.write import EntryWriter
from safeclient._cache.entry import Entry
from safeclient._cache.ledger.file import Ledger
from safeclient._cache.origin import Origin
from safeclient._cache.policy import PrefetchOptions
from safeclient._os.file_locks import Descriptor


class Lookup:
    """Each `with` block is one attempt, and lets go of the claim at its end."""

    def __init__(
        self,
        ledger: Ledger,
        digest: bytes,
        timeout: float,
        max_age: float,
        options: PrefetchOptions | None,
    ) -> None:
        self.digest = digest
        self.timeout = timeout
        self.claim: Claim | None = None
        self.size: int | None = None  # once the origin has told it
        self.ledger = ledger
        self._options = options
        self._fresh_since = time.time() - max_age
        self._stale: Entry | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        claim, self.claim = self.claim, None
        if claim:
            claim.close()

    @property
    def known_version(self) -> str | None:
        return self._stale.known_version() if self._stale else None

    def is_fresh(self, entry: Entry) -> bool:
        since = self._fresh_since
        return since == -math.inf or since <= entry.validated <= time.time()

    def find_or_claim(self, wait: bool = True, give_up_if_declined: bool = False) -> Entry | None:
        """Return a fresh entry, or else hold the claim. Neither, where the arguments allow it."""
        stall_timeout, fruitless = self.timeout, 0
        while True:
            entry = self.ledger.open(self.timeout).lockless_lookup(self.digest)[0]
            if entry and self.is_fresh(entry):
                return entry
            self.claim = claim = Claim(self.ledger, self.digest, self.timeout)
            if claim.take():
                entry = self.ledger.run(lambda txn: txn.find(self.digest), self.timeout)
                if entry and self.is_fresh(entry):
                    self.__exit__()
                    return entry
                self._stale = entry
                return None
            if not claim.is_current():  # it was published or swept as we opened it
                self.__exit__()
                continue
            began = time.monotonic()
            progressed, declined = claim.wait(stall_timeout) if wait else (False, False)
            self.__exit__()
            if not wait or (declined and give_up_if_declined):
                return None
            # A second owner gets a full wait too, but a row of failing owners does not.
            fruitless = 0 if progressed else fruitless + 1
            stall_timeout = (
                stall_timeout - (time.monotonic() - began) if fruitless > 1 else self.timeout
            )

    def fill(self) -> EntryWriter:
        assert self.claim
        return EntryWriter(self.ledger, self.claim, self.digest, self.timeout, self._options)

    def download(self, origin: Origin, expected: int | None) -> Entry | None:
        """Write the object into the claim. None if the stale entry turned out to be current."""
        assert self.claim
        fill, allocated = self.fill(), False

        def allocate(size: int) -> int:
            nonlocal allocated
            self.size, allocated = size, True
            return fill.reserve(size)

        if expected and (not self._stale or self.size):
            fill.reserve(expected)
        version = origin.write(self.known_version, allocate, self.claim.progress)
        if version is None:
            self.confirm()
            return None
        if not allocated:
            allocate(0)
        return fill.publish(version)

    def confirm(self) -> None:
        stale, claim = self._stale, self.claim
        assert stale and claim
        self.ledger.run(lambda txn: confirm(txn, stale, claim.made), self.timeout)
        self._fresh_since = -math.inf

    def keep_pin(self) -> Descriptor:
        """Take over the pin on what `download` has just published."""
        claim, self.claim = self.claim, None
        assert claim
        return claim.file
