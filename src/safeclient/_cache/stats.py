"""A cache's node-wide counts."""

from dataclasses import dataclass

from safeclient._cache.eviction import Evictor
from safeclient._cache.ledger.transaction import Transaction
from safeclient._cache.maintenance import run
from safeclient._cache.store import Store


@dataclass(frozen=True)
class CacheStats:
    """What all users of a cache folder have done since it was made, and what it holds now."""

    __module__ = "safeclient"

    hits: int
    """Reads that needed no download of their own, and no prefetch."""
    misses: int
    """All other reads, the first read of a prefetched object included."""
    uncached: int
    """Misses that were served without being kept, for lack of room."""
    evictions: int
    """Objects evicted."""
    prefetches: int
    """Objects fetched ahead of their read."""
    prefetches_evicted: int
    """Prefetched objects that were evicted before anyone read them."""
    entries: int
    """Objects held now."""
    bytes: int
    """All that counts against the limit: objects, downloads in flight and overhead."""
    limit: int
    """The limit in force."""

    @property
    def hit_rate(self) -> float:
        """Hits as a share of all reads, or 0 before the first."""
        return self.hits / max(self.hits + self.misses, 1)


def read_stats(store: Store) -> CacheStats:
    def read(txn: Transaction) -> CacheStats:
        header = txn.header
        Evictor(txn).clean_up()
        return CacheStats(
            hits=txn.hit_counters.totals()[0],
            misses=header.misses,
            uncached=header.uncached,
            evictions=header.evictions,
            prefetches=header.prefetches,
            prefetches_evicted=header.prefetches_evicted,
            entries=header.entries,
            bytes=header.used,
            limit=header.limit,
        )

    return run(store, read)
