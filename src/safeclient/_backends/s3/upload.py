"""Uploads, by boto3's transfer manager under our retry rules."""

import functools
import os
from collections.abc import Callable
from typing import IO, Any

from s3transfer.manager import TransferConfig, TransferManager

from safeclient._backends.s3.via_botocore import perform
from safeclient._request.context import Call

_PART_SIZE = 16 * 2**20  # the manager raises it where 10,000 parts would not do


class _RetryingClient:
    """As much of a client as the manager uses."""

    def __init__(self, new_call: Callable[[], Call]) -> None:
        self._new_call = new_call
        call = new_call()
        self.meta = call.endpoint.client(call.url.bucket, call.timeout).meta

    def __getattr__(self, operation: str) -> Callable[..., Any]:
        return functools.partial(self._perform, operation)

    def _perform(self, operation: str, **parameters: Any) -> Any:
        return perform(self._new_call(), operation, **parameters)


def upload(new_call: Callable[[], Call], source: IO[bytes], path: str | None = None) -> None:
    """Given the source's `path`, parts are read from it as they are sent, not held in memory."""
    call, size = new_call(), source.seek(0, os.SEEK_END)
    source.seek(0)
    if size < _PART_SIZE:
        perform(call, "put_object", Key=call.url.key, Body=source)
        return
    config = TransferConfig(multipart_threshold=_PART_SIZE, multipart_chunksize=_PART_SIZE)
    # Leaving the manager aborts an unfinished upload, after Ctrl-C too.
    with TransferManager(_RetryingClient(new_call), config) as manager:
        manager.upload(path or source, *call.url).result()
