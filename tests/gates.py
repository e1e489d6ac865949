"""Hold another thread at a chosen point, to force a race without a sleep."""

import contextlib
import threading

from tests.processes import DEADLINE


class Gate:
    """Whoever calls it waits there until the `with` block ends. It serves as a server's fault."""

    def __init__(self):
        self._arrivals, self._opened = threading.Semaphore(0), threading.Event()
        self._was_forced = False

    def __call__(self, *_):
        self._arrivals.release()
        if not self._opened.wait(DEADLINE):
            self._was_forced = True
            self._opened.set()

    def before(self, function, only_if=lambda *_: True):
        def held(*arguments, **named):
            if only_if(*arguments):
                self()
            return function(*arguments, **named)

        return held

    def wait_for(self, arrivals=1):
        for _ in range(arrivals):
            assert self._arrivals.acquire(timeout=DEADLINE), "nobody came to the gate"

    @contextlib.contextmanager
    def holding(self, arrivals=1):
        """The block begins once so many wait, and has to get to its end without them."""
        try:
            self.wait_for(arrivals)
            yield
            assert not self._was_forced, "the block waited for those at the gate"
        finally:
            self._opened.set()
