"""What the scripted S3 receives, keeps and sends."""

import base64
import dataclasses
import hashlib

import anycrc
from zlib_ng import zlib_ng

_CRCS = {"crc32c": "CRC32-ISCSI", "crc64nvme": "CRC64-NVME"}


def checksum_of(algorithm, data):
    if algorithm == "crc32":
        digest = zlib_ng.crc32(data).to_bytes(4, "big")
    elif algorithm in _CRCS:
        value = anycrc.Model(_CRCS[algorithm]).calc(data)
        digest = value.to_bytes(8 if algorithm == "crc64nvme" else 4, "big")
    else:
        digest = hashlib.new(algorithm, data).digest()
    return base64.b64encode(digest).decode()


@dataclasses.dataclass
class Stored:
    data: memoryview
    etag: str
    checksum_headers: dict
    modified: float = 1735689600.0  # the start of 2025
    headers: dict = dataclasses.field(default_factory=dict)  # content type and metadata


@dataclasses.dataclass
class Request:
    method: str
    target: str
    bucket: str
    key: str
    query: dict
    headers: object  # case-insensitive
    connection: int
    body: bytes = b""

    @property
    def is_a_probe(self):
        return self.key.rpartition("/")[2].startswith(".safeclient-probe")

    @property
    def operation(self):
        """One of get, head, list, put, copy, create, part, complete, abort and delete."""
        if self.method == "GET":
            return "get" if self.key else "list"
        if "uploadId" in self.query:
            return {"PUT": "part", "POST": "complete", "DELETE": "abort"}[self.method]
        if self.method == "POST":
            return "create" if "uploads" in self.query else "delete"
        return "copy" if "x-amz-copy-source" in self.headers else self.method.lower()


@dataclasses.dataclass
class Reply:
    status: int
    headers: dict
    body: bytes = b""
    rate: float | None = None  # bytes a second
    send_only: int | None = None  # body bytes to send before `ending`
    ending: str = "keep"  # "keep", "close", "reset" or "hang"
    raw: bytes | None = None  # sent in place of everything else
    interim: bytes = b""  # sent first, as `103 Early Hints` is
    effect: object = None  # what a write does to the store, once the faults have run

    @classmethod
    def error(cls, status, code):
        return cls(0, {}).become_error(status, code)

    @classmethod
    def xml(cls, root, inner, headers=None, effect=None):
        body = f'<?xml version="1.0" encoding="UTF-8"?><{root}>{inner}</{root}>'.encode()
        return cls(200, {"Content-Length": len(body)} | (headers or {}), body, effect=effect)

    def become_error(self, status, code, headers=None, **fields):
        fields = {"Code": code, "Message": f"Scripted {code}"} | fields
        elements = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
        self.status, self.body, self.effect = status, f"<Error>{elements}</Error>".encode(), None
        self.headers = {"Content-Length": len(self.body)} | (headers or {})
        return self
