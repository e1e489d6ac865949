"""A GET that we build and sign ourselves."""

import functools
import re
import time
import urllib.parse

from safeclient._auth.credentials import Credentials
from safeclient._backends.base import Context
from safeclient._backends.s3 import transport
from safeclient._backends.s3.endpoint import Endpoint, Route
from safeclient._backends.s3.signing import EMPTY_SHA256, Signer
from safeclient._http.hedging import HttpResponse
from safeclient._http.response import Headers

_UNSIGNED_HEADERS = {"accept-encoding": "identity", "user-agent": "safeclient"}
_needs_no_quoting = re.compile(r"[\w./~-]+", re.ASCII).fullmatch


@functools.lru_cache(maxsize=32)
def prepare(
    route: Route,
    headers: Headers,
    pays: bool,
    credentials: Credentials | None,
    second: int,
    payload: str = EMPTY_SHA256,
) -> tuple[str, Signer | None]:
    """The header lines and the signer, which all like requests of one second share."""
    sent = dict(headers, host=route.host_header)
    if pays:
        sent["x-amz-request-payer"] = "requester"
    unsigned = dict(_UNSIGNED_HEADERS)
    if "accept-encoding" in sent:  # Google's front end rewrites it, so it is never signed
        unsigned["accept-encoding"] = sent.pop("accept-encoding")
    signer = Signer(sent, credentials, route.region, second, payload) if credentials else None
    sent = (signer.headers if signer else sent) | unsigned
    lines = "".join(f"{name}: {value}\r\n" for name, value in sent.items())
    return route.proxy_lines + lines, signer


def quoted_path(route: Route, key: str) -> str:
    return route.path_prefix + (key if _needs_no_quoting(key) else urllib.parse.quote(key))


def get(
    endpoint: Endpoint,
    context: Context,
    route: Route,
    headers: Headers,
    stall_timeout: float,
    credentials: Credentials | None,
) -> HttpResponse:
    bucket, key = context.url
    path = quoted_path(route, key)
    second = int(time.time() + endpoint.clock_offset)
    lines, signer = prepare(route, headers, endpoint.settings.pays_for(bucket), credentials, second)
    if signer:
        lines += f"authorization: {signer.authorization(path)}\r\n"
    head = f"GET {route.before_path}{path} HTTP/1.1\r\n{lines}\r\n".encode()
    return transport.get(endpoint, context, route.address, head, headers, stall_timeout)
