"""Uploads through botocore, in parts where they are large."""

import io
import os
from collections.abc import Callable
from typing import Any

from safeclient._backends.base import Context, UploadSource
from safeclient._backends.s3.endpoint import Endpoint
from safeclient._backends.s3.via_botocore import perform
from safeclient._errors import SafeClientError, TransferError, suppress
from safeclient._os.wait import check_cancelled
from safeclient._os.window import Window

_PART_SIZE = 16 * 2**20
_MOST_PARTS = 10_000
_PARTS_AT_ONCE = 10


def upload(endpoint: Endpoint, new_context: Callable[[], Context], source: UploadSource) -> None:
    def send(operation: str, **parameters: Any) -> dict[str, Any]:
        context = new_context()
        return perform(endpoint, context, operation, Key=context.url.key, **parameters)

    def send_part(start: int) -> dict[str, Any]:
        body = _Part(source, start, min(start + part_size, source.size))
        number = {"PartNumber": start // part_size + 1}
        sent = send("upload_part", Body=body, **number, **identity, **checksum)
        kept = ("ETag", "ChecksumCRC32") if checksum else ("ETag",)
        return number | {name: sent[name] for name in kept if name in sent}

    if source.size < _PART_SIZE:
        send("put_object", Body=_Part(source, 0, source.size))
        return
    part_size = max(_PART_SIZE, -(-source.size // _MOST_PARTS))
    config = endpoint.client(new_context().url.bucket).meta.config
    wants_checksum = config.request_checksum_calculation == "when_supported"
    checksum = {"ChecksumAlgorithm": "CRC32"} if wants_checksum else {}
    identity = {"UploadId": send("create_multipart_upload", **checksum)["UploadId"]}
    window = Window(send_part, _PARTS_AT_ONCE, stop_at=Exception)
    try:
        window.extend(range(0, source.size, part_size))
        send("complete_multipart_upload", MultipartUpload={"Parts": window.results()}, **identity)
    except BaseException:
        window.close(wait=True)  # a part that arrived after the abort would stay, and be billed
        with suppress(SafeClientError):
            send("abort_multipart_upload", **identity)
        raise


class _Part(io.RawIOBase):
    """A stretch of the source as a file, so that it is read as it is sent."""

    def __init__(self, source: UploadSource, start: int, end: int) -> None:
        self._source, self._start, self._size, self._position = source, start, end - start, 0

    def __len__(self) -> int:
        return self._size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        check_cancelled()
        left = max(self._size - self._position, 0)
        count = left if size < 0 else min(size, left)
        data = bytes(self._source.read_at(count, self._start + self._position))
        if count and not data:
            raise TransferError("the file shrank while it was being uploaded")
        self._position += len(data)
        return data
