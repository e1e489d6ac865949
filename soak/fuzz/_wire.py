"""A fetcher for every store, whose connections are socket pairs that hold prepared replies."""

import contextlib
import os
import socket

import safeclient
from safeclient._http import connection, retry

ENDPOINT = "http://127.0.0.1:1"
ROOTS = ["s3://bucket/", "gs://bucket/", "az://bucket/", f"{ENDPOINT}/", "hf://owner/name/"]
NEXT = b"\n====\n"  # between an input's replies

_replies, _ends = [], []


class _NoMoreReplies(BaseException):
    """Ends the retries, as an interrupt would."""


class _Socket(socket.socket):
    def setsockopt(self, *_):
        """TCP's options do not apply."""


async def _connect(host, port, timeout, new_socket):
    try:
        sent = _replies.pop(0)  # a hedge may be connecting too
    except IndexError:
        raise _NoMoreReplies from None
    ours, theirs = socket.socketpair()
    theirs.sendall(sent)
    theirs.shutdown(socket.SHUT_WR)
    _ends.append(theirs)
    new_socket.__self__._socket = _Socket(fileno=ours.detach())


async def _no_pause(*_):
    pass


connection.connect = _connect
retry.sleep = _no_pause
os.environ.update(
    STORAGE_EMULATOR_HOST=ENDPOINT,
    HF_ENDPOINT=ENDPOINT,
    AZURE_STORAGE_CONNECTION_STRING=f"AccountName=dummy;AccountKey=ZHVtbXk=;BlobEndpoint={ENDPOINT}",
)


def new_fetcher(**options):
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    return safeclient.Fetcher(ENDPOINT, region="us-east-1", **keys, **options)


def answered(replies, call):
    """What `call` gives when each connection brings the next reply. None for an error of ours."""
    _replies[:] = replies
    try:
        with contextlib.suppress(safeclient.SafeClientError, _NoMoreReplies):
            return call()
    finally:
        while _ends:
            _ends.pop().close()


def reply(status, body=b"", *headers):
    return b"\r\n".join([b"HTTP/1.1 %d X" % status, *headers, b"", body])
