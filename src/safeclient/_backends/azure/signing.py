"""Azure's Shared Key signature."""

import base64
import hmac
import urllib.parse

from safeclient._backends.rest import Request

_STANDARD_HEADERS = (
    *("content-encoding", "content-language", "content-length", "content-md5", "content-type"),
    *("date", "if-modified-since", "if-match", "if-none-match", "if-unmodified-since", "range"),
)


def authorization(account: str, key: bytes, request: Request) -> str:
    headers = dict(request.headers)
    headers["content-length"] = str(request.body.size or "")
    lines = [request.method, *[headers.get(name, "") for name in _STANDARD_HEADERS]]
    # The service sorts "_" before the digits.
    own = sorted(
        (name for name in headers if name[:5] == "x-ms-"), key=lambda n: n.replace("_", "!")
    )
    lines += [f"{name}:{headers[name]}" for name in own]
    lines.append(f"/{account}{request.url.path}")
    if request.url.query:
        pairs = sorted(urllib.parse.parse_qsl(request.url.query))
        lines += [f"{name}:{value}" for name, value in pairs]
    signature = hmac.digest(key, "\n".join(lines).encode(), "sha256")
    return f"SharedKey {account}:{base64.b64encode(signature).decode()}"
