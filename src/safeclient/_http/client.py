"""Requests to any URL, through the environment's proxies, and a GET's redirects.

Credentials go only to the origin that the caller named, and never after a redirect has left it.
"""

import dataclasses
import time
import urllib.parse
import urllib.request
from collections.abc import Awaitable, Mapping
from typing import NamedTuple

from safeclient._concurrency.wait import Deadline
from safeclient._errors import InvalidArgumentError
from safeclient._http.connect import Proxy, Trusted
from safeclient._http.connection import Address
from safeclient._http.context import RequestContext, Server
from safeclient._http.failures import (
    LONGEST_ERROR_BODY,
    InvalidResponse,
    RequestFailure,
    RetryAction,
)
from safeclient._http.hedging import HedgedRequest, HttpResponse
from safeclient._http.response import REDIRECTS, Headers
from safeclient._http.sending import Sender
from safeclient._http.source import UploadSource
from safeclient._http.url import DEFAULT_PORTS, HttpUrl, basic_authorization, parse_http_url
from safeclient._util.lru import LRUCache

MOST_REDIRECTS = 10
_DEFAULT_HEADERS = (("accept-encoding", "identity"), ("user-agent", "safeclient"))
_LONGEST_BODY = 64 * 2**20  # of a listing's page


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


class Answer(NamedTuple):
    response: HttpResponse
    url: HttpUrl  # where it came from
    first_party: Mapping[str, str]  # the headers of the last reply of the origin first asked


@dataclasses.dataclass
class Host:
    """An origin, and the way to it."""

    address: Address
    name: str  # as the Host header has it
    before_path: str = ""  # a proxy that forwards is told the origin too
    proxy_lines: str = ""  # and its password
    has_answered: bool = False

    def head(self, method: str, url: HttpUrl, headers: Headers) -> bytes:
        """`headers` are Latin-1 text."""
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers)
        for name, value in _DEFAULT_HEADERS:
            if f"{name}: " not in lines:
                lines += f"{name}: {value}\r\n"
        target = f"{self.before_path}{url.path}{'?' if url.query else ''}{url.query}"
        start = f"{method} {target} HTTP/1.1\r\nhost: {self.name}\r\n{self.proxy_lines}"
        return f"{start}{lines}\r\n".encode("latin-1")

    async def ask(self, sending: Awaitable[HttpResponse]) -> HttpResponse:
        try:
            response = await sending
        except RequestFailure as failure:
            if failure.action is RetryAction.CHECK_ADDRESS:
                failure.remedy = lambda: self.has_answered
            raise
        self.has_answered = True
        return response


class HttpClient:
    """Each method makes one attempt, and raises `RequestFailure` only if there is no reply."""

    def __init__(self, trusted: Trusted) -> None:
        self._trusted = trusted
        self._hosts: LRUCache[Host] = LRUCache(256)

    async def get(
        self, context: RequestContext[Server], url: HttpUrl, headers: Headers, stall_timeout: float
    ) -> HttpResponse:
        host = self.host(url.origin)
        request = HedgedRequest(context, host.address, host.head("GET", url, headers), headers)
        return await host.ask(request.send(stall_timeout))

    async def follow(
        self,
        context: RequestContext[Server],
        url: HttpUrl,
        headers: Headers,
        stall_timeout: float,
        credentials: Headers = (),
    ) -> Answer:
        """A GET, and its redirects."""
        is_first_party = True
        for _ in range(MOST_REDIRECTS + 1):
            sent = headers + credentials if is_first_party else headers
            response = await self.get(context, url, sent, stall_timeout)
            if is_first_party:
                first_party = response.headers
            if response.status not in REDIRECTS or "location" not in response.headers:
                return Answer(response, url, first_party)
            response.close()
            origin, url = url.origin, redirected(url, response.headers["location"])
            is_first_party &= url.origin in (origin, origin.replace("http:", "https:", 1))
        raise RequestFailure(RetryAction.NONE, f"it redirects more than {MOST_REDIRECTS} times")

    async def send(
        self,
        sender: Sender,
        method: str,
        url: HttpUrl,
        headers: Headers,
        body: UploadSource,
        stall_timeout: float,
    ) -> HttpResponse:
        """It is not hedged."""
        host = self.host(url.origin)
        if method != "GET":
            headers += (("content-length", str(body.size)),)
        head = host.head(method, url, headers)
        return await host.ask(sender.send(host.address, head, body, stall_timeout))

    def host(self, origin: str) -> Host:
        return self._hosts.get(origin, lambda: self._find(origin))

    def _find(self, origin: str) -> Host:
        parts = urllib.parse.urlsplit(origin)
        port, secure = parts.port or DEFAULT_PORTS[parts.scheme], parts.scheme == "https"
        proxy = None if urllib.request.proxy_bypass(parts.netloc) else _proxy_for(parts.scheme)
        address = Address(parts.hostname or "", port, secure, self._trusted, proxy)
        if proxy and not secure:
            return Host(address, parts.netloc, origin, proxy.header_lines)
        return Host(address, parts.netloc)


def redirected(url: HttpUrl, location: str) -> HttpUrl:
    try:
        target = url.follow(location)
    except InvalidArgumentError:
        raise RequestFailure(RetryAction.NONE, "it redirects to no http(s):// URL") from None
    if url.origin.startswith("https:") and not target.origin.startswith("https:"):
        raise RequestFailure(RetryAction.NONE, f"it redirects to {target}, which is not encrypted")
    return target


async def read_body(response: HttpResponse, stall: Deadline, patience: float = 0.0) -> bytes:
    """Read all of it, and close it. For `patience` seconds, any byte counts as progress."""
    body, patient_until = bytearray(), time.monotonic() + patience
    try:
        while piece := await response.read(stall):
            stall.advance(len(piece))
            if time.monotonic() < patient_until:
                stall.renew()
            body += piece
            if len(body) > _LONGEST_BODY:
                raise InvalidResponse("it is too long")
    finally:
        response.close()
    return bytes(body)


async def read_error(response: HttpResponse, stall: Deadline) -> bytes:
    """As much of it as can be had, and close it."""
    body = b""
    try:
        while len(body) < LONGEST_ERROR_BODY and (piece := await response.read(stall)):
            body += piece
    except RequestFailure:
        if not body and response.status in {400, 403} and "content-length" in response.headers:
            raise  # only the body tells expired keys from a refusal
    finally:
        response.close()
    return body[:LONGEST_ERROR_BODY]


def _proxy_for(scheme: str) -> Proxy | None:
    if not (text := urllib.request.getproxies().get(scheme, "").strip()):
        return None
    text = text if "://" in text else f"http://{text.removeprefix('//')}"
    if not text.lower().startswith(("http://", "https://")):
        raise InvalidArgumentError(
            f"the proxy in {scheme.upper()}_PROXY must start with http:// or https://"
        )
    parts, password = urllib.parse.urlsplit(parse_http_url(text).origin), basic_authorization(text)
    lines = f"proxy-authorization: {password}\r\n" if password else ""
    port = parts.port or DEFAULT_PORTS[parts.scheme]
    return Proxy(parts.hostname or "", port, parts.scheme == "https", lines)
