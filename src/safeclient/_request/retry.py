"""The retry rules, the same for every request on either path."""

import collections
import logging
import time

from safeclient._boto.credential_chain import Keys
from safeclient._errors import SafeClientError
from safeclient._request.context import Call
from safeclient._request.failures import Remedy, Setback
from safeclient._util.backoff import backoff

_log = logging.getLogger("safeclient")
_FIRST_PATIENCE = 5.0
_WARN_AT_FAILURE = 6
# Tries in a row for each remedy. Any other goes on for as long as the deadline allows.
_MOST_TRIES = {
    Remedy.NONE: 1,
    Remedy.A_FEW_TRIES: 3,
    Remedy.NEW_KEYS: 3,
    Remedy.SET_CLOCK: 3,
    Remedy.CHANGE_REGION: 3,
}
_AT_ONCE = {Remedy.BE_PATIENT, Remedy.SET_CLOCK, Remedy.CHANGE_REGION}
_FIXED_SOURCES = {"env", "explicit"}  # nothing outside this process can renew these


def first_patience(timeout: float) -> float:
    """How long a request may bring under 64 KiB before another is tried."""
    return min(timeout / 4, _FIRST_PATIENCE)


class Retries:
    """The setbacks of one run of requests since it last brought anything."""

    def __init__(self, call: Call, patience: float) -> None:
        self.patience = patience
        self._call = call
        self._tries: collections.Counter[Remedy] = collections.Counter()

    def recover(self, setback: Setback, keys: Keys | None, brought_bytes: bool = False) -> None:
        """Return when it is time to try again, or raise the caller's error."""
        call, remedy = self._call, setback.remedy
        call.check_cancelled()
        tries = self._tries
        tries[remedy] += 1
        if remedy is Remedy.SLOW_DOWN:
            call.meter.throttled()
        if tries[remedy] == _MOST_TRIES.get(remedy) or not self._apply(setback, keys):
            raise call.error(setback.error, setback) from None
        if (left := call.seconds_left()) <= 0:
            raise call.timed_out(setback) from None
        failures = tries.total()
        wait = 0.0
        at_once = remedy in _AT_ONCE or (remedy is Remedy.RECONNECT and failures == 1)
        if not brought_bytes and not at_once:
            wait = min(setback.retry_after, left / 2) + backoff(failures, left)
        level = logging.WARNING if failures == _WARN_AT_FAILURE else logging.INFO
        _log.log(level, "retry %d in %.2f s: %s", failures, wait, call.describe(setback))
        call.sleep(min(wait, left))
        if call.seconds_left() <= 0:
            raise call.timed_out(setback) from None
        call.meter.retried()

    def _apply(self, setback: Setback, keys: Keys | None) -> bool:
        """Do what the remedy asks, and say whether another try can help."""
        endpoint = self._call.endpoint
        match setback.remedy:
            case Remedy.BE_PATIENT:
                self.patience *= 2
            case Remedy.CHECK_ADDRESS:
                return endpoint.has_answered
            case Remedy.CHANGE_REGION:
                return endpoint.move(self._call.url.bucket, setback.region, self.patience)
            case Remedy.SET_CLOCK:
                if setback.server_time is None:
                    return False
                endpoint.clock_offset = setback.server_time - time.time()
            case Remedy.NEW_KEYS:
                return self._replace(keys)
            case Remedy.AWAIT_NEW_KEYS:
                return self._replace(keys) or (
                    keys is not None and keys.source not in _FIXED_SOURCES
                )
        return True

    def _replace(self, keys: Keys | None) -> bool:
        call = self._call
        if keys is None or call.endpoint.settings.keys:
            return False
        try:
            return call.endpoint.credentials.replace(keys, max(call.seconds_left(), 0.01))
        except SafeClientError as error:
            raise call.error(type(error), f"the keys were refused, and then: {error}") from None
