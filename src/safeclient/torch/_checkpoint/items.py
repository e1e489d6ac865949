"""A checkpoint's items, fetched by sorted, merged and parallel ranges, and given to the planner.

Pool threads fetch and verify the items. Only the caller's thread touches the planner and the
tensors. A tensor beyond the budget of memory is verified after it has been copied, and is wiped if
it was damaged.
"""

import contextlib
import functools
import io
from collections.abc import Generator, Iterable
from typing import NamedTuple

from torch.distributed.checkpoint.planner import LoadItemType, LoadPlanner, ReadItem

from safeclient._concurrency.thread_pool import Task
from safeclient._concurrency.wait import block_on
from safeclient._errors import IntegrityError, ObjectChangedError
from safeclient._look_ahead.window import Window, fetch_in_order
from safeclient._transfer import download
from safeclient._transfer.ranges import merged
from safeclient.torch._checkpoint import compat
from safeclient.torch._checkpoint.folder import Folder
from safeclient.torch._checkpoint.side_file import crc_of, damaged
from safeclient.torch._checkpoint.slabs import Fetch, Part, SlabbedTensor, takes_slabs
from safeclient.torch._checkpoint.tensors import TensorReader, copy_into

_AT_ONCE, _AHEAD = 32, 64  # requests
_BUDGET = 256 * 2**20
_LARGEST_REQUEST = 4 * 2**20  # of several items
_LARGEST_GAP = 4096


class Place(NamedTuple):
    file: str
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


class Item(NamedTuple):
    place: Place
    crc: int | None
    transforms: tuple[str, ...]
    reads: list[ReadItem]  # several, where it is split between this rank's tensors

    def part(self, span: range) -> "Item":
        """Some of its bytes, which have no checksum of their own."""
        file, start, _ = self.place
        return self._replace(place=Place(file, start + span.start, start + span.stop), crc=None)


def requests_for(places: Iterable[Place]) -> list[list[Place]]:
    """The places that each request serves. An empty place needs none."""
    files: dict[str, list[Place]] = {}
    for place in places:
        files.setdefault(place.file, []).append(place)
    return [
        [of_file[number] for number in group]
        for of_file in files.values()
        for group in merged([each[1:] for each in of_file], _LARGEST_GAP, _LARGEST_REQUEST)
    ]


class ItemLoader:
    def __init__(self, folder: Folder, planner: LoadPlanner) -> None:
        self._folder, self._planner, self._tensors = folder, planner, TensorReader()
        self.etags: dict[str, str] = {}  # by file

    def load_alone(self, items: dict[Place, Item]) -> None:
        left = []
        for place, item in items.items():
            if not place.size:  # a planner's own bytes can be empty
                self.load([item], memoryview(b""))
            elif not self.load_in_slabs(item, functools.partial(self._fetch_part, item)):
                left.append(place)
        requests = [[items[place] for place in each] for each in requests_for(left)]
        with contextlib.closing(self.fetch_ahead(requests)) as tasks:
            for request, task in zip(requests, tasks, strict=True):
                with task.result() as data:  # free before the next large item is fetched
                    self.load(request, data)

    def fetch_ahead(
        self, requests: Iterable[list[Item]]
    ) -> Generator[Task[memoryview], None, None]:
        return fetch_in_order(Window(self._fetch, _AT_ONCE, _BUDGET), requests, _AHEAD)

    def _fetch_part(self, item: Item, span: range) -> memoryview:
        return self._fetch([item.part(span)])

    def _fetch(self, items: list[Item]) -> memoryview:
        """The verified bytes from the first item's start to the last one's end."""
        file, start, _ = items[0].place
        context = self._folder.requests.context_for(self._folder / file)

        async def attempt() -> tuple[memoryview, str]:
            data, version = await download.read_writable(context, start, items[-1].place.end)
            for item in items:
                blob = data[item.place.start - start : item.place.end - start]
                if len(blob) < item.place.size:
                    raise self._damaged(item, "is cut short")
                if item.crc is not None and item.crc != crc_of(blob):
                    raise self._damaged(item, "does not match its checksum")
            return data, version.etag

        data, etag = block_on(download.starting_over(context, attempt))
        self.check_version(file, etag)
        return data

    def check_version(self, file: str, etag: str) -> None:
        if self.etags.setdefault(file, etag) != etag:  # torch's own writer saves over its files
            context = self._folder.requests.context_for(self._folder / file)
            raise context.error(ObjectChangedError, "it was replaced while it was being loaded")

    def _damaged(self, item: Item, why: str) -> IntegrityError:
        name, (file, start, _) = item.reads[0].storage_index.fqn, item.place
        return damaged(self._folder / file, f"{name!r}, at byte {start:,}, {why}")

    def load_in_slabs(self, item: Item, fetch: Fetch, in_turn: bool = False) -> bool:
        """False if it has to be fetched whole. That also tells passing damage from lasting."""
        read, *others = item.reads  # a planner may lend one buffer to each read in turn
        is_bytes = read.type == LoadItemType.BYTE_IO
        if item.place.size <= _BUDGET or item.transforms or others or is_bytes:
            return False
        saved = SlabbedTensor(fetch, item.place.size)
        if not saved.holds(read.storage_offsets, read.lengths):
            return False
        target = self._planner.resolve_tensor(read).detach()
        if not takes_slabs(target) or target.shape != read.lengths:
            return False
        if item.crc not in {None, saved.fill(Part(read.storage_offsets, target), in_turn)}:
            target.zero_()
            return False
        self._planner.commit_tensor(read, target)
        return True

    def load(self, items: list[Item], data: memoryview) -> None:
        """`data` begins with the first item, and may be changed."""
        start = items[0].place.start
        for item in items:
            self._load(item, data[item.place.start - start : item.place.end - start])

    def _load(self, item: Item, blob: memoryview) -> None:
        if item.transforms:
            blob = memoryview(bytearray(compat.untransformed(io.BytesIO(blob), item.transforms)))
        if item.reads[0].type == LoadItemType.BYTE_IO:
            for read in item.reads:
                self._planner.load_bytes(read, io.BytesIO(blob))
            return
        saved = self._tensors.read(blob)
        for read in item.reads:
            part = compat.narrowed(saved, read.storage_offsets, read.lengths)
            target = self._planner.resolve_tensor(read).detach()
            if target.shape != part.shape:
                name = read.storage_index.fqn
                raise ValueError(
                    f"{name!r} was saved as {tuple(part.shape)}, not {tuple(target.shape)}"
                )
            copy_into(target, part)
            self._planner.commit_tensor(read, target)
