"""A TCP connection within one timeout, however many addresses the host has.

S3's names have eight or more, and `socket.create_connection` gives each of them the whole timeout.
"""

import socket
import time

_LEAST_SECONDS_FOR_AN_ADDRESS = 0.3


def dial(host: str, port: int, timeout: float) -> socket.socket:
    addresses = socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)
    deadline = time.monotonic() + timeout
    failure: OSError = TimeoutError()
    for tried, (family, kind, protocol, _, address) in enumerate(addresses):
        if (left := deadline - time.monotonic()) <= 0:
            break
        seconds = min(max(left / (len(addresses) - tried), _LEAST_SECONDS_FOR_AN_ADDRESS), left)
        try:
            connection = _connect(socket.socket(family, kind, protocol), address, seconds)
        except OSError as error:
            failure = error
        else:
            connection.settimeout(timeout)
            return connection
    raise failure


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
