"""A download's two steps in the ledger. `options` are those of a prefetch, and None for a read."""

import time

from safeclient._cache import syscalls
from safeclient._cache.access.claim import Claim
from safeclient._cache.entry import PREFETCHED, RETIRED, UNREAD, Entry
from safeclient._cache.eviction import Evictor
from safeclient._cache.layout import BLOCK, charge
from safeclient._cache.ledger.transaction import SpaceShortfall, Transaction
from safeclient._cache.policy import PrefetchOptions, was_just_read

_FILES_PER_SUBDIRECTORY = 1_000_000
_THRASHING = (
    "The cache %s thrashes: it has been refilled fifty times over with almost no hits. Unless each"
    " object is read only once, raise its limit."
)


def reserve(txn: Transaction, claim: Claim, options: PrefetchOptions | None, size: int) -> None:
    """Make the claim's file `size` bytes long, within the limit."""
    claim.path()  # a file that was removed from outside is in nobody's accounts
    _make_room(txn, Evictor(txn, spare_prefetched=bool(options)), claim, options, size)
    txn.resize_download(claim.fd, claim.size, size)
    claim.size = size


def _make_room(
    txn: Transaction, evictor: Evictor, claim: Claim, options: PrefetchOptions | None, size: int
) -> None:
    evictor.clean_up_if_due()
    mine = charge(claim.size)
    if (need := charge(size) - mine) > 0:
        if options and not txn.header.may_prefetch(charge(size), options, mine):
            raise SpaceShortfall(need, 0, txn.header.limit)
        evictor.make_room(need, mine)


def publish(
    txn: Transaction,
    claim: Claim,
    options: PrefetchOptions | None,
    stamp: bytes,
    crc: int,
    data: bytes | None,
) -> Entry:
    """Make the file an entry. With `data`, both steps are taken, with the writing between them."""
    evictor = Evictor(txn, spare_prefetched=bool(options))
    download = claim.path()
    if data is not None:
        _make_room(txn, evictor, claim, options, len(data))
        txn.fill_download(claim.fd, claim.size, data)
        claim.size = len(data)
    was_stolen = download != txn.layout.download(claim.digest)  # so its bytes may be out of date
    if not was_stolen and (replaced := txn.find(claim.digest)):
        txn.retire(replaced)
    offset = txn.free_slot(claim.digest, evictor.make_room)
    if not claim.size:
        evictor.make_room(BLOCK)
    if options:
        txn.count_prefetch(claim.size)
        state = PREFETCHED
    else:
        txn.count_miss()
        state = evictor.admit(claim.digest, claim.size, was_prefetched=False)
    entry = Entry(
        digest=claim.digest,
        size=claim.size,
        crc=crc,
        nonce=claim.nonce,
        subdirectory=claim.nonce % (txn.header.entries // _FILES_PER_SUBDIRECTORY + 1),
        state=RETIRED if was_stolen else state,
        flags=UNREAD if options else 0,
        prefetcher=txn.hit_counters.token,
        validated=claim.made,
        stamp=stamp,
        used=time.time() + (options.lease if options else 0),
        tick=txn.header.misses,
        offset=offset,
    )
    txn.publish(entry, download)
    claim.owned = False
    _warn_if_thrashing(txn)
    return entry


def bypass(txn: Transaction, digest: bytes, size: int) -> bool:
    """Count a miss as stored and evicted at once.

    Not if the object is here, is on its way or was just read, or if one of `size` would reside.
    """
    if txn.find(digest) or syscalls.stat(txn.layout.download(digest)):
        return False
    if was_just_read(txn.ghost(digest), txn.header.entries):  # and more readers may follow
        return False
    if not Evictor(txn).turn_away(digest, size):
        return False
    _warn_if_thrashing(txn)
    return True


def _warn_if_thrashing(txn: Transaction) -> None:
    if txn.starts_thrashing():
        layout = txn.layout
        txn.deferred.append(lambda: layout.warn(_THRASHING))
