"""One HTTP/1.1 connection, used by one thread at a time.

TLS runs over memory buffers, so one system call brings in many records and closing sends nothing:
a forked child can close an inherited connection and leave the parent's intact.
"""

import collections
import functools
import select
import socket
import ssl
import struct
import threading
import time
from collections.abc import Iterable
from typing import NamedTuple

import httptools
from botocore.httpsession import get_cert_path

from safeclient._boto.connections import CONNECT_SECONDS, load_trusted
from safeclient._errors import InvalidArgumentError
from safeclient._http.connect import dial
from safeclient._os.fork import ProcessLocal, delay_fork
from safeclient._request.failures import not_s3
from safeclient._util.lru import Recent

LONGEST_HEAD = 128 * 1024
_RECEIVE_SIZE = 256 * 1024
_TLS_RECORD = 17 * 1024
# A blocking receive with a kernel timeout costs half the system calls of poll and receive.
_RECEIVE_TIMEOUT = struct.pack("ll", 0, 40_000)
_SEND_TIMEOUT = struct.pack("ll", 1, 0)


class Address(NamedTuple):
    host: str
    port: int
    secure: bool
    verify: bool | str


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.buffer = memoryview(bytearray(_RECEIVE_SIZE + _TLS_RECORD))


_scratch = _Scratch()
_contexts: ProcessLocal[Recent[ssl.SSLContext]] = ProcessLocal(lambda: Recent(8))
_context_lock = ProcessLocal(threading.Lock)


def _tls_context(verify: bool | str) -> ssl.SSLContext:
    def make() -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if not verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            return context
        try:
            return load_trusted(context, get_cert_path(verify))
        except OSError as error:
            raise InvalidArgumentError(f"cannot load the CA bundle {verify!r}: {error}") from None

    with delay_fork(10), _context_lock.get():
        return _contexts.get().get(verify, make)


@functools.lru_cache(maxsize=32)  # a server sends the same names every time
def _lower_case(names: bytes) -> list[str]:
    return names.decode("latin-1").lower().split("\n")


class Message:
    """The reply being received. httptools calls the `on_` methods."""

    def __init__(self) -> None:
        self._raw_headers: dict[bytes, bytes] = {}
        self.body: collections.deque[bytes] = collections.deque()
        self.on_header, self.on_body = self._raw_headers.__setitem__, self.body.append
        self.reset()

    def reset(self) -> None:
        self._raw_headers.clear()
        self.body.clear()
        self.headers: dict[str, str] | None = None
        self.head_bytes = 0
        self.complete = False

    def on_message_begin(self) -> None:
        if self.complete:
            raise ValueError("a reply to no request")

    def on_headers_complete(self) -> None:
        raw = self._raw_headers
        values = b"\n".join(raw.values()).decode("latin-1").split("\n")
        self.headers = dict(zip(_lower_case(b"\n".join(raw)), values, strict=False))

    def on_message_complete(self) -> None:
        self.complete = True


class Connection:
    def __init__(self, address: Address, timeout: float) -> None:
        self.address = address
        self.message = Message()
        self.sent_at = self.idle_since = 0.0
        self._parser = httptools.HttpResponseParser(self.message)
        self._spoilt = False
        self._tls: ssl.SSLObject | None = None
        context = _tls_context(address.verify) if address.secure else None
        with delay_fork(CONNECT_SECONDS):
            self._socket = dial(address.host, address.port, timeout)
            try:
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if context:
                    self._shake_hands(context, time.monotonic() + timeout)
                self._socket.setblocking(True)
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _RECEIVE_TIMEOUT)
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _SEND_TIMEOUT)
            except BaseException:
                self.close()
                raise
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)

    def _shake_hands(self, context: ssl.SSLContext, deadline: float) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, False, self.address.host)
        while True:
            try:
                return self._tls.do_handshake()  # its last flight leaves with the first request
            except ssl.SSLWantReadError:
                pass
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            self._socket.settimeout(left)
            self._socket.sendall(self._outgoing.read())
            if not (data := self._socket.recv(_TLS_RECORD)):
                raise ConnectionResetError("the server hung up during the TLS handshake")
            self._incoming.write(data)

    def send(self, request: bytes) -> None:
        self.message.reset()
        if self._tls:
            self._tls.write(request)
            request = self._outgoing.read()
        self.sent_at = time.monotonic()
        self._socket.sendall(request, socket.MSG_NOSIGNAL)

    def receive(self) -> bool:
        """Add to `message` whatever arrives within 40 ms, and say whether anything did."""
        buffer = _scratch.buffer
        try:
            count = self._socket.recv_into(buffer, _RECEIVE_SIZE)
        except BlockingIOError:
            return False
        if not count:
            raise ConnectionResetError("the server closed the connection")
        if self._tls:
            count = self._decrypt(self._tls, buffer, count)
        try:
            self._parse(buffer[:count])
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._spoilt = True
            if not self.message.complete:
                raise not_s3(f"it is not HTTP ({error})") from None
        return True

    def _decrypt(self, tls: ssl.SSLObject, buffer: memoryview, count: int) -> int:
        incoming, filled = self._incoming, 0
        incoming.write(buffer[:count])
        try:
            while incoming.pending:
                read: int = tls.read(_TLS_RECORD, buffer[filled:])  # type: ignore[assignment]
                if not read:
                    self._spoilt = True  # the server has said goodbye
                    break
                filled += read
        except ssl.SSLWantReadError:
            pass
        return filled

    def _parse(self, data: memoryview) -> None:
        message = self.message
        if message.headers is None:
            allowed = LONGEST_HEAD - message.head_bytes
            message.head_bytes += len(data)
            if len(data) > allowed:
                self._parser.feed_data(data[:allowed])
                if message.headers is None:
                    raise not_s3(f"its headers pass the limit of {LONGEST_HEAD // 1024} KiB")
                data = data[allowed:]
        self._parser.feed_data(data)

    @property
    def status(self) -> int:
        return int(self._parser.get_status_code())

    def can_be_reused(self) -> bool:
        headers = self.message.headers or {}
        closing = headers.get("connection", "").lower() == "close" or self.status < 200
        return self.message.complete and not self._spoilt and not closing

    def went_stale(self) -> bool:
        """An idle connection has nothing to say, unless it is a goodbye."""
        return bool(self._poll.poll(0))

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()


def wait_for_any(connections: Iterable[Connection], seconds: float) -> list[Connection]:
    """Those that have something to receive, after at most `seconds`."""
    poll, by_descriptor = select.poll(), {each.fileno(): each for each in connections}
    for descriptor in by_descriptor:
        poll.register(descriptor, select.POLLIN)
    return [by_descriptor[descriptor] for descriptor, _ in poll.poll(max(seconds, 0) * 1000)]
