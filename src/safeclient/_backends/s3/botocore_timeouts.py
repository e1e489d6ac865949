"""Deadlines and size limits for botocore's replies, whose own timeout restarts with every byte."""

import contextlib
import dataclasses
import http.client
import io
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from safeclient._http.connect import dial
from safeclient._request.failures import LONGEST_ERROR_BODY


@dataclasses.dataclass
class Pace:
    """The terms of the calling thread's current read, and what became of it."""

    seconds: float  # counted from the first receive, so that a long upload does not use them up
    is_cancelled: Callable[[], bool]
    patient_until: float = 0.0  # until then, any byte starts `seconds` again
    deadline: float | None = None
    ran_out: bool = False
    status: int = 0  # botocore turns a 200 that it cannot parse into a 500
    error_body: bytes = b""


_current = threading.local()  # every request of a client with these responses is `paced`


@contextlib.contextmanager
def paced(pace: Pace) -> Iterator[None]:
    _current.pace = pace
    try:
        yield
    finally:
        del _current.pace


class _PacedReader(io.RawIOBase):
    """Ends the stream when time is up, where an exception would lose the bytes read so far."""

    def __init__(self, connection: socket.socket, keeps_it_open: io.RawIOBase) -> None:
        self._socket, self._keeps_it_open = connection, keeps_it_open

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        pace: Pace = _current.pace
        if pace.deadline is None:
            pace.deadline = time.monotonic() + pace.seconds
        while (left := pace.deadline - time.monotonic()) > 0 and not pace.is_cancelled():
            self._socket.settimeout(min(left, 0.2))
            with contextlib.suppress(TimeoutError):
                count = self._socket.recv_into(buffer)
                if (now := time.monotonic()) < pace.patient_until:
                    pace.deadline = now + pace.seconds
                return count
        pace.ran_out = True
        # urllib3 takes this for the body's end, and would send the next request after the rest.
        with contextlib.suppress(OSError):
            tcp: Any = getattr(self._socket, "socket", self._socket)  # under an HTTPS proxy's TLS
            socket.socket.shutdown(tcp, socket.SHUT_RDWR)
        return 0

    def close(self) -> None:
        self._keeps_it_open.close()
        super().close()


class PacedResponse(http.client.HTTPResponse):
    def __init__(self, sock: socket.socket, *arguments: Any, **keywords: Any) -> None:
        super().__init__(sock, *arguments, **keywords)
        self.fp = io.BufferedReader(_PacedReader(sock, self.fp.detach()))

    def begin(self) -> None:
        super().begin()
        pace: Pace = _current.pace
        if pace.ran_out:
            raise TimeoutError  # what came so far is not the whole head
        pace.status = self.status
        if self.status >= 300 and self.length != 0:
            pace.error_body = self._keep_only_the_start()

    def _keep_only_the_start(self) -> bytes:
        """botocore would read an error's body to its end, however far that is."""
        body = self.read(LONGEST_ERROR_BODY)
        if not body and self.status in {400, 403} and self.length:
            raise ConnectionResetError("the server closed the connection")
        self.will_close = self.will_close or not self.isclosed()
        if self.fp:
            self.fp.close()
        self.fp = io.BufferedReader(io.BytesIO(body))
        self.chunked, self.length = False, len(body)
        del self.headers["Transfer-Encoding"], self.headers["Content-Length"]
        self.headers["Content-Length"] = str(len(body))
        return body


class PacedConnection:
    """Mixed into urllib3's connection classes."""

    response_class = PacedResponse

    def _new_conn(self: Any) -> socket.socket:
        connection = dial(self._dns_host, self.port, self.timeout)
        for option in self.socket_options or ():
            connection.setsockopt(*option)
        return connection
