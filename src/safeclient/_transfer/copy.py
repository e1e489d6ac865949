"""A copy through this process, of one version of the source, for where no server can make it."""

from collections.abc import Callable

from safeclient._backends.base import (
    COPIED_HEADERS,
    MOST_PARTS,
    PART_SIZES,
    Backend,
    Context,
    Version,
    WriteOptions,
)
from safeclient._transfer.blocks import Blocks
from safeclient._transfer.file import ObjectReader
from safeclient._transfer.stream import UploadStream

_READ_SIZE = 8 * 2**20


def inherited(
    version: Version, source: Context, destination: Backend, options: WriteOptions
) -> WriteOptions:
    """With the content's headers, and within one kind of store the metadata and tags."""
    headers = version.headers or {}
    is_same_kind = source.backend.kind == destination.kind
    metadata = source.backend.metadata_in(headers) if is_same_kind else {}
    tags = source.backend.tags_of(source, headers) if is_same_kind else {}
    copied = {name: headers[name] for name in COPIED_HEADERS if name in headers}
    return options._replace(
        content_type=options.content_type or headers.get("content-type"),
        metadata=metadata | (options.metadata or {}) or None,
        tags=tags | (options.tags or {}) or None,
        copied_headers=copied | (options.copied_headers or {}) or None,
    )


def copy_through(
    source: Callable[[], Context], destination: Callable[[], Context], options: WriteOptions
) -> None:
    with ObjectReader(Blocks(source)) as reader:
        options = inherited(reader.version, source(), destination().backend, options)
        part_size = max(PART_SIZES[0], -(-reader.version.size // MOST_PARTS))
        stream = UploadStream(destination, options, part_size)
        try:
            while data := reader.read(min(_READ_SIZE, reader.version.size)):
                stream.write(memoryview(data))
            stream.commit()
        except BaseException:
            stream.abort()
            raise
