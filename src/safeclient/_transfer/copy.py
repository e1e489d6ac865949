"""A copy through this process, of one version of the source, for where no server can make it."""

from collections.abc import Callable

from safeclient._backends.base import MOST_PARTS, PART_SIZES, Context, WriteOptions
from safeclient._transfer.blocks import Blocks
from safeclient._transfer.file import ObjectReader
from safeclient._transfer.stream import UploadStream

_READ_SIZE = 8 * 2**20


def copy_through(
    source: Callable[[], Context], destination: Callable[[], Context], options: WriteOptions
) -> None:
    """It keeps the content type, and within one kind of store the metadata."""
    with ObjectReader(Blocks(source)) as reader:
        headers, backend = reader.version.headers or {}, source().backend
        is_alike = backend.kind == destination().backend.kind
        metadata = (backend.metadata_in(headers) if is_alike else {}) | (options.metadata or {})
        content_type = options.content_type or headers.get("content-type")
        options = options._replace(content_type=content_type, metadata=metadata or None)
        part_size = max(PART_SIZES[0], -(-reader.version.size // MOST_PARTS))
        stream = UploadStream(destination, options, part_size)
        try:
            while data := reader.read(min(_READ_SIZE, reader.version.size)):
                stream.write(memoryview(data))
            stream.commit()
        except BaseException:
            stream.abort()
            raise
