"""Google's and Azure's bearer tokens.

Their libraries' objects hold locks and connections that no fork may inherit, so each lookup builds
them anew, and keeps only the token and its expiry.
"""

import abc
import datetime
import os
import time
from typing import Any

from safeclient._auth.credentials import (
    PERMANENT,
    TRANSIENT,
    UNCLEAR,
    Credentials,
    LookupFailed,
    cleaned,
    schedule,
)
from safeclient._auth.shared import SharedLookup
from safeclient._concurrency.fork import LONGEST_FORK, delay_fork
from safeclient._errors import CredentialsError
from safeclient._http.retry import RetryPolicy
from safeclient._interrupts import unless_interrupt

_GOOGLES_FILE = "GOOGLE_APPLICATION_CREDENTIALS"
_DELAY_FORK_SECONDS = 3.0  # a lookup that is older is waiting for the network


class Tokens(SharedLookup):
    library: str
    extra: str
    advice: str

    def __init__(self, *variables: str) -> None:
        """`variables` are those that choose whom the library signs in as."""
        super().__init__()
        self.identity = ascii([self.library, *map(os.environ.get, variables)])

    @abc.abstractmethod
    def _import(self) -> None: ...

    @abc.abstractmethod
    def _token(self) -> tuple[str, float | None, str | None]:
        """With its expiry, and the project that pays for requests."""

    @abc.abstractmethod
    def _classify(self, error: Exception) -> RetryPolicy: ...

    def _ask_the_source(self) -> Credentials:
        try:
            with delay_fork(LONGEST_FORK):
                self._import()
        except ImportError:
            why = f"{self.library} is missing: pip install 'safeclient[{self.extra}]'"
            raise LookupFailed(CredentialsError(f"{why}, or {self.advice}"), PERMANENT) from None
        try:
            with delay_fork(_DELAY_FORK_SECONDS):
                token, expiry, project = self._token()
            now, parts = time.time(), cleaned("", "", token)
            times = schedule(now, expiry) if expiry else ()
            return Credentials(*parts, project, self.library, now, *times)
        except unless_interrupt(Exception) as error:
            # The other arguments can be the token service's whole reply.
            first = error.args[0] if error.args else ""
            why, policy = " ".join(str(first).split())[:1500], self._classify(error)
            why = f"{self.library}: {why or type(error).__name__}"
        if policy is not TRANSIENT:
            why = f"{why.rstrip('.')}. Sign in, or {self.advice}"
        raise LookupFailed(CredentialsError(why), policy)


class GoogleTokens(Tokens):
    library, extra, advice = "google-auth", "gcs", "pass anonymous=True for a public bucket"

    def __init__(self, requester_pays: bool) -> None:
        super().__init__(_GOOGLES_FILE, "CLOUDSDK_CONFIG")
        self._requester_pays, self._file = requester_pays, os.environ.get(_GOOGLES_FILE)

    def _import(self) -> None:
        import google.auth.transport.requests  # noqa: F401

    def _token(self) -> tuple[str, float | None, str | None]:
        import google.auth.transport.requests

        request = google.auth.transport.requests.Request()
        with request.session:
            scopes = ["https://www.googleapis.com/auth/cloud-platform"]
            found: Any
            if self._file and self._file != os.environ.get(_GOOGLES_FILE):  # for another fetcher
                found, project = google.auth.load_credentials_from_file(self._file, scopes)
            else:
                found, project = google.auth.default(scopes)
            found.refresh(request)
        expiry = found.expiry and found.expiry.replace(tzinfo=datetime.timezone.utc).timestamp()
        payer = found.quota_project_id or (project if self._requester_pays else None)
        return found.token, expiry, payer

    def _classify(self, error: Exception) -> RetryPolicy:
        from google.auth.exceptions import TransportError

        is_outage = any(isinstance(each, TransportError) for each in (error, error.__cause__))
        return TRANSIENT if is_outage or getattr(error, "retryable", False) else PERMANENT


class AzureTokens(Tokens):
    library, extra = "azure-identity", "azure"
    advice = "set AZURE_STORAGE_CONNECTION_STRING, or pass anonymous=True for a public container"

    def __init__(self) -> None:
        super().__init__("AZURE_TENANT_ID", "AZURE_CLIENT_ID", "AZURE_USERNAME", "AZURE_CONFIG_DIR")

    def _import(self) -> None:
        import azure.identity  # noqa: F401

    def _token(self) -> tuple[str, float | None, str | None]:
        from azure.identity import DefaultAzureCredential

        with DefaultAzureCredential() as chain:
            token = chain.get_token("https://storage.azure.com/.default")
        return token.token, token.expires_on, None

    def _classify(self, error: Exception) -> RetryPolicy:
        return UNCLEAR  # the chain raises one class for an outage and for having no source
