"""An upload's parts on their way: it is committed once all have arrived, and otherwise aborted.

Invariants:
- The request that begins the upload is never cancelled, or there would be no ID to abort by.
- The abort waits for the parts to stop. One that arrived after it would stay, and be billed.
- Only the process that began an upload ends it. What is still open at exit is aborted.
"""

import functools
import logging
from collections.abc import Callable

from safeclient._backends.base import Upload
from safeclient._concurrency import at_exit
from safeclient._concurrency.thread_pool import Task
from safeclient._concurrency.wait import Cancelled, CancelScope, check_cancelled, polls
from safeclient._errors import SafeClientError, TransferError
from safeclient._http.context import BRIEF_TIMEOUT
from safeclient._look_ahead.window import Window

_log = logging.getLogger("safeclient")

Job = Callable[[], object]


class PartsInFlight:
    """As a context manager it begins, and commits if the block ends cleanly."""

    def __init__(self, upload: Upload, concurrency: int) -> None:
        self._upload = upload
        self._beginning = Task(upload.begin, CancelScope(None))
        run = functools.partial(_run_once_begun, self._beginning)
        self._window = Window(run, concurrency, stop_at=Exception)

    def __enter__(self) -> "PartsInFlight":
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        self.abort() if kind else self.commit()

    def add(self, job: Job) -> None:
        self.raise_if_failed()
        if not self._window:
            at_exit.pending.get().add(self.abort)
            self._beginning.start()
        self._window.add([job])
        if self._window.lacks_threads:  # as at exit
            *_, (_, task) = self._window.items()
            task.run()

    def raise_if_failed(self) -> None:
        check_cancelled()
        if self._window.scope.cancelled:
            self.wait()

    def commit(self) -> None:
        try:
            self.wait()
            self._upload.commit()
            at_exit.pending.get().discard(self.abort)
        except BaseException:
            self.abort()
            raise

    def abort(self) -> None:
        """Raises nothing of its own, since the caller has a failure to report."""
        if self.abort not in at_exit.pending.get():
            return
        self._beginning.scope.cancelled = not self._beginning.has_started
        self._window.close(wait=True)
        for _ in polls(BRIEF_TIMEOUT, cancellable=False):
            if self._beginning.done or not self._beginning.has_started:
                break
        self._beginning.scope.cancelled = True
        aborting = Task(self._upload.abort, CancelScope(None))
        aborting.run()
        at_exit.pending.get().discard(self.abort)
        try:
            aborting.result()
        except SafeClientError as error:
            _log.warning("an unfinished upload's parts stay on the server: %s", str(error))

    def wait(self) -> None:
        if self._beginning.join().error:
            self._beginning.result()
        self._window.results()
        if self._window.scope.cancelled:
            raise TransferError("the upload was aborted")


def _run_once_begun(beginning: Task[None], held: list[Job]) -> None:
    job = held.pop()  # so that the window keeps no buffer
    if not beginning.join().succeeded:
        raise Cancelled
    job()
