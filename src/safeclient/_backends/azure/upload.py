"""Azure's two ways to store a blob. The server checks an MD5 of each request's body.

It keeps no checksum of a blob that came in blocks, so ours goes into the blob's metadata.
Blocks cannot be taken back. The server drops those that no commit names, within a week.
"""

import base64
import functools
import re
import secrets
import urllib.parse
from collections.abc import Callable, Mapping

from safeclient._backends.base import Context, Upload, WriteOptions
from safeclient._backends.rest import Request, RestBackend, with_write_id
from safeclient._concurrency.wait import block_on
from safeclient._errors import InvalidArgumentError, TransferError
from safeclient._http.checksums import Crc32, can_compute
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


async def put(
    azure: RestBackend, url: HttpUrl, context: Context, source: UploadSource, options: WriteOptions
) -> None:
    options = with_write_id(options)
    headers = (("x-ms-blob-type", "BlockBlob"), *_blob_headers(context, options), *_md5(source))
    request = Request("PUT", url, headers, source)
    await azure.publish(context, options, lambda: azure.call(context, request, own))


class BlockUpload(Upload):
    def __init__(
        self,
        azure: RestBackend,
        url: HttpUrl,
        new_context: Callable[[], Context],
        options: WriteOptions,
    ) -> None:
        self._azure, self._url, self._new_context = azure, url, new_context
        self._options, self._id = with_write_id(options), secrets.token_hex(16)
        self._headers = _blob_headers(new_context(), self._options)
        self._crcs: dict[int, Crc32] = {}

    def begin(self) -> None:
        block_on(self._azure.refuse_if_taken(self._new_context(), self._options))

    def send_part(self, number: int, offset: int, source: UploadSource) -> None:
        url = self._url._replace(query=query_of({"comp": "block", "blockid": self._block(number)}))
        scope = tuple(each for each in self._headers if each[0] == "x-ms-encryption-scope")
        request, crc = Request("PUT", url, scope + _md5(source), source), source.crc32()
        block_on(self._azure.call(self._new_context(), request, own))
        self._crcs[number] = crc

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
