"""A TCP connection within one timeout, however many addresses the host has.

A store's name can have eight or more, and `socket.create_connection` gives each the whole timeout.
"""

import socket
import time

from safeclient._errors import is_interrupt

# The resolver and OpenSSL hold their locks while they compute. A connect that is older than this
# is waiting for the network, and a fork can go ahead.
CONNECT_SECONDS = 1.0
_LEAST_SECONDS_FOR_AN_ADDRESS = 0.3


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
        except OSError as error:
            if tried + 1 == len(addresses) or is_interrupt(error):
                raise
        else:
            connection.settimeout(timeout)
            return connection
    raise TimeoutError


def _connect(
    connection: socket.socket, address: tuple[object, ...], seconds: float
) -> socket.socket:
    try:
        connection.settimeout(seconds)
        connection.connect(address)
    except BaseException:
        connection.close()
        raise
    return connection
