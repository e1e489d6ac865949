"""A TCP connection within one timeout, however many addresses the host has.

A store's name can have eight or more, and `socket.create_connection` gives each the whole timeout.
"""

import errno
import os
import re
import socket
import time
from collections.abc import Callable
from typing import NamedTuple

from safeclient._http.failures import RequestFailure, RetryAction
from safeclient._interrupts import unless_interrupt

# The resolver and OpenSSL hold their locks while they compute. A connect that is older than this
# is waiting for the network, and a fork can go ahead.
CONNECT_SECONDS = 1.0
_LEAST_SECONDS_FOR_AN_ADDRESS = 0.3
_LONGEST_PROXY_REPLY = 16 * 1024


class Proxy(NamedTuple):
    host: str
    port: int
    secure: bool
    header_lines: str  # with its password, if it has one


def encoded(host: str) -> bytes:
    """The IDNA codec is Python code, which would restate a signal handler's exception."""
    return host.encode("ascii" if host.isascii() else "idna")


def connect(host: str, port: int, timeout: float) -> socket.socket:
    addresses = socket.getaddrinfo(encoded(host), port, 0, socket.SOCK_STREAM)
    deadline = time.monotonic() + timeout
    for tried, (family, kind, protocol, _, address) in enumerate(addresses):
        if (left := deadline - time.monotonic()) <= 0:
            break
        seconds = min(max(left / (len(addresses) - tried), _LEAST_SECONDS_FOR_AN_ADDRESS), left)
        try:
            connection = _connect(socket.socket(family, kind, protocol), address, seconds)
        except unless_interrupt(OSError):
            if tried + 1 == len(addresses):
                raise
        else:
            return connection
    raise timed_out()


def timed_out() -> TimeoutError:
    """A socket's own `TimeoutError` has no `errno`, and would look like an alarm's."""
    return TimeoutError(errno.ETIMEDOUT, "timed out")


def open_tunnel(exchange: Callable[[bytes], bytes], proxy: Proxy, host: str, port: int) -> None:
    """`exchange` sends bytes to the proxy, and returns the next bytes that come from it."""
    place = (f"[{host}]" if ":" in host else encoded(host).decode()) + f":{port}"
    request = f"CONNECT {place} HTTP/1.1\r\nhost: {place}\r\n{proxy.header_lines}\r\n"
    reply = exchange(request.encode())
    while b"\r\n\r\n" not in reply and len(reply) < _LONGEST_PROXY_REPLY:
        reply += exchange(b"")
    status = int(match[1]) if (match := re.match(rb"HTTP/1\.\d (\d{3})", reply)) else 0
    if not 200 <= status < 300:
        action = RetryAction.BACK_OFF if status >= 500 else RetryAction.NONE
        answer = f"HTTP {status}" if status else "something other than HTTP"
        raise RequestFailure(action, f"the proxy {proxy.host}:{proxy.port} answers {answer}")


def _connect(
    connection: socket.socket, address: tuple[object, ...], seconds: float
) -> socket.socket:
    try:
        connection.settimeout(seconds)
        code = connection.connect_ex(address)
        if code == errno.EWOULDBLOCK:
            raise timed_out()
        if code:
            raise OSError(code, os.strerror(code))
    except BaseException:
        connection.close()
        raise
    return connection
