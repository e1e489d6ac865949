"""fsspec's transaction: writes that appear at its end, or not at all.

Invariants:
- No file is committed before all have been sent, and none after a commit has failed.
- A block that ends cleanly has stored every file that joined it. So each thread's outermost block
  is a transaction of its own, and a file can join only while the transaction is open.
- A filesystem that is made inside the block, by the same thread, joins it. So does an inner block.
- It is open only in the process that began it. A forked worker's writes are its own.
- A closed file costs it no descriptor and none of its bytes: what it needs is on the `shelf`.
- It holds an open file weakly, so that the file notices when the program drops it.
"""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from safeclient._concurrency.fork import current_process
from safeclient._errors import AlreadyExistsError, InvalidArgumentError, TransferError
from safeclient._local_files.shelf import Shelf

T = TypeVar("T")

_LARGE_COPIES_AT_ONCE = 2


class _Thread(threading.local):
    begun: "tuple[Transaction, ...]" = ()


_thread = _Thread()


class Transaction:
    def __init__(self, filesystems: list["Transaction"]) -> None:
        """While it is open, it is in the list `filesystems`."""
        self.files: list[Any] = []  # those that are closed, in that order
        self._open: dict[int, tuple[str, weakref.ref[Any]]] = {}
        self._names: set[str] = set()
        self._listed_in, self._lock = filesystems, threading.RLock()
        self._depth, self._has_failed = 0, False
        self._process: object = None
        self._make_room()

    def _make_room(self) -> None:
        self.shelf = Shelf()
        locks = [threading.RLock() for _ in range(_LARGE_COPIES_AT_ONCE)]
        self.turns_to_copy = itertools.cycle(locks)

    @property
    def is_open(self) -> bool:
        return bool(self._depth) and self._process is current_process()

    def __enter__(self) -> "Transaction":
        self.start()
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        self.complete(commit=kind is None)

    def start(self) -> None:
        if not self.is_open:
            self._depth, self._has_failed, self._process = 0, False, current_process()
            self._lock, self.files, self._open, self._names = threading.RLock(), [], {}, set()
            self._make_room()
            self._listed_in.append(self)
            _thread.begun = (*(each for each in _thread.begun if each.is_open), self)
        with self._lock:
            self._depth += 1

    def add(self, file: Any, mode: str) -> None:
        with self._lock:
            if not self.is_open:
                raise TransferError(f"{file.name!r} is not stored: its transaction has ended")
            if mode != "wb" and file.name in self._names:
                kind = AlreadyExistsError if mode == "xb" else InvalidArgumentError
                raise kind(f"this transaction has written {file.name!r} already")
            self._names.add(file.name)
            self._open[id(file)] = file.name, weakref.ref(file)

    def take_over(self, file: Any) -> None:
        """The file is closed, or has failed."""
        with self._lock:
            if self._open.pop(id(file), None):
                self.files.append(file)
            elif not self.is_open and file.is_pending:
                file.discard()
                raise TransferError(f"{file.name!r} is not stored: its transaction has ended")

    def complete(self, commit: bool = True) -> None:
        if self._process is None:
            raise InvalidArgumentError("no transaction has begun")
        if not self.is_open:
            return
        with self._lock:
            self._depth, self._has_failed = self._depth - 1, self._has_failed or not commit
            if self._depth:
                return
            self._listed_in.remove(self)
            files, still_open = self.files, list(self._open.values())
            self.files, self._open, self._names, self.shelf = [], {}, set(), Shelf()
        try:
            if commit and still_open:  # a wrapper around it may still hold bytes
                raise InvalidArgumentError(f"nothing is stored: {still_open[0][0]!r} is still open")
            if commit:
                self._commit(files)
        finally:
            for file in [*files, *(reference() for _, reference in still_open)]:
                if file is not None:
                    file.discard("its transaction has failed")

    def _commit(self, files: list[Any]) -> None:
        if self._has_failed:
            raise TransferError("nothing is stored: a transaction inside this one has failed")
        for file in files:
            file.prepare()
        for file in files:
            file.publish()


class Transactions:
    """Those of one filesystem, which threads may share."""

    def __init__(self) -> None:
        self._all = [each for each in _thread.begun if each.is_open][-1:]
        self._lent = threading.local()

    @property
    def are_open(self) -> bool:
        return any(each.is_open for each in self._all.copy())

    def own(self) -> Transaction:
        """The one that this thread has begun, or a new one."""
        return self._begun_here() or Transaction(self._all)

    def current(self) -> Transaction | None:
        """The one that a write of this thread joins."""
        lent: list[Transaction | None] | None = getattr(self._lent, "value", None)
        if lent:
            return lent[0]
        if not self._all:
            return None
        found = [each for each in self._all.copy() if each.is_open]
        if len(found) < 2:
            return found[0] if found else None
        if own := self._begun_here():
            return own
        raise InvalidArgumentError(
            "several threads have begun a transaction on this filesystem, and this thread could "
            "belong to any: make a FileSystem for each transaction"
        )

    def lending(self, job: Callable[..., T]) -> Callable[..., T]:
        """`job`, with its writes going where the caller's go, whichever thread runs it."""
        return functools.partial(self._run_in, self.current(), job)

    def _run_in(self, transaction: Transaction | None, job: Callable[..., T], *pair: Any) -> T:
        outer = getattr(self._lent, "value", None)
        try:
            self._lent.value = [transaction]
            return job(*pair)
        finally:
            self._lent.value = outer

    def _begun_here(self) -> Transaction | None:
        return next((each for each in _thread.begun if each.is_open and each in self._all), None)
