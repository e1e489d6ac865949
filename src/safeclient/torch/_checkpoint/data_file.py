"""A rank's items, end to end in one object, as torch lays them out."""

import io
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.planner import SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import WriteResult

from safeclient._request.checksums import Crc32
from safeclient._transfer.writer import ObjectWriter
from safeclient.torch._checkpoint.folder import Folder


class Place(NamedTuple):
    file: str
    offset: int
    length: int
    crc: int


def write_items(
    folder: Folder, name: str, items: list[WriteItem], planner: SavePlanner
) -> list[WriteResult]:
    """Only one item at a time is copied from its device, or out of a larger storage."""
    results = []
    with folder.fetcher.open(folder / name, "wb") as file:
        for item in items:
            offset, sink = file.tell(), _Sink(file)
            _serialize(planner.resolve_data(item), sink)
            if sink.errors:
                raise sink.errors.pop()
            place = Place(name, offset, sink.crc.length, sink.crc.value)
            results.append(WriteResult(item.index, place.length, place))
    return results


def _serialize(data: torch.Tensor | io.BytesIO, sink: Any) -> None:
    if isinstance(data, io.BytesIO):
        sink.write(data.getvalue())
        return
    tensor = data.detach().cpu()
    is_a_view = tensor.untyped_storage().nbytes() != tensor.nbytes
    torch.save(tensor.clone() if is_a_view else tensor, sink)


class _Sink:
    """Keeps an error for later, since `torch.save` would put one of its own in its place."""

    def __init__(self, file: ObjectWriter) -> None:
        self._file, self.crc = file, Crc32()
        self.errors: list[BaseException] = []

    def write(self, data: bytes | memoryview) -> int:
        try:
            if not self.errors:
                self._file.write(data)
                self.crc = self.crc.extended(data)
        except BaseException as error:
            self.errors.append(error)
        return len(data)

    def flush(self) -> None:
        pass
