"""When to stop retrying a web URL whose sample can be replaced.

A dead link fails as an outage does, and only the number of them tells the two apart. So a limited
number of links are given up early. Further ones wait out their timeout, as any request does.

Invariant: threads share the counts without a lock, since a lost update moves the limit by one.
"""

import time

from safeclient._backends.base import Context
from safeclient._http.failures import RequestFailure, RetryAction

_SECONDS_OF_RETRIES = 1.0
# A server that asks us to slow down is alive, and one that is silent may only be slow.
_OF_A_DEAD_LINK = RetryAction.BACK_OFF, RetryAction.RECONNECT


class ExpendableUrl(str):
    """A web URL whose reader can do without it."""

    allowance: int
    """How many more links may be given up early than have answered since."""


class DeadLinks:
    def __init__(self) -> None:
        self._given_up = 0
        self._outage_began: float | None = None

    def note_answer(self) -> None:
        self._given_up, self._outage_began = max(self._given_up - 1, 0), None

    def limit_retries(self, failure: RequestFailure, context: Context, allowance: int) -> None:
        if allowance and failure.action in _OF_A_DEAD_LINK and self._gives_up(context, allowance):
            failure.action = RetryAction.NONE

    def _gives_up(self, context: Context, allowance: int) -> bool:
        if context.timeout - context.deadline.left() < _SECONDS_OF_RETRIES:
            return False
        if self._given_up < allowance:
            self._given_up += 1
            return True
        # An outage is waited for once, and not again by each of the links that follow.
        began = self._outage_began = self._outage_began or time.monotonic()
        return time.monotonic() - began >= context.timeout - _SECONDS_OF_RETRIES
