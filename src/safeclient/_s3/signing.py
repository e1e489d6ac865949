"""Signature Version 4, for a GET with no query and no body."""

import functools
import hashlib
import hmac
import time

from safeclient._sessions.lookup import Keys

_EMPTY_SHA256 = hashlib.sha256().hexdigest()


@functools.lru_cache(maxsize=4)
def timestamp(second: int) -> str:
    return time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(second))


@functools.lru_cache(maxsize=16)
def _daily_signer(secret_key: str, scope: str) -> hmac.HMAC:
    key = f"AWS4{secret_key}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return hmac.new(key, digestmod="sha256")


def sign(path: str, headers: dict[str, str], keys: Keys, region: str, now: float) -> None:
    """Add the signature to `headers`, whose names are in lower case. `path` is already quoted."""
    stamp = headers["x-amz-date"] = timestamp(int(now))
    headers["x-amz-content-sha256"] = _EMPTY_SHA256
    if keys.token:
        headers["x-amz-security-token"] = keys.token
    names = sorted(headers)
    signed_names = ";".join(names)
    lines = "".join([f"{name}:{headers[name]}\n" for name in names])
    request = f"GET\n{path}\n\n{lines}\n{signed_names}\n{_EMPTY_SHA256}"
    scope = f"{stamp[:8]}/{region}/s3/aws4_request"
    signer = _daily_signer(keys.secret_key, scope).copy()
    digest = hashlib.sha256(request.encode()).hexdigest()
    signer.update(f"AWS4-HMAC-SHA256\n{stamp}\n{scope}\n{digest}".encode())
    headers["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={keys.access_key}/{scope}, "
        f"SignedHeaders={signed_names}, Signature={signer.hexdigest()}"
    )
