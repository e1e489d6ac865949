"""Making the ledger agree with the folder again, in place and in constant memory.

This is the only scan. It follows damage, a reboot or `safeclient cache verify`, and starts over if
it is killed.
"""

import contextlib
import os

from safeclient._cache import syscalls, table
from safeclient._cache.books import Books
from safeclient._cache.entry import RESIDENT, RETIRED, UNCHECKED, Entry, from_file_name
from safeclient._cache.header import BUCKET_CHARGE, REPAIR, TABLE_AT
from safeclient._cache.layout import BLOCK, charge
from safeclient._cache.table import Page


def repair(books: Books, distrust: bool = False) -> None:
    """With `distrust`, each file has to pass its checksum before its next use."""
    header = books.header
    header.history.expect_cold_misses()
    books.save(REPAIR)
    size = os.fstat(books.fd).st_size
    header.buckets = max((size - TABLE_AT) // BLOCK, 1)
    if size > TABLE_AT + header.buckets * BLOCK:
        syscalls.ftruncate(books.fd, TABLE_AT + header.buckets * BLOCK)
    header.entries = header.stored = header.resident = header.prefetched = 0
    for bucket in range(header.buckets):
        _keep_true_records(books, bucket, UNCHECKED if distrust else 0)
        books.save(REPAIR)  # shows waiters that this is making progress
    books.sweep_downloads()
    for shelf in books.layout.shelves():
        _adopt_unrecorded_files(books, shelf)
    measure_folders(books)
    books.save()


def _keep_true_records(books: Books, bucket: int, flags: int) -> None:
    kept: list[Entry] = []
    for entry in Page(books.fd, bucket).intact_entries():
        homes = table.homes(entry.digest, books.header.buckets)
        if bucket not in homes or not syscalls.stat(entry.path(books.layout.root)):
            continue
        earlier = books.page(min(homes)).with_digest(entry.digest) if min(homes) < bucket else ()
        if not any(entry.same_file(other) for other in (*kept, *earlier)):
            kept.append(entry._replace(flags=entry.flags | flags))
            books.header.count(entry, +1)
    table.write_page(books.fd, bucket, kept)


def _adopt_unrecorded_files(books: Books, shelf: int) -> None:
    with contextlib.suppress(FileNotFoundError), os.scandir(books.layout.shelf(shelf)) as files:
        for number, file in enumerate(files):
            entry = from_file_name(file.name, shelf)
            if entry and file.is_file(follow_symlinks=False) and not books.current(entry):
                _adopt(books, entry)
            if not number % 256:
                books.save(REPAIR)


def _adopt(books: Books, entry: Entry) -> None:
    header = books.header
    if rival := books.find(entry.digest):
        entry = entry._replace(state=RETIRED)
        if rival.state == RESIDENT and not rival.validated:  # adopted too: either may be the newer
            header.resident -= rival.charge
            syscalls.pwrite(books.fd, rival._replace(state=RETIRED).pack(), rival.offset)
    books.place_during_repair(entry)


def measure_folders(books: Books) -> None:
    """Charge for folders that have outgrown their allowance; most file systems never shrink one."""
    layout, header = books.layout, books.header
    shelves = sum(_size_of(layout.shelf(shelf)) for shelf in layout.shelves())
    allowance = BLOCK + header.buckets * (BUCKET_CHARGE - BLOCK)
    incoming = _size_of(layout.incoming)
    header.folder_excess = max(shelves - allowance, 0) + max(incoming - BLOCK, 0)


def _size_of(folder: str) -> int:
    status = syscalls.stat(folder)
    return charge(status.size) if status else 0
