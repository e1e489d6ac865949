"""Making the ledger agree with the folder again, in place and in constant memory.

This is the only scan. It follows damage, a reboot or `safeclient cache verify`, and starts over if
it is killed.
"""

import contextlib
import os

from safeclient._cache import syscalls
from safeclient._cache.entry import RESIDENT, RETIRED, UNCHECKED, Entry, from_file_name
from safeclient._cache.layout import BLOCK, charge
from safeclient._cache.ledger import table
from safeclient._cache.ledger.header import BUCKET_CHARGE, REPAIR, TABLE_AT
from safeclient._cache.ledger.table import Page
from safeclient._cache.ledger.transaction import Transaction


def repair(txn: Transaction, distrust: bool = False) -> None:
    """With `distrust`, each file has to pass its checksum before its next use."""
    header = txn.header
    header.history.expect_cold_misses()
    txn.save(REPAIR)
    size = os.fstat(txn.fd).st_size
    header.buckets = max((size - TABLE_AT) // BLOCK, 1)
    if size > TABLE_AT + header.buckets * BLOCK:
        syscalls.ftruncate(txn.fd, TABLE_AT + header.buckets * BLOCK)
    header.entries = header.stored = header.resident = header.prefetched = 0
    for bucket in range(header.buckets):
        _keep_true_records(txn, bucket, UNCHECKED if distrust else 0)
        txn.save(REPAIR)  # shows waiters that this is making progress
    txn.sweep_downloads()
    for subdirectory in txn.layout.subdirectories():
        _adopt_unrecorded_files(txn, subdirectory)
    measure_folders(txn)
    txn.save()


def _keep_true_records(txn: Transaction, bucket: int, flags: int) -> None:
    kept: list[Entry] = []
    for entry in Page(txn.fd, bucket).intact_entries():
        candidates = table.candidate_buckets(entry.digest, txn.header.buckets)
        if bucket not in candidates or not syscalls.stat(entry.path(txn.layout.root)):
            continue
        earlier = (
            txn.page(min(candidates)).with_digest(entry.digest) if min(candidates) < bucket else ()
        )
        if not any(entry.same_file(other) for other in (*kept, *earlier)):
            kept.append(entry._replace(flags=entry.flags | flags))
            txn.header.count(entry, +1)
    table.write_page(txn.fd, bucket, kept)


def _adopt_unrecorded_files(txn: Transaction, subdirectory: int) -> None:
    with (
        contextlib.suppress(FileNotFoundError),
        os.scandir(txn.layout.subdirectory(subdirectory)) as files,
    ):
        for number, file in enumerate(files):
            entry = from_file_name(file.name, subdirectory)
            if entry and file.is_file(follow_symlinks=False) and not txn.current(entry):
                _adopt(txn, entry)
            if not number % 256:
                txn.save(REPAIR)


def _adopt(txn: Transaction, entry: Entry) -> None:
    header = txn.header
    if rival := txn.find(entry.digest):
        entry = entry._replace(state=RETIRED)
        if rival.state == RESIDENT and not rival.validated:  # adopted too: either may be the newer
            header.resident -= rival.charge
            syscalls.pwrite(txn.fd, rival._replace(state=RETIRED).pack(), rival.offset)
    txn.place_during_repair(entry)


def measure_folders(txn: Transaction) -> None:
    """Charge for folders that have outgrown their allowance; most file systems never shrink one."""
    layout, header = txn.layout, txn.header
    subdirectories = sum(
        _size_of(layout.subdirectory(subdirectory)) for subdirectory in layout.subdirectories()
    )
    allowance = BLOCK + header.buckets * (BUCKET_CHARGE - BLOCK)
    incoming = _size_of(layout.incoming)
    header.folder_excess = max(subdirectories - allowance, 0) + max(incoming - BLOCK, 0)


def _size_of(folder: str) -> int:
    status = syscalls.stat(folder)
    return charge(status.size) if status else 0
