"""fsspec's transaction: writes that appear at its end, or not at all.

Invariants:
- No file is committed before all have been sent, and none after a commit has failed.
- A filesystem that is made inside the block, by the same thread, joins it. So does an inner block.
- It is open only in the process that began it. A forked worker's writes are its own.
"""

import threading
from typing import Any

from safeclient._errors import InvalidArgumentError, TransferError
from safeclient._os.fork import current_process


class _Thread(threading.local):
    transaction: "Transaction | None" = None


_thread = _Thread()


class Transaction:
    def __init__(self) -> None:
        self.files: list[Any] = []
        self._depth, self._has_failed = 0, False
        self._process: object = None

    @classmethod
    def of_this_thread(cls) -> "Transaction":
        found = _thread.transaction
        return found if found and found.is_open else cls()

    @property
    def is_open(self) -> bool:
        return bool(self._depth) and self._process is current_process()

    @property
    def is_used_up(self) -> bool:
        return bool(self._process) and not self.is_open

    def __enter__(self) -> "Transaction":
        self.start()
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        self.complete(commit=kind is None)

    def start(self) -> None:
        if not self.is_open:
            self.files, self._depth, self._has_failed = [], 0, False
            self._process, _thread.transaction = current_process(), self
        self._depth += 1

    def complete(self, commit: bool = True) -> None:
        if self.is_used_up:
            return
        self._depth, self._has_failed = max(self._depth - 1, 0), self._has_failed or not commit
        if self._depth:
            return
        files, self.files = self.files, []
        try:
            if commit:
                self._commit(files)
        finally:
            for file in files:
                file.discard()

    def _commit(self, files: list[Any]) -> None:
        if self._has_failed:
            raise TransferError("nothing is stored: a transaction inside this one has failed")
        for file in files:
            if not file.closed:  # a wrapper around it may still hold bytes
                raise InvalidArgumentError(f"nothing is stored: {file.name!r} is still open")
            file.prepare()
        for file in files:
            file.commit()
