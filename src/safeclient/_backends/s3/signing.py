"""Signature Version 4."""

import functools
import hashlib
import hmac
import time
from typing import NamedTuple

from safeclient._auth.credentials import Credentials
from safeclient._http.response import as_header

BLANK = "\0"  # a header's value that differs between a signer's requests
UNSIGNED_PAYLOAD = "UNSIGNED-PAYLOAD"
EMPTY_SHA256 = hashlib.sha256().hexdigest()


class Dialect(NamedTuple):
    """The names in a signed request. A server refuses a request that mixes two dialects."""

    algorithm: str
    service: str
    prefix: str  # of the headers' names
    create_only: tuple[str, str]  # the header that keeps an existing object


AMAZON = Dialect("AWS4", "s3", "x-amz-", ("if-none-match", "*"))
GOOGLE = Dialect("GOOG4", "storage", "x-goog-", ("x-goog-if-generation-match", "0"))


@functools.lru_cache(maxsize=16)
def _daily_key(prefixed_secret: str, scope: str) -> tuple[bytes, bytes]:
    """As HMAC's inner and outer block. Copying an `hmac.HMAC` costs as much as the signature."""
    key = prefixed_secret.encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    block = key.ljust(64, b"\0")
    return bytes(each ^ 0x36 for each in block), bytes(each ^ 0x5C for each in block)


def _trimmed(value: str) -> str:
    """As bytes, since `str.split` takes two bytes that UTF-8 uses for spaces."""
    return b" ".join(value.encode("latin-1").split()).decode("latin-1")


class Signer:
    """Signs any path with one set of headers in one second, so all but the path is done once."""

    def __init__(
        self,
        headers: dict[str, str],
        credentials: Credentials,
        region: str,
        second: int,
        payload: str = EMPTY_SHA256,
        dialect: Dialect = AMAZON,
    ) -> None:
        """`headers` are Latin-1 text, with names in lower case. `payload` is the body's SHA-256."""
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(second))
        algorithm, service, prefix, _ = dialect
        self.headers = headers | {f"{prefix}date": stamp, f"{prefix}content-sha256": payload}
        if credentials.token:
            self.headers[f"{prefix}security-token"] = as_header(credentials.token)
        names = sorted(self.headers)
        lines = "".join(f"{name}:{_trimmed(self.headers[name])}\n" for name in names)
        scope = f"{stamp[:8]}/{region}/{service}/{algorithm.lower()}_request"
        self._after_query = f"\n{lines}\n{';'.join(names)}\n{payload}"
        inner, self._outer = _daily_key(algorithm + credentials.secret_key, scope)
        self._inner = inner + f"{algorithm}-HMAC-SHA256\n{stamp}\n{scope}\n".encode()
        self._before_signature = (
            f"{algorithm}-HMAC-SHA256 Credential={as_header(credentials.access_key)}/{scope}, "
            f"SignedHeaders={';'.join(names)}, Signature="
        )

    def authorization(
        self, quoted_path: str, method: str = "GET", query: str = "", blank: str = ""
    ) -> str:
        """`query` is quoted and sorted."""
        rest = self._after_query.replace(BLANK, blank) if blank else self._after_query
        request = hashlib.sha256(f"{method}\n{quoted_path}\n{query}{rest}".encode("latin-1"))
        inner = hashlib.sha256(self._inner + request.hexdigest().encode()).digest()
        return self._before_signature + hashlib.sha256(self._outer + inner).hexdigest()
