"""What every dataset does about a sample that fails: name its object, or replace it.

A dataset supplies only the candidates for a substitute. The rest of the policy is here.
"""

import errno
import itertools
import logging
import numbers
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from safeclient._backends.stores import is_web
from safeclient._errors import (
    AccessDeniedError,
    InvalidArgumentError,
    NoProgressError,
    NotFoundError,
    ObjectChangedError,
    SafeClientError,
    TransferError,
)
from safeclient._interrupts import is_interrupt
from safeclient._job import counter_table, job_counters
from safeclient._util.text import printable

T = TypeVar("T")

_log = logging.getLogger("safeclient")
MAX_ERROR_RATE = 0.05
MOST_SUBSTITUTES = 64
_REPLACEABLE, _EXCUSED = "_safeclient_may_replace", "_safeclient_excused"  # marks on an error
_BURSTS = 8, 100  # failures beyond the rate that are borne, in a small dataset and in a large one
NO_SUBSTITUTE = "not replaced: no good sample was found to take its place"
_NEVER_THE_SAMPLES = (
    MemoryError,
    ConnectionError,
    TimeoutError,
    PermissionError,
    ImportError,
    NameError,
)
# Decoders give EINVAL for a seek in a damaged file, and FFmpeg has numbers of its own.
_OF_THE_SYSTEM = errno.errorcode.keys() - {errno.EINVAL}
_NETWORK_LIBRARIES = ("aiohttp", "azure.", "botocore", "google.api", "http", "requests", "urllib")
_MISSING_PLACES = {"NoSuchBucket", "ContainerNotFound", "RepoNotFound", "RevisionNotFound"}
_OF_A_HOST = {
    None,  # a name that does not resolve, a bad certificate, a redirect loop
    errno.ECONNABORTED,
    errno.ECONNREFUSED,
    errno.ECONNRESET,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.ENETUNREACH,
    errno.EPIPE,
    errno.ETIMEDOUT,
}


def add_to_message(error: Exception, remark: str) -> None:
    """In place, so that its type stays. A class that makes its own message gets a note."""
    remark, arguments = printable(remark), error.args
    if len(arguments) <= 1 and all(isinstance(each, str) for each in arguments):
        error.args = (" ".join([*arguments, f"({remark})"]),)
        if not isinstance(error, KeyError) and remark in str(error):
            return
        error.args = arguments
    if sys.version_info >= (3, 11):
        error.add_note(remark)
    else:
        _log.error("%s: %s", type(error).__name__, remark)


def name_object(error: Exception, url: str) -> None:
    if not is_interrupt(error):
        add_to_message(error, f"in the transform of {url}")


def _is_the_samples_fault(error: Exception) -> bool:
    """False for an outage, a refusal, a signal, or the machine's lack of something."""
    chain: list[BaseException] = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    for at, each in enumerate(chain):
        if is_dead_link(each):  # the network's own errors lie behind it
            behind = (cause for cause in chain[at + 1 :] if isinstance(cause, SafeClientError))
            return not (is_interrupt(each) or any(map(_has_another_cause, behind)))
        if _has_another_cause(each):
            return False
    return True


def is_dead_link(error: BaseException) -> bool:
    """Whether a web server refused a URL or failed. A failed checksum is something else.

    No snapshot holds a web URL. So there `ObjectChangedError` never means that the dataset has
    changed, but a 412, or a body that is always cut short and cannot be resumed.
    """
    # None of their subclasses.
    kinds = AccessDeniedError, NoProgressError, ObjectChangedError, TransferError
    if not (isinstance(error, SafeClientError) and type(error) in kinds):
        return False
    return is_web(error.url or "") and (error.status is not None or error.errno in _OF_A_HOST)


def _has_another_cause(error: BaseException) -> bool:
    if is_interrupt(error):
        return True
    if isinstance(error, NotFoundError):
        return error.code in _MISSING_PLACES
    if isinstance(error, SafeClientError):
        return not is_dead_link(error)
    return (
        isinstance(error, _NEVER_THE_SAMPLES)
        or (isinstance(error, OSError) and error.errno in _OF_THE_SYSTEM)
        or any(kind.__module__.startswith(_NETWORK_LIBRARIES) for kind in type(error).__mro__)
        or "OutOfMemory" in type(error).__name__
        or "can't allocate memory" in str(error)  # torch's, on the CPU
    )


def replaces(on_error: Any, name: str = "on_error") -> bool:
    if (choice := str(on_error).strip().lower()) not in ("raise", "replace"):
        raise InvalidArgumentError(f"{name} is 'raise' or 'replace', not {on_error!r}")
    return choice == "replace"


class Policy:
    """Which failed reads of one dataset are replaced, and the search for a substitute.

    Failures add up, and each good read takes `rate` off. With no `rate`, only the errors that were
    given to `excuse` are replaced. Threads may share a policy: a lost update does no harm.
    """

    def __init__(self, rate: float | None, samples: int) -> None:
        self._rate, self._excess, self._replaced = rate, 0.0, 0
        self.burst = min(max(samples * (rate or 0), _BURSTS[0]), _BURSTS[1])

    def attempt(self, read: Callable[..., T], *arguments: Any) -> T:
        """Read one sample. If that fails, `is_replaceable` tells whether another may stand in."""
        try:
            item = read(*arguments)
        except Exception as error:
            is_excused = vars(error).pop(_EXCUSED, False)
            vars(error)[_REPLACEABLE] = is_excused or self._tolerates(error)
            raise
        self._excess = max(self._excess - (self._rate or 0), 0)
        return item

    def substitute(
        self,
        read: Callable[[Any], T],
        key: Any,
        failure: Exception,
        candidates: Iterable[Any],
        advice: str,
        count: Callable[[], int] | None = None,
    ) -> T:
        """The first good candidate for `key`. Without one, `failure` is raised with `advice`.

        `read` goes through `attempt`. `count` counts a replacement for more than this process.
        """
        try:
            for candidate in itertools.islice(candidates, MOST_SUBSTITUTES):
                try:
                    item = read(candidate)
                except Exception as error:
                    if not is_replaceable(error):
                        raise
                else:
                    self._report(failure, count)
                    return item
            if not is_dead_link(failure):
                raise failure
            return _last_try(read, key)
        except Exception as error:
            give_up(error, advice)
            raise
        finally:
            del failure  # this frame is in its traceback

    def _tolerates(self, error: Exception) -> bool:
        """If too many have failed, the error says so."""
        if self._rate is None or not _is_the_samples_fault(error):
            return False
        self._excess = min(self._excess + 1 - self._rate, self.burst + 1)
        if self._excess > self.burst:
            why = f"not replaced: too many samples fail, and max_error_rate is {self._rate:g}"
            add_to_message(error, why)
        return self._excess <= self.burst

    def _report(self, failure: Exception, count: Callable[[], int] | None) -> None:
        job_counters.add(counter_table.REPLACED_SAMPLES)
        self._replaced = count() if count else self._replaced + 1
        level = logging.WARNING if self._replaced.bit_count() == 1 else logging.INFO
        reason = printable(f"{type(failure).__name__}: {failure}")
        _log.log(level, "Replaced a sample (%d so far): %s", self._replaced, reason)


def excuse(error: Exception) -> None:
    """Have the sample replaced whatever the rate, as `on_missing="replace"` does."""
    vars(error)[_EXCUSED] = not is_interrupt(error)


def is_replaceable(error: Exception) -> bool:
    return bool(vars(error).get(_REPLACEABLE))


def give_up(error: Exception, advice: str) -> None:
    """No caller further out replaces the sample, and the error says why."""
    if vars(error).pop(_REPLACEABLE, False):
        add_to_message(error, advice)


class _Reading(threading.local):
    is_last_try = False  # a link must then be retried for the whole timeout


reading = _Reading()


def _last_try(read: Callable[[Any], T], key: Any) -> T:
    """A dead link that has no substitute may have been given up in a short outage."""
    before = reading.is_last_try
    try:
        reading.is_last_try = True
        return read(key)
    finally:
        reading.is_last_try = before


def check_rate(rate: Any) -> float:
    if isinstance(rate, numbers.Real) and 0 <= float(rate) <= 1:
        return float(rate)
    raise InvalidArgumentError(f"max_error_rate must be a share from 0 to 1, not {rate!r}")
