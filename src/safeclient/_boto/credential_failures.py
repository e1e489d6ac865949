"""Whether a failed credential lookup is worth repeating, by type, status and code.

botocore restates many failures in prose, and some as "no credentials". So the sources are watched
while they are asked, and no message is ever read.
"""

import enum
import errno
import os
import ssl
import subprocess
from typing import Any

import botocore.exceptions


class FailureKind(enum.Enum):
    PERMANENT = enum.auto()
    UNCLEAR = enum.auto()  # worth a few tries
    TRANSIENT = enum.auto()  # worth the whole timeout


class LookupFailed(Exception):
    def __init__(self, error: Exception, kind: FailureKind) -> None:
        super().__init__(str(error))
        self.error, self.kind = error, kind


_BY_CODE = {
    code: kind
    for kind, codes in {
        FailureKind.TRANSIENT: "Throttling ThrottlingException ThrottledException RequestThrottled "
        "RequestThrottledException RequestLimitExceeded TooManyRequests TooManyRequestsException "
        "SlowDown SlowDownException RequestTimeout RequestTimeoutException InternalError "
        "InternalFailure InternalServerException ServiceUnavailable IDPCommunicationError",
        # STS says the first also when it could not fetch the provider's key, and the second until
        # the token's file is renewed.
        FailureKind.UNCLEAR: "InvalidIdentityToken ExpiredTokenException",
    }.items()
    for code in codes.split()
}
_BY_EXIT_STATUS = {
    0: FailureKind.PERMANENT,  # its output is wrong
    os.EX_TEMPFAIL: FailureKind.TRANSIENT,
    **dict.fromkeys([os.EX_USAGE, os.EX_NOPERM, os.EX_CONFIG, 126, 127], FailureKind.PERMANENT),
}
_SHORTAGES = {errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ESTALE, errno.ETIMEDOUT}
_NETWORK_ERRORS = botocore.exceptions.ConnectionError, botocore.exceptions.HTTPClientError


def _of_status(status: int) -> FailureKind:
    busy = status in {408, 429} or (status >= 500 and status not in {501, 505})
    return FailureKind.TRANSIENT if busy else FailureKind.PERMANENT


def _of_error(error: BaseException) -> FailureKind:
    if isinstance(error, botocore.exceptions.SSLError):
        cause: BaseException | None = error
        while cause and not isinstance(cause, ssl.SSLError | FileNotFoundError):
            cause = cause.__cause__ or cause.__context__
        if isinstance(cause, ssl.SSLCertVerificationError | FileNotFoundError):
            return FailureKind.PERMANENT
    short = isinstance(error, OSError) and error.errno in _SHORTAGES
    return (
        FailureKind.TRANSIENT
        if short or isinstance(error, _NETWORK_ERRORS)
        else FailureKind.PERMANENT
    )


class ProviderObserver:
    """Notes how the sources of one credential chain answer. The last one asked decides."""

    def __init__(self, session: Any, chain: Any) -> None:
        self.metadata_trouble: str | None = None
        self._last: FailureKind | subprocess.Popen[bytes] = FailureKind.PERMANENT
        session.register("before-parse", self._note_status)  # STS and SSO
        session.register("response-received", self._note_outcome)
        self._watch_container(chain.get_provider("container-role")._fetcher._session)
        self._watch_instance(chain.get_provider("iam-role")._role_fetcher._session)
        self._watch_processes(chain.providers)
        builder = chain.get_provider("assume-role")._profile_provider_builder  # of source_profile
        build = builder.providers
        builder.providers = lambda *given, **named: self._watch_processes(build(*given, **named))

    def classify(self, error: Exception) -> FailureKind:
        if _of_error(error) is FailureKind.TRANSIENT:
            return FailureKind.TRANSIENT
        if isinstance(self._last, FailureKind):
            return self._last
        return _BY_EXIT_STATUS.get(self._last.returncode, FailureKind.UNCLEAR)

    def _note_status(self, response_dict: dict[str, Any], **_: object) -> None:
        self._last = _of_status(response_dict["status_code"])

    def _note_outcome(self, parsed_response: Any, exception: Exception | None, **_: object) -> None:
        if exception:
            self._last = _of_error(exception)
        elif kind := _BY_CODE.get(parsed_response.get("Error", {}).get("Code")):
            self._last = kind

    def _watch_container(self, http: Any) -> None:
        send = http.send

        def send_and_note(request: Any) -> Any:
            try:
                response = send(request)
            except Exception as error:
                self._last = _of_error(error)
                raise
            self._last = _of_status(response.status_code)
            return response

        http.send = send_and_note

    def _watch_instance(self, http: Any) -> None:
        """Any trouble counts, since a token that never came makes the next request fail."""
        send, has_answered = http.send, False

        def send_and_note(request: Any) -> Any:
            nonlocal has_answered
            try:
                response = send(request)
            except _NETWORK_ERRORS as error:
                if has_answered:  # otherwise this may not be an instance at all
                    self._last, self.metadata_trouble = FailureKind.TRANSIENT, type(error).__name__
                raise
            has_answered = True
            if _of_status(response.status_code) is FailureKind.TRANSIENT:
                self._last, self.metadata_trouble = (
                    FailureKind.TRANSIENT,
                    f"HTTP {response.status_code}",
                )
            return response

        http.send = send_and_note

    def _watch_processes(self, providers: list[Any]) -> list[Any]:
        def start(*arguments: Any, **keywords: Any) -> "subprocess.Popen[bytes]":
            process = self._last = subprocess.Popen(*arguments, **keywords)
            return process

        for provider in providers:
            if provider.METHOD == "custom-process":
                provider._popen = start
        return providers
