"""What datasets do about a sample that fails: name its object, or let another take its place."""

import errno
import logging
import numbers
import sys
from typing import Any

from safeclient._backends.stores import is_web
from safeclient._errors import (
    AccessDeniedError,
    InvalidArgumentError,
    NoProgressError,
    NotFoundError,
    ObjectChangedError,
    SafeClientError,
    TransferError,
    is_interrupt,
)
from safeclient._job import counter_table, job_counters
from safeclient._util.text import printable

_log = logging.getLogger("safeclient")
MAX_ERROR_RATE = 0.05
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


def is_the_samples_fault(error: Exception) -> bool:
    """As against an outage, a refusal, a signal, or the machine's lack of something."""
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


class FailureLimit:
    """Failures add up, and each good read takes `rate` off. A lost update does no harm."""

    def __init__(self, rate: float, samples: int) -> None:
        self.rate, self._excess = check_rate(rate), 0.0
        self.burst = min(max(samples * self.rate, _BURSTS[0]), _BURSTS[1])

    def note_success(self) -> None:
        self._excess = max(self._excess - self.rate, 0)

    def tolerates(self, error: Exception) -> bool:
        """Whether another sample may stand in. If too many have failed, the error says so."""
        if not is_the_samples_fault(error):
            return False
        self._excess = min(self._excess + 1 - self.rate, self.burst + 1)
        if self._excess > self.burst:
            why = f"not replaced: too many samples fail, and max_error_rate is {self.rate:g}"
            add_to_message(error, why)
        return self._excess <= self.burst


def check_rate(rate: Any) -> float:
    if isinstance(rate, numbers.Real) and 0 <= float(rate) <= 1:
        return float(rate)
    raise InvalidArgumentError(f"max_error_rate must be a share from 0 to 1, not {rate!r}")


def count_replacement() -> None:
    job_counters.add(counter_table.REPLACED_SAMPLES)
