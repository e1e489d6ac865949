"""Signature Version 4, for GETs with no query and no body."""

import functools
import hashlib
import hmac
import time

from safeclient._boto.credential_chain import Credentials

_EMPTY_SHA256 = hashlib.sha256().hexdigest()


@functools.lru_cache(maxsize=16)
def _daily_key(secret_key: str, scope: str) -> hmac.HMAC:
    key = f"AWS4{secret_key}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return hmac.new(key, digestmod="sha256")


class Signer:
    """Signs any path with one set of headers in one second, so all but the path is done once."""

    def __init__(
        self, headers: dict[str, str], credentials: Credentials, region: str, second: int
    ) -> None:
        """The names in `headers` are in lower case."""
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(second))
        self.headers = headers | {"x-amz-date": stamp, "x-amz-content-sha256": _EMPTY_SHA256}
        if credentials.token:
            self.headers["x-amz-security-token"] = credentials.token
        names = sorted(self.headers)
        lines = "".join(f"{name}:{self.headers[name]}\n" for name in names)
        scope = f"{stamp[:8]}/{region}/s3/aws4_request"
        self._after_path = f"\n\n{lines}\n{';'.join(names)}\n{_EMPTY_SHA256}"
        self._mac = _daily_key(credentials.secret_key, scope).copy()
        self._mac.update(f"AWS4-HMAC-SHA256\n{stamp}\n{scope}\n".encode())
        self._before_signature = (
            f"AWS4-HMAC-SHA256 Credential={credentials.access_key}/{scope}, "
            f"SignedHeaders={';'.join(names)}, Signature="
        )

    def authorization(self, quoted_path: str) -> str:
        request = hashlib.sha256(f"GET\n{quoted_path}{self._after_path}".encode())
        mac = self._mac.copy()
        mac.update(request.hexdigest().encode())
        return self._before_signature + mac.hexdigest()
