"""Whether a failed credential lookup is worth repeating, by type, status and code.

botocore restates many failures in prose, and some as "no credentials". So the sources are watched
while they are asked, and no message is ever read.
"""

import errno
import functools
import os
import ssl
import subprocess
from types import SimpleNamespace
from typing import Any

import botocore.exceptions

from safeclient._auth.credentials import PERMANENT, TRANSIENT, UNCLEAR
from safeclient._boto import compat
from safeclient._boto.causes import causes
from safeclient._http.retry import RetryPolicy

_BY_CODE = {
    code: policy
    for policy, codes in {
        TRANSIENT: "Throttling ThrottlingException ThrottledException RequestThrottled "
        "RequestThrottledException RequestLimitExceeded TooManyRequests TooManyRequestsException "
        "SlowDown SlowDownException RequestTimeout RequestTimeoutException InternalError "
        "InternalFailure InternalServerException ServiceUnavailable IDPCommunicationError",
        # STS says the first also when it could not fetch the provider's key, and the second until
        # the token's file is renewed.
        UNCLEAR: "InvalidIdentityToken ExpiredTokenException",
    }.items()
    for code in codes.split()
}
_BY_EXIT_STATUS = {
    0: PERMANENT,  # its output is wrong
    os.EX_TEMPFAIL: TRANSIENT,
    **dict.fromkeys([os.EX_USAGE, os.EX_NOPERM, os.EX_CONFIG, 126, 127], PERMANENT),
}
_SHORTAGES = {errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ESTALE, errno.ETIMEDOUT}
_NETWORK_ERRORS = botocore.exceptions.ConnectionError, botocore.exceptions.HTTPClientError


def _of_status(status: int) -> RetryPolicy:
    busy = status in {408, 429} or (status >= 500 and status not in {501, 505})
    return TRANSIENT if busy else PERMANENT


def _of_error(error: BaseException) -> RetryPolicy:
    untrusted = ssl.SSLCertVerificationError | FileNotFoundError
    is_tls = isinstance(error, botocore.exceptions.SSLError)
    if is_tls and any(isinstance(cause, untrusted) for cause in causes(error, None)):
        return PERMANENT
    short = isinstance(error, OSError) and error.errno in _SHORTAGES
    return TRANSIENT if short or isinstance(error, _NETWORK_ERRORS) else PERMANENT


class ProviderObserver:
    """Notes how the sources of one credential chain answer. The last one asked decides."""

    def __init__(self) -> None:
        self.metadata_trouble: str | None = None
        self._metadata_answered = False
        self._last: RetryPolicy | subprocess.Popen[bytes] = PERMANENT

    def attach(self, session: Any, chain: Any) -> None:
        session.register("before-parse", self._note_status)  # STS and SSO
        session.register("response-received", self._note_outcome)
        self._watch_processes(chain.providers)
        watcher: Any
        for source, part, method, watcher in [
            ("container-role", compat.CONTAINER_HTTP, "send", self._ask_container),
            ("iam-role", compat.INSTANCE_HTTP, "send", self._ask_instance),
            ("assume-role", compat.SOURCE_PROFILE_BUILDER, "providers", self._build_providers),
        ]:
            if real := part.get(provider := chain.get_provider(source)):
                watched = functools.partial(watcher, getattr(real, method))
                part.set(provider, SimpleNamespace(**{method: watched}))

    def classify(self, error: Exception) -> RetryPolicy:
        if _of_error(error) is TRANSIENT:
            return TRANSIENT
        if isinstance(self._last, RetryPolicy):
            return self._last
        return _BY_EXIT_STATUS.get(self._last.returncode, UNCLEAR)

    def _note_status(self, response_dict: dict[str, Any], **_: object) -> None:
        self._last = _of_status(response_dict["status_code"])

    def _note_outcome(self, parsed_response: Any, exception: Exception | None, **_: object) -> None:
        if exception:
            self._last = _of_error(exception)
        elif policy := _BY_CODE.get(parsed_response.get("Error", {}).get("Code")):
            self._last = policy

    def _ask_container(self, send: Any, request: Any) -> Any:
        try:
            response = send(request)
        except Exception as error:
            self._last = _of_error(error)
            raise
        self._last = _of_status(response.status_code)
        return response

    def _ask_instance(self, send: Any, request: Any) -> Any:
        """Any trouble counts, since a token that never came makes the next request fail."""
        try:
            response = send(request)
        except _NETWORK_ERRORS as error:
            if self._metadata_answered:  # otherwise this may not be an instance at all
                self._last, self.metadata_trouble = TRANSIENT, type(error).__name__
            raise
        self._metadata_answered = True
        if _of_status(response.status_code) is TRANSIENT:
            self._last, self.metadata_trouble = TRANSIENT, f"HTTP {response.status_code}"
        return response

    def _build_providers(self, build: Any, *arguments: Any, **keywords: Any) -> list[Any]:
        return self._watch_processes(build(*arguments, **keywords))

    def _watch_processes(self, providers: list[Any]) -> list[Any]:
        for provider in providers:
            if provider.METHOD == "custom-process":
                compat.START_PROCESS.set(provider, self._start_process)
        return providers

    def _start_process(self, *arguments: Any, **keywords: Any) -> "subprocess.Popen[bytes]":
        process = self._last = subprocess.Popen(*arguments, **keywords)
        return process
