"""Deadlines and size limits for botocore's replies, whose own timeout restarts with every byte."""

import dataclasses
import http.client
import io
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from safeclient._boto import compat
from safeclient._errors import suppress
from safeclient._http.connect import connect
from safeclient._os.wait import SLICE, Deadline, is_cancelled
from safeclient._request.status import LONGEST_ERROR_BODY

T = TypeVar("T")


@dataclasses.dataclass
class ReadTimer:
    """The terms of the calling thread's current read, and what became of it."""

    seconds: float  # counted from the first receive, so that a long upload does not use them up
    call_deadline: Deadline
    patient_until: float = 0.0  # until then, any byte starts `seconds` again
    is_upload: bool = False
    deadline: Deadline | None = None
    ran_out: bool = False
    status: int = 0  # botocore turns a 200 that it cannot parse into a 500
    error_body: bytes = b""


_current = threading.local()  # every request of a client with these responses is `timed`


def timed(timer: ReadTimer, action: Callable[[], T]) -> T:
    interrupted = getattr(_current, "timer", None)  # by a signal handler that reads too
    try:
        _current.timer = timer
        return action()
    finally:
        _current.timer = interrupted


class _TimedReader(io.RawIOBase):
    """Ends the stream when time is up, where an exception would lose the bytes read so far."""

    def __init__(self, connection: socket.socket, keeps_it_open: io.RawIOBase) -> None:
        self._socket, self._keeps_it_open = connection, keeps_it_open

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        timer: ReadTimer = _current.timer
        if timer.is_upload and not timer.deadline:
            timer.call_deadline.count_gap()  # sending a body blocks for longer than a slice
        deadline = timer.deadline = timer.deadline or Deadline(timer.seconds)
        while (left := deadline.left()) > 0 and not is_cancelled():
            timer.call_deadline.left()  # so that this wait is not taken for a suspension
            self._socket.settimeout(min(left, SLICE))
            with suppress(TimeoutError):
                count = self._socket.recv_into(buffer)
                if time.monotonic() < timer.patient_until:
                    deadline.renew()
                return count
        timer.ran_out = True
        # urllib3 takes this for the body's end, and would send the next request after the rest.
        with suppress(OSError):
            tcp: Any = getattr(self._socket, "socket", self._socket)  # under an HTTPS proxy's TLS
            socket.socket.shutdown(tcp, socket.SHUT_RDWR)
        return 0

    def close(self) -> None:
        self._keeps_it_open.close()
        super().close()


class TimedResponse(http.client.HTTPResponse):
    def __init__(self, sock: socket.socket, *arguments: Any, **keywords: Any) -> None:
        super().__init__(sock, *arguments, **keywords)
        self.fp = io.BufferedReader(_TimedReader(sock, self.fp.detach()))

    def begin(self) -> None:
        super().begin()
        timer: ReadTimer = _current.timer
        if timer.ran_out:
            raise TimeoutError  # what came so far is not the whole head
        timer.status = self.status
        if self.status >= 300 and self.length != 0:
            timer.error_body = self._keep_only_the_start()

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


class TimedConnection:
    """Mixed into urllib3's connection classes."""

    response_class = TimedResponse

    def __init_subclass__(cls) -> None:
        compat.OPEN_SOCKET.set(cls, cls._open_socket)

    def connect(self) -> None:
        super().connect()  # type: ignore[misc]
        _current.timer.call_deadline.count_gap()  # it blocks for longer than a slice

    def _open_socket(self: Any) -> socket.socket:
        connection = connect(compat.DNS_HOST.get(self) or self.host, self.port, self.timeout)
        for option in self.socket_options or ():
            connection.setsockopt(*option)
        return connection
