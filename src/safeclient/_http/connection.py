"""One HTTP/1.1 connection, used by one request at a time.

TLS runs over memory buffers, so one system call brings in many records and closing sends nothing:
a forked child can close an inherited connection and leave the parent's intact.
"""

import collections
import fcntl
import functools
import select
import socket
import ssl
import struct
import termios
import time
from collections.abc import Sequence
from typing import NamedTuple

import httptools

from safeclient._concurrency.fork import delay_fork
from safeclient._concurrency.wait import current, ready, suspend
from safeclient._http.connect import (
    CONNECT_SECONDS,
    Exchange,
    Proxy,
    Trusted,
    connect,
    encoded,
    open_tunnel,
    tls_context,
    wait_until,
)
from safeclient._http.failures import InvalidResponse
from safeclient._http.interim import FIRST_DIGIT, may_be_interim, without_interim
from safeclient._interrupts import ignoring

WHOLE = 2  # parts of a message
LONGEST_HEAD = 128 * 1024
_ONE = ord("1")
_RECEIVE_SIZE = 256 * 1024
_TLS_RECORD = 17 * 1024
_NO_SIGNAL = int(socket.MSG_NOSIGNAL)
_AT_ONCE = int(socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
_SEND_TIMEOUT = struct.pack("ll", 1, 0)


class Address(NamedTuple):
    host: str
    port: int
    secure: bool
    trusted: Trusted
    proxy: Proxy | None = None


# Taken for each receive, and not kept by the thread: a signal handler may receive meanwhile.
_spare_buffers: collections.deque[memoryview] = collections.deque(maxlen=32)


def _new_buffer() -> memoryview:
    return memoryview(bytearray(_RECEIVE_SIZE + 2 * _TLS_RECORD))  # a record for each layer


@functools.lru_cache(maxsize=32)  # a server sends the same names every time
def _lower_case(*names: bytes) -> list[str]:
    return [name.decode("latin-1").lower() for name in names]


class Message:
    """The reply being received.

    httptools calls the `on_` members, and turns any exception in them into a parser's error. They
    are all built-in functions, so no signal handler can run there.
    """

    def __init__(self) -> None:
        self._raw_headers: dict[bytes, bytes] = {}
        self._awaited: list[None] = []
        self.parts_ended: list[None] = []  # the head, and then the body
        self.body: collections.deque[bytes] = collections.deque()
        self.on_message_begin = self._awaited.pop  # which fails for a reply to no request
        self.on_header, self.on_body = self._raw_headers.__setitem__, self.body.append
        self.on_headers_complete = functools.partial(self.parts_ended.append, None)
        self.on_message_complete = self.on_headers_complete
        self.reset()

    def reset(self) -> None:
        self.parts_ended.clear()
        self._raw_headers.clear()
        self._awaited[:] = [None]
        self.body.clear()
        self.head_bytes = 0
        self.held: bytes | None = b""  # from the parser, until the final reply is seen to begin

    def headers(self) -> dict[str, str]:
        raw = self._raw_headers
        values = b"\n".join(raw.values()).decode("latin-1").split("\n")
        return dict(zip(_lower_case(*raw), values))  # noqa: B905 (a keyword slows the call)


class _Tls:
    """One layer of TLS. A tunnel through an https:// proxy has two."""

    def __init__(self, context: ssl.SSLContext, host: str) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._state = context.wrap_bio(self._incoming, self._outgoing, False, encoded(host))
        self.has_ended = False  # the server has said goodbye

    async def shake_hands(self, exchange: Exchange) -> None:
        while True:
            try:
                with delay_fork(CONNECT_SECONDS):
                    return self._state.do_handshake()  # its last flight leaves with a request
            except ssl.SSLWantReadError:
                pass
            self._incoming.write(await exchange(self._outgoing.read()))

    def encrypt(self, pieces: list[bytes | memoryview]) -> bytes:
        for piece in pieces:
            self._state.write(piece)
        return self._outgoing.read()

    def decrypt(self, buffer: memoryview, count: int) -> int:
        """Replaces the buffer's first `count` bytes with their plain text, and gives its length."""
        incoming, state, filled = self._incoming, self._state, 0
        incoming.write(buffer[:count])
        try:
            while incoming.pending:
                read: int = state.read(_TLS_RECORD, buffer[filled:])  # type: ignore[assignment]
                if not read:
                    self.has_ended = True
                    break
                filled += read
        except ssl.SSLWantReadError:
            pass
        return filled


class Connection:
    def __init__(self, address: Address) -> None:
        self.address = address
        self.message = Message()
        self.sent_at = self.answered_at = self.idle_since = 0.0
        self.failure: Exception | None = None  # put back, for the next `receive` to raise
        self._parser = httptools.HttpResponseParser(self.message)
        self._spoilt = False
        self._layers: list[_Tls] = []  # the outermost first
        first_hop = address.proxy or address
        self.is_encrypted = address.secure or first_hop.secure

    async def open(self, timeout: float) -> None:
        address = self.address
        first_hop = address.proxy or address
        context = tls_context(address.trusted, "direct") if self.is_encrypted else None
        try:
            await connect(first_hop.host, first_hop.port, timeout, self._new_socket)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._socket.setblocking(True)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _SEND_TIMEOUT)
            self._descriptors = (self._socket.fileno(),)
            self._poll = select.poll()
            self._poll.register(self._socket, select.POLLIN)
            if context:
                await self._start_tls(context, time.monotonic() + timeout)
        except BaseException:
            self.close()
            raise

    def _new_socket(self, family: int, kind: int, protocol: int) -> socket.socket:
        self.close()
        with delay_fork(CONNECT_SECONDS):  # until a child would know to close it
            self._socket = socket.socket(family, kind, protocol)
        return self._socket

    async def _start_tls(self, context: ssl.SSLContext, deadline: float) -> None:
        address, exchange = self.address, functools.partial(self._exchange, deadline)

        async def add_layer(host: str) -> None:
            with delay_fork(CONNECT_SECONDS):
                layer = _Tls(context, host)
            await layer.shake_hands(exchange)
            self._layers.append(layer)

        if address.proxy and address.proxy.secure:
            await add_layer(address.proxy.host)
        if address.secure:
            if address.proxy:
                await open_tunnel(exchange, address.proxy, address.host, address.port)
            await add_layer(address.host)

    async def _exchange(self, deadline: float, data: bytes) -> bytes:
        """Send `data` through the layers made so far, and wait for the next bytes, if any."""
        if data:
            self._socket.sendall(self.encrypted([data]) if self._layers else data, _NO_SIGNAL)
        await wait_until(deadline, self._socket, select.POLLIN)
        buffer = memoryview(bytearray(2 * _TLS_RECORD))
        if not (count := self._socket.recv_into(buffer, _TLS_RECORD)):
            raise ConnectionResetError("the server hung up during the TLS handshake")
        return bytes(buffer[: self._decrypt(buffer, count)])

    def send(self, request: bytes) -> None:
        self.expect_reply()
        self._socket.sendall(self.encrypted([request]) if self._layers else request, _NO_SIGNAL)

    def expect_reply(self) -> None:
        self.message.reset()
        self.sent_at = time.monotonic()

    def encrypted(self, pieces: list[bytes | memoryview]) -> bytes:
        """To be sent in the order of these calls."""
        for layer in reversed(self._layers):
            data = layer.encrypt(pieces)
            pieces = [data]
        return data

    def send_some(self, framed: list[bytes | memoryview]) -> int:
        """As many bytes as fit, without waiting."""
        try:
            return self._socket.sendmsg(framed, (), _AT_ONCE)
        except BlockingIOError:
            return 0

    async def wait_for_room(self, seconds: float) -> bool:
        """For at most `seconds`. Says whether there is something to receive instead."""
        await ready(self._descriptors, select.POLLIN | select.POLLOUT, seconds)
        return self.has_input()

    def unacknowledged(self) -> int:
        """The bytes that we have sent, and that may still be on this machine."""
        with ignoring(OSError):  # a sandbox may not tell
            return int(struct.unpack("i", fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4)))[0])
        return 0

    def spoil(self) -> None:
        self._spoilt = True

    def has_input(self) -> bool:
        return bool(self._poll.poll(0))

    async def wait(self, seconds: float) -> bool:
        """Whether there is something to receive, after at most `seconds`."""
        if current.lane:
            return await suspend(self._descriptors, select.POLLIN, seconds)
        # A timeout on the socket would start again at every signal, such as a profiler's.
        return bool(self._poll.poll(seconds * 1000))

    def receive(self) -> bool:
        """Add to `message` whatever has arrived, and say whether anything had."""
        if self.failure:
            raise self._take_failure()
        try:
            buffer = _spare_buffers.pop()
        except IndexError:
            buffer = _new_buffer()
        try:
            if not (count := self._socket.recv_into(buffer, _RECEIVE_SIZE, socket.MSG_DONTWAIT)):
                return self._end_at_close()
            if self._layers:
                count = self._decrypt(buffer, count)
            if count:  # the parser would pass on an empty piece, which stands for the body's end
                self._parse(buffer[:count])
        except BlockingIOError:
            return False
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._spoilt = True
            if len(self.message.parts_ended) < WHOLE:
                raise InvalidResponse(f"it is not HTTP ({error})") from None
        finally:
            _spare_buffers.append(buffer)
        return True

    def _take_failure(self) -> Exception:
        failure, self.failure, self._spoilt = self.failure, None, True
        assert failure
        return failure

    def receive_body(self, room: memoryview, left: int) -> int:
        """Some of an unencrypted body's last `left` bytes, past the parser. Gives their number."""
        try:
            count = self._socket.recv_into(room, min(len(room), left), socket.MSG_DONTWAIT)
        except BlockingIOError:
            return 0
        if not count:
            raise ConnectionResetError("the server closed the connection")
        if count == left:
            self._end_message()
        return count

    def end_at_head(self) -> None:
        """The reply to a HEAD states the length of a body that does not follow."""
        if self.message.body:
            self._spoilt = True
            self.message.body.clear()
        if len(self.message.parts_ended) < WHOLE:
            self._end_message()

    def _end_message(self) -> None:
        self._parser = httptools.HttpResponseParser(self.message)  # the old one awaits a body
        self.message.parts_ended.append(None)

    def _end_at_close(self) -> bool:
        """That is how a reply without a length ends."""
        message, self._spoilt = self.message, True
        is_framed = message.headers().keys() & {"content-length", "transfer-encoding"}
        if len(message.parts_ended) != WHOLE - 1 or is_framed:
            raise ConnectionResetError("the server closed the connection")
        message.parts_ended.append(None)
        return True

    def _decrypt(self, buffer: memoryview, count: int) -> int:
        for layer in self._layers:
            count = layer.decrypt(buffer, count)
            self._spoilt |= layer.has_ended
        return count

    def _parse(self, data: memoryview) -> None:
        message = self.message
        if not message.parts_ended:
            self.answered_at = time.monotonic()
            if message.head_bytes or len(data) <= FIRST_DIGIT or data[FIRST_DIGIT] == _ONE:
                data = self._skip_interim(data)
            else:
                message.held = None
            allowed = LONGEST_HEAD - message.head_bytes
            message.head_bytes += len(data)
            if len(data) > allowed:
                self._parser.feed_data(data[:allowed])
                if not message.parts_ended:
                    raise _head_too_long()
                data = data[allowed:]
        self._parser.feed_data(data)

    def _skip_interim(self, data: memoryview) -> memoryview:
        """What the parser may have. Interim replies count towards the limit of the head."""
        message = self.message
        if message.held is None:
            return data
        rest = without_interim(message.held + data)
        if may_be_interim(rest):
            message.held, final = rest, b""
        else:
            message.held, final = None, rest
        message.head_bytes += len(data) - len(final)  # the caller counts `final`
        if message.head_bytes > LONGEST_HEAD:
            raise _head_too_long()
        return memoryview(final)

    @property
    def status(self) -> int:
        return int(self._parser.get_status_code())

    def can_be_reused(self) -> bool:
        return len(self.message.parts_ended) == WHOLE and not self._spoilt

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        if connection := vars(self).get("_socket"):
            connection.close()


def _head_too_long() -> InvalidResponse:
    return InvalidResponse(f"its headers pass the limit of {LONGEST_HEAD // 1024} KiB")


async def wait_for_any(connections: Sequence[Connection], seconds: float) -> list[Connection]:
    """Those that have something to receive, after at most `seconds`."""
    await ready(tuple(each.fileno() for each in connections), select.POLLIN, seconds)
    return [each for each in connections if each.has_input()]
