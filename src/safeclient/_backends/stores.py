"""Which backend a URL belongs to, and the variables that configure those other than S3's.

A backend is made at its first URL, so a store that is set up wrongly troubles only its own users.
The holders of tokens are made at once, since only the forks that come later can share them.
"""

import dataclasses
import functools
import hashlib
import os
import re
from typing import Any

from safeclient._auth.hub_token import HubToken
from safeclient._auth.tokens import AzureTokens, GoogleTokens
from safeclient._backends import hub
from safeclient._backends.azure import url as azure_url
from safeclient._backends.azure.account import Account, account_in, named
from safeclient._backends.azure.backend import AzureBackend
from safeclient._backends.base import Backend
from safeclient._backends.gcs import backend as gcs
from safeclient._backends.local import LocalBackend
from safeclient._backends.s3.backend import S3Backend
from safeclient._backends.trust import trusted_by
from safeclient._backends.web import WebBackend
from safeclient._errors import InvalidArgumentError
from safeclient._http.client import HttpClient
from safeclient._http.url import HttpUrl, parse_http_url
from safeclient._util.arguments import wrong_type
from safeclient._util.lru import LRUCache
from safeclient._util.text import without_secrets
from safeclient._util.variables import first_set

WEB_SCHEMES = "http", "https"
REMOTE_SCHEMES = ("s3", "s3a", "gs", "gcs", *azure_url.SCHEMES, *WEB_SCHEMES, "hf")
_SCHEME = re.compile(r"\s*([a-z][a-z0-9+.-]*):/(/?)", re.IGNORECASE)
_CA_VARIABLES = "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"
_PREFIXES = (
    *("GOOGLE_", "GCE_", "CLOUDSDK_", "STORAGE_EMULATOR_HOST", "API_ENDPOINT_OVERRIDE"),
    *("AZURE_", "IDENTITY_", "MSI_"),
    *("HF_", "HUGGING_FACE_", "XDG_CACHE_HOME"),
    *(*_CA_VARIABLES, "SSL_CERT_DIR"),
)

_tokens: LRUCache[tuple[GoogleTokens, AzureTokens]] = LRUCache(8)


def scheme_of(text: str) -> str:
    """In lower case, or "" for a path."""
    match = _SCHEME.match(text)
    return match[1].lower() if match and match[2] else ""


def is_web(text: str) -> bool:
    return scheme_of(text) in WEB_SCHEMES


def shown(url: Any) -> str:
    """As a message may show it. In a key or a path, a "?" or an "@" is no secret."""
    text = str(url)
    is_plain = scheme_of(text) in {"", "file", *REMOTE_SCHEMES} and not is_web(text)
    return text if is_plain else without_secrets(text)


def _variables() -> dict[str, str]:
    return {name: os.environ.get(name, "") for name in os.environ if name.startswith(_PREFIXES)}


def variables_digest() -> bytes:
    return _digest(_variables())


def _digest(variables: dict[str, str]) -> bytes:
    return hashlib.sha256(ascii(sorted(variables.items())).encode()).digest()


@dataclasses.dataclass(frozen=True)
class Endpoints:
    """Fixed when a fetcher is made, and pickled with it. Empty means the cloud's own."""

    gcs: str
    gcs_is_emulated: bool
    azure: str
    azure_account: str
    hub: str
    verify: bool | str

    @classmethod
    def here(cls, verify: bool | str | None) -> "Endpoints":
        first = functools.partial(first_set, os.environ)
        account, emulator = account_in(os.environ), first("STORAGE_EMULATOR_HOST")
        if emulator and "://" not in emulator:
            emulator = f"http://{emulator}"
        if verify is None or verify == "":
            verify = first(*_CA_VARIABLES) or True
        return cls(
            without_secrets(emulator or first("API_ENDPOINT_OVERRIDE")),
            bool(emulator),
            without_secrets(account.endpoint),
            account.name,
            without_secrets(first("HF_ENDPOINT")),
            os.path.abspath(os.path.expanduser(verify)) if isinstance(verify, str) else verify,
        )


class Stores:
    def __init__(
        self,
        s3: S3Backend,
        endpoints: Endpoints,
        ignore_signatures: bool | tuple[str, ...],
        s3_fault: str,
    ) -> None:
        self.endpoints, self.ignore_signatures = endpoints, ignore_signatures
        self._s3_fault = s3_fault
        self._settings = settings = s3.endpoint.settings
        self._namespace = settings.cache_namespace or ""
        self._http = HttpClient(trusted_by(endpoints.verify))
        self._variables, pays = _variables(), settings.requester_pays
        self._google_tokens, self._azure_tokens = _tokens.get(
            (_digest(self._variables), pays), lambda: (GoogleTokens(pays), AzureTokens())
        )
        local = LocalBackend(as_store=True)
        self._by_scheme: dict[str, Backend] = {"file": local, "": local}
        self._by_scheme |= {} if s3_fault else {"s3": s3, "s3a": s3}
        self._accounts: LRUCache[Backend] = LRUCache(64)

    def backend_for(self, url: Any) -> Backend:
        if not isinstance(url, str):
            if isinstance(url, os.PathLike):
                return self.backend_for(os.fsdecode(url))
            raise wrong_type("a URL", "a str or a path", url)
        match = _SCHEME.match(url)
        scheme = match[1].lower() if match else ""
        if match and not match[2]:
            if scheme in {"file", *REMOTE_SCHEMES}:  # as pathlib leaves a URL
                raise InvalidArgumentError(
                    f"{without_secrets(url)!r} lacks a slash: write {scheme}://. A Path drops one"
                )
            scheme = ""
        if backend := self._by_scheme.get(scheme):
            return backend
        if scheme in azure_url.SCHEMES:
            _, name, cloud, *_ = azure_url.parse_url(url, True, self.endpoints.azure_account)
            return self._accounts.get((name, cloud), lambda: self._azure(name, cloud))
        return self._by_scheme.setdefault(scheme, self._make(scheme, url))

    def _make(self, scheme: str, url: str) -> Backend:
        endpoints, is_anonymous = self.endpoints, self._settings.anonymous
        if scheme in {"s3", "s3a"}:
            raise InvalidArgumentError(self._s3_fault)
        if scheme in WEB_SCHEMES:
            return WebBackend(self._http, self._namespace, self.ignore_signatures)
        if scheme == "hf":
            token = HubToken(self._variables, is_anonymous)
            endpoint = _endpoint(endpoints.hub or hub.ENDPOINT, "HF_ENDPOINT")
            return hub.HubBackend(self._http, endpoint, token, self._namespace)
        if scheme == "gcs":
            return self.backend_for("gs://")
        if scheme == "gs":
            has_file = self._variables.get("GOOGLE_APPLICATION_CREDENTIALS")
            is_anonymous |= endpoints.gcs_is_emulated and not has_file
            endpoint = _endpoint(endpoints.gcs or gcs.ENDPOINT, "GCS's endpoint")
            tokens = None if is_anonymous else self._google_tokens
            return gcs.GcsBackend(self._http, endpoint, tokens, self._namespace)
        raise InvalidArgumentError(
            f"{without_secrets(url)!r} is of no store that safeclient knows: write s3://, gs://, "
            "az://, https://, hf://, file:// or a path"
        )

    def _azure(self, name: str, cloud: str) -> Backend:
        default = Account(self.endpoints.azure_account, self.endpoints.azure)
        # A default that is only a name yields to the cloud in the URL.
        is_default = not name or (name == default.name and default != named(name))
        account = default if is_default else named(name, cloud)
        if not account.endpoint:
            raise InvalidArgumentError(
                "no Azure account is named: set AZURE_STORAGE_ACCOUNT_NAME, or a whole "
                "AZURE_STORAGE_CONNECTION_STRING, or write "
                "abfs://container@account.dfs.core.windows.net/key"
            )
        _endpoint(account.endpoint, "the Azure account's endpoint")
        if self._settings.anonymous:
            return AzureBackend(self._http, account, None, self._namespace, default.name)
        # A key or a SAS is for one account. With no name beside it, that is the URL's.
        if (here := account_in(self._variables)).name in {"", account.name}:
            sas = here.sas if here.endpoint in {"", account.endpoint} else ""  # it is sent as it is
            account = dataclasses.replace(account, key=here.key, sas=sas)
        return AzureBackend(self._http, account, self._azure_tokens, self._namespace, default.name)


def _endpoint(text: str, label: str) -> HttpUrl:
    try:
        if "@" not in text and not (url := parse_http_url(text)).query:
            return url
    except InvalidArgumentError:
        pass
    raise InvalidArgumentError(f"{label} must look like https://host, with no keys in it: {text!r}")
