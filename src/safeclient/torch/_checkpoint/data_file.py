"""A rank's items, end to end in one object, as torch lays them out."""

import io
from typing import NamedTuple

import torch
from torch.distributed.checkpoint.planner import SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import WriteResult

from safeclient._http.checksums import Crc32
from safeclient.torch._checkpoint.folder import Folder
from safeclient.torch._checkpoint.tensors import TensorWriter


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
        tensors = TensorWriter(file.write)
        for item in items:
            offset, data = file.tell(), planner.resolve_data(item)
            if isinstance(data, io.BytesIO):
                file.write(value := data.getvalue())
                crc = Crc32.of(value)
            else:
                crc = tensors.write(_on_its_own(data))
            place = Place(name, offset, crc.length, crc.value)
            results.append(WriteResult(item.index, place.length, place))
    return results


def _on_its_own(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().cpu()
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()
