"""Azure's two ways to store a blob. Each request's body is checked before the blob appears.

The server checks an MD5, but that costs us more CPU than sending does. So a block first goes
without one, and Azure answers with its CRC64. Unless that is ours, it goes again with an MD5.

Azure keeps no checksum of a blob that came in blocks, so ours goes into the blob's metadata.
Blocks cannot be taken back. The server drops those that no commit names, within a week.
"""

import base64
import dataclasses
import functools
import re
import secrets
import urllib.parse
from collections.abc import Callable, Mapping

from safeclient._backends.base import Context, Upload, WriteOptions
from safeclient._backends.rest import PARTS_AT_ONCE, Request, RestBackend, with_write_id
from safeclient._concurrency.wait import block_on
from safeclient._errors import InvalidArgumentError, TransferError
from safeclient._http.checksums import Checksum, Crc32, Digest, can_compute
from safeclient._http.client import Reply
from safeclient._http.failures import InvalidResponse
from safeclient._http.response import Headers
from safeclient._http.source import UploadSource
from safeclient._http.url import HttpUrl, query_of

METADATA, CRC = "x-ms-meta-", "safeclient_crc32"


def own(reply: Reply) -> Mapping[str, str]:
    if not any(name.startswith("x-ms-") for name in reply.headers):
        raise InvalidResponse("it has no x-ms- header")
    return reply.headers


def _blob_headers(context: Context, options: WriteOptions) -> Headers:
    metadata = options.metadata or {}
    if bad := [name for name in metadata if not re.fullmatch(r"[a-z_]\w*", name)]:
        why = (
            f"Azure's names in metadata are letters, digits and _, with no digit first: {bad[0]!r}"
        )
        raise context.error(InvalidArgumentError, why)
    if (options.encryption or "AES256") != "AES256" and not options.kms_key_id:
        raise context.error(InvalidArgumentError, "name an encryption scope as kms_key_id")
    headers = {
        "x-ms-blob-content-type": options.content_type,
        "x-ms-access-tier": (options.storage_class or "").title(),
        "x-ms-encryption-scope": options.kms_key_id,
        "x-ms-tags": urllib.parse.urlencode(options.tags or {}, quote_via=urllib.parse.quote),
        "if-none-match": None if options.overwrite else "*",
    } | {METADATA + name: value for name, value in metadata.items()}
    headers |= {f"x-ms-blob-{k}": v for k, v in (options.copied_headers or {}).items()}
    return tuple((name, value) for name, value in headers.items() if value)


def _md5(source: UploadSource) -> Headers:
    return (("content-md5", source.checksum("md5")),) if can_compute("md5") else ()


class _Sums:
    """A block's CRCs, taken as it is first read for sending. A pass of their own costs as much."""

    def __init__(self, source: UploadSource) -> None:
        self._source, self.crc32 = source, Crc32()
        self._crc64 = Digest(Checksum("crc64nvme"))

    def read_at(self, span: slice) -> bytes | memoryview:
        """Offsets count from the block's start."""
        start = self._source.start
        piece = self._source.read_at(slice(start + span.start, start + span.stop))
        if span.start <= self.crc32.length < span.stop:  # a retry reads from the start again
            unseen = piece[self.crc32.length - span.start :]
            self.crc32 = self.crc32.extended(unseen)
            self._crc64.update(unseen)
        return piece

    def crc64(self) -> str:
        """As Azure writes it."""
        return base64.b64encode(self._crc64.crc.to_bytes(8, "little")).decode()


@dataclasses.dataclass
class Abilities:
    """What an endpoint's replies have shown."""

    tells_crc64: bool = True


async def put(
    azure: RestBackend, url: HttpUrl, context: Context, source: UploadSource, options: WriteOptions
) -> None:
    options = with_write_id(options)
    headers = (("x-ms-blob-type", "BlockBlob"), *_blob_headers(context, options), *_md5(source))
    request = Request("PUT", url, headers, source)
    await azure.publish(context, options, lambda: azure.call(context, request, own))


class BlockUpload(Upload):
    parts_at_once = PARTS_AT_ONCE

    def __init__(
        self,
        azure: RestBackend,
        url: HttpUrl,
        new_context: Callable[[], Context],
        options: WriteOptions,
        abilities: Abilities,
    ) -> None:
        self._abilities = abilities
        self._azure, self._url, self._new_context = azure, url, new_context
        self._options, self._id = with_write_id(options), secrets.token_hex(16)
        self._headers = _blob_headers(new_context(), self._options)
        self._crcs: dict[int, Crc32] = {}

    def begin(self) -> None:
        block_on(self._azure.refuse_if_taken(self._new_context(), self._options))

    def send_part(self, number: int, offset: int, source: UploadSource) -> None:
        url = self._url._replace(query=query_of({"comp": "block", "blockid": self._block(number)}))
        scope = tuple(each for each in self._headers if each[0] == "x-ms-encryption-scope")
        sums, is_intact = _Sums(source), False
        body = UploadSource(source.size, sums.read_at)
        if self._abilities.tells_crc64:
            told = self._send(Request("PUT", url, scope, body)).get("x-ms-content-crc64", "")
            self._abilities.tells_crc64, is_intact = bool(told), told.strip() == sums.crc64()
        if not is_intact:
            self._send(Request("PUT", url, scope + _md5(body), body))
        self._crcs[number] = sums.crc32

    def _send(self, request: Request) -> Mapping[str, str]:
        return block_on(self._azure.call(self._new_context(), request, own))

    def commit(self) -> None:
        context, numbers = self._new_context(), sorted(self._crcs)
        whole = functools.reduce(Crc32.followed_by, map(self._crcs.__getitem__, numbers))
        blocks = "".join(f"<Latest>{self._block(number)}</Latest>" for number in numbers)
        body = f'<?xml version="1.0" encoding="utf-8"?><BlockList>{blocks}</BlockList>'
        request = Request(
            "PUT",
            self._url._replace(query="comp=blocklist"),
            (*self._headers, (METADATA + CRC, f"{whole.length}:{whole}")),
            UploadSource.of(body.encode()),
        )
        send = functools.partial(self._azure.call, context, request, own)
        try:
            block_on(self._azure.publish(context, self._options, send))
        except TransferError as error:
            if error.code != "InvalidBlockList":
                raise
            why = "another writer stored this blob meanwhile, which made Azure drop our blocks"
            raise context.error(TransferError, why) from None

    def abort(self) -> None:
        pass

    def _block(self, number: int) -> str:
        """All of a blob's IDs must be of one length. This is that of Azure's Python SDK."""
        return base64.b64encode(f"{self._id}{number:016}".encode()).decode()
