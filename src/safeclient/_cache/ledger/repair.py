"""Making the ledger agree with the folder again, in place and in constant memory.

This is the only scan. It follows damage, a reboot or `safeclient cache verify`, and starts over if
it is killed.
"""

import contextlib
import os

from safeclient._cache import syscalls
from safeclient._cache.entry import RESIDENT, RETIRED, UNCHECKED, Entry, from_file_name
from safeclient._cache.layout import BLOCK
from safeclient._cache.ledger import table
from safeclient._cache.ledger.header import TABLE_AT
from safeclient._cache.ledger.transaction import Transaction
from safeclient._interrupts import ignoring


def repair(txn: Transaction, new_boot: bytes | None = None) -> None:
    """After a boot, each file has to pass its checksum before its next use."""
    txn.start_repair(max((os.fstat(txn.fd).st_size - TABLE_AT) // BLOCK, 1))
    for bucket in range(txn.header.buckets):
        txn.restore_page(bucket, _true_records(txn, bucket, UNCHECKED if new_boot else 0))
    txn.sweep_downloads()
    for subdirectory, path in txn.layout.subdirectories().items():
        with contextlib.suppress(FileNotFoundError), os.scandir(path) as files:
            for number, file in enumerate(files):
                entry = from_file_name(file.name, subdirectory)
                if entry and file.is_file(follow_symlinks=False) and not txn.current(entry):
                    _adopt(txn, entry)
                if not number % 256:
                    txn.save()
    txn.finish_repair(new_boot)


def compact(txn: Transaction) -> None:
    """Give back the overhead of a cache that once held far more objects than it does now."""
    header = txn.header
    if header.buckets == 1 or header.entries * 4 > header.buckets * table.LOAD:
        return
    entries = [entry for bucket in range(header.buckets) for entry in txn.page(bucket).entries()]
    txn.start_repair(1)
    txn.restore_page(0, [])
    for entry in entries:
        txn.restore(entry)
    for path in txn.layout.subdirectories().values():
        with ignoring(OSError):
            os.rmdir(path)
    repair(txn)


def _true_records(txn: Transaction, bucket: int, flags: int) -> list[Entry]:
    kept: list[Entry] = []
    for entry in table.Page(txn.fd, bucket, is_trusted=False).intact_entries():
        low, high = sorted(table.candidate_buckets(entry.digest, txn.header.buckets))
        if bucket in (low, high) and syscalls.stat(entry.path(txn.layout.root)):
            earlier = txn.page(low).with_digest(entry.digest) if low < bucket else ()
            if not any(entry.same_file(other) for other in (*kept, *earlier)):
                kept.append(entry._replace(flags=entry.flags | flags))
    return kept


def _adopt(txn: Transaction, entry: Entry) -> None:
    if rival := txn.find(entry.digest):
        entry = entry._replace(state=RETIRED)
        if rival.state == RESIDENT and not rival.validated:  # adopted too: either may be the newer
            txn.update(rival, rival._replace(state=RETIRED))
    txn.restore(entry)
