"""What opens a connection: TCP, a proxy's tunnel, and the TLS context.

A store's name can have eight or more addresses, and `socket.create_connection` gives each the whole
timeout, so `connect` shares one between them. A TLS context is made once in a process, since
parsing a CA bundle takes 50 ms and 0.7 MiB.
"""

import errno
import functools
import ipaddress
import os
import re
import select
import socket
import ssl
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from safeclient._concurrency.fork import ProcessLocal, delay_fork
from safeclient._concurrency.loop import one_at_a_time
from safeclient._concurrency.setup_lock import SetupLock
from safeclient._concurrency.wait import SLICE, Deadline, check_cancelled, ready
from safeclient._errors import InvalidArgumentError
from safeclient._http.failures import RequestFailure, RetryAction
from safeclient._http.interim import without_interim
from safeclient._interrupts import ignoring, unless_interrupt
from safeclient._util.lru import LRUCache

# The resolver and OpenSSL hold their locks while they compute. A lookup that is older than this
# is waiting for the network, and a fork can go ahead.
CONNECT_SECONDS = 1.0
_LEAST_SECONDS_FOR_AN_ADDRESS = 0.3
_LONGEST_PROXY_REPLY = 16 * 1024
_is_hashed_name = re.compile(r"[0-9a-f]{8}\.\d+").fullmatch
_contexts: ProcessLocal[LRUCache[ssl.SSLContext]] = ProcessLocal(lambda: LRUCache(16))
_contexts_lock = ProcessLocal(SetupLock)
_answers: ProcessLocal[LRUCache[list[Any]]] = ProcessLocal(lambda: LRUCache(64))  # with their time


Exchange = Callable[[bytes], Awaitable[bytes]]
"""Sends bytes, and returns the next bytes that come back."""


Trusted = tuple[str, ...] | None
"""Files and folders of CA certificates. The first must be usable. None verifies nothing."""


class Proxy(NamedTuple):
    host: str
    port: int
    secure: bool
    header_lines: str  # with its password, if it has one


def encoded(host: str) -> bytes:
    """The IDNA codec is Python code, which would restate a signal handler's exception."""
    return host.encode("ascii" if host.isascii() else "idna")


async def connect(
    host: str, port: int, timeout: float, new_socket: Callable[[int, int, int], socket.socket]
) -> None:
    """Connects the last socket that it has asked `new_socket` for."""
    addresses = await _addresses(host, port, timeout)
    deadline = time.monotonic() + timeout
    for tried, (family, kind, protocol, _, address) in enumerate(addresses):
        if (left := deadline - time.monotonic()) <= 0:
            break
        seconds = min(max(left / (len(addresses) - tried), _LEAST_SECONDS_FOR_AN_ADDRESS), left)
        try:
            return await _connect(new_socket(family, kind, protocol), address, seconds)
        except unless_interrupt(OSError):
            if tried + 1 == len(addresses):
                raise
    raise timed_out()


async def _addresses(host: str, port: int, timeout: float) -> list[Any]:
    """The connections that a batch opens together share one lookup, and spread over its answer."""
    asked_at, answer = time.monotonic(), _answers.get().get((host, port), lambda: [0.0, []])

    def look_up() -> list[Any]:
        answered_at, found = answer
        if answered_at > asked_at:
            alike = [each for each in found if each[0] == found[0][0]]  # IPv6 may lead nowhere
            found[:] = [*alike[1:], alike[0], *(each for each in found if each not in alike)]
        else:
            with delay_fork(CONNECT_SECONDS):
                found = socket.getaddrinfo(encoded(host), port, 0, socket.SOCK_STREAM)
            answer[:] = time.monotonic(), found
        return list(found)

    if _is_an_address(host):
        return look_up()
    return await one_at_a_time(host, look_up, Deadline(timeout), lambda: answer[0] > asked_at)


def _is_an_address(host: str) -> bool:
    """What only looks like one, as 300.1.2.3 does, is a name that the resolver has to ask about."""
    try:
        ipaddress.ip_address(host)
    except unless_interrupt(ValueError):
        return False
    return True


async def wait_until(deadline: float, connection: socket.socket, events: int) -> None:
    """For one of `poll`'s events, while a connection is being opened."""
    while (left := deadline - time.monotonic()) > 0:
        if await ready((connection.fileno(),), events, min(left, SLICE)):
            return
        check_cancelled()
    raise timed_out()


def timed_out() -> TimeoutError:
    """A socket's own `TimeoutError` has no `errno`, and would look like an alarm's."""
    return TimeoutError(errno.ETIMEDOUT, "timed out")


async def open_tunnel(exchange: Exchange, proxy: Proxy, host: str, port: int) -> None:
    place = (f"[{host}]" if ":" in host else encoded(host).decode()) + f":{port}"
    request = f"CONNECT {place} HTTP/1.1\r\nhost: {place}\r\n{proxy.header_lines}\r\n"
    received = await exchange(request.encode())
    while b"\r\n\r\n" not in (reply := without_interim(received)):
        if len(received) >= _LONGEST_PROXY_REPLY:
            break
        received += await exchange(b"")
    status = int(match[1]) if (match := re.match(rb"HTTP/1\.\d (\d{3})", reply)) else 0
    if not 200 <= status < 300:
        action = RetryAction.BACK_OFF if status >= 500 else RetryAction.NONE
        answer = f"HTTP {status}" if status else "something other than HTTP"
        raise RequestFailure(action, f"the proxy {proxy.host}:{proxy.port} answers {answer}")


async def _connect(connection: socket.socket, address: tuple[object, ...], seconds: float) -> None:
    connection.setblocking(False)
    code = connection.connect_ex(address)
    if code == errno.EINPROGRESS:
        await wait_until(time.monotonic() + seconds, connection, select.POLLOUT)
        code = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
    if code:
        raise OSError(code, os.strerror(code))


def tls_context(trusted: Trusted, user: str) -> ssl.SSLContext:
    """Each `user` has its own, since urllib3 changes what it is given."""
    find = functools.partial(_contexts.get().get, (trusted, user), lambda: _new_context(trusted))
    with delay_fork(10):
        return _contexts_lock.get().run(find)


def _new_context(trusted: Trusted) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if trusted is None:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context
    try:
        _load(context, trusted[0])
    except unless_interrupt(OSError) as error:
        raise InvalidArgumentError(f"cannot load the CA bundle {trusted[0]!r}: {error}") from None
    for path in trusted[1:]:
        with ignoring(OSError):
            _load(context, path)
    return context


def _load(context: ssl.SSLContext, path: str) -> None:
    if not os.path.isdir(path):
        context.load_verify_locations(path)
    elif any(map(_is_hashed_name, os.listdir(path))):
        context.load_verify_locations(capath=path)
    else:
        raise OSError("OpenSSL finds no certificate in this folder: run `openssl rehash` on it")
