"""One checkpoint in any store: a file as `torch.save` writes it, or a folder of shards.

A folder has Lightning's metadata twice. The copy among the shards is committed with them, and is
the one that we load. `meta.pt` is for Lightning's own tools, and for a quick look at a run. It is
absent or empty while a save of ours is replaced, so it is never beside another step's shards.
"""

import contextlib
import io
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict

from safeclient._backends.stores import REMOTE_SCHEMES, scheme_of
from safeclient._errors import InvalidArgumentError, SafeClientError
from safeclient._fetcher.any_store import default_for_any_store
from safeclient._fetcher.base import BaseFetcher
from safeclient._installers.fsspec_schemes import Schemes
from safeclient._util.arguments import check_optional, check_path
from safeclient.lightning._stock_strategies import has_stock_io
from safeclient.torch._checkpoint.folder import (
    METADATA,
    Folder,
    commit_in,
    is_of_a_save,
    is_visible,
)
from safeclient.torch._checkpoint.reader import CheckpointReader

META_FILE = "meta.pt"
META_ITEM = "lightning_metadata"

if TYPE_CHECKING:
    _LightningsClass = Any  # from either package, and next in a public class's bases
else:
    _LightningsClass = object


class WithFetcher(_LightningsClass):  # type: ignore[misc]
    """Our callback and our strategies. A fetcher that one of them was given serves them all."""

    fetcher: BaseFetcher | None

    def __init__(self, *arguments: Any, fetcher: BaseFetcher | None, **options: Any) -> None:
        self.fetcher = check_optional("fetcher", fetcher, BaseFetcher, "a safeclient.Fetcher")
        super().__init__(*arguments, **options)


def is_remote(path: Any) -> bool:
    return scheme_of(str(path)) in REMOTE_SCHEMES


def is_inside(path: Any, folder: Any) -> bool:
    return bool(folder) and str(path).startswith(f"{str(folder).rstrip('/')}/")


def fetcher_for(trainer: Any, path: Any) -> BaseFetcher:
    if not is_remote(path):
        return default_for_any_store()
    callbacks = [each for each in trainer.checkpoint_callbacks if isinstance(each, WithFetcher)]
    owners = [each for each in callbacks if is_inside(f"{path}/", each.dirpath)]
    for each in [*owners, trainer.strategy, *callbacks]:
        if isinstance(each, WithFetcher) and each.fetcher:
            return each.fetcher
    if Schemes.current and scheme_of(str(path)) in Schemes.current.schemes:
        return Schemes.current.get_fetcher()
    return default_for_any_store()


class Stored:
    """What lies at a checkpoint's URL or path."""

    def __init__(self, path: Any, fetcher: BaseFetcher) -> None:
        self.url, self.fetcher = check_path("the checkpoint's path", path).rstrip("/"), fetcher

    @property
    def folder(self) -> Folder:
        return Folder(self.url, self.fetcher)

    def is_file(self) -> bool:
        if is_remote(self.url):
            return is_visible(self.fetcher, self.url)
        return os.path.isfile(self._path)

    def exists(self) -> bool:
        """What a killed save has left does not count, so its name is used again."""
        return self.is_file() or bool(commit_in(self.folder.head()))

    def write_file(self, checkpoint: dict[str, Any]) -> None:
        if not is_remote(self.url):  # a disk has no room for both kinds under one name
            self._remove_folder()
        with self.fetcher.open(self.url, "wb") as file:
            try:
                torch.save(checkpoint, file)  # type: ignore[arg-type]
            except RuntimeError as error:  # torch's own, as it tries to end the broken archive
                if isinstance(error.__context__, SafeClientError):
                    raise error.__context__ from None
                raise

    def remove_file(self) -> None:
        if self.is_file() or self._is_link():
            self.fetcher.delete(self.url)

    def remove(self) -> None:
        self.remove_file()
        self._remove_folder()

    def read_metadata(self) -> bytes | None:
        """Of a folder, on this rank alone. Lightning's own strategies write only the file."""
        reader = CheckpointReader(self.url, self.fetcher)
        if META_ITEM not in reader.read_metadata().state_dict_metadata:
            return self.folder.read(META_FILE)
        state = {META_ITEM: b""}
        with plain_errors():  # `dcp.load` would warn that torch.distributed is disabled
            _load_state_dict(state, reader, no_dist=True)
        return state[META_ITEM]

    def _remove_folder(self) -> None:
        """The commit goes first. Files that no save has written stay."""
        if self._is_link():
            if not self.is_file():
                self.remove_file()
            return
        folder = self.folder
        names = {name for name in folder.list() if is_of_a_save(name) or name == META_FILE}
        folder.delete(names & {METADATA})
        folder.delete(names - {METADATA})
        folder.remove_if_empty()

    @property
    def _path(self) -> str:
        return self.folder.url

    def _is_link(self) -> bool:
        return not is_remote(self.url) and os.path.islink(self._path)


class CheckpointIO:
    """Stands in for Lightning's `TorchCheckpointIO`, which ignores a denied write."""

    def __init__(self, trainer: Any, stock: Any) -> None:
        self._trainer, self._stock = trainer, stock

    @classmethod
    def attach(cls, trainer: Any) -> bool:
        """False if the program has given the trainer a plugin of its own, which stays."""
        strategy = trainer.strategy
        if has_stock_io(strategy):
            strategy.checkpoint_io = cls(trainer, strategy.checkpoint_io)
        return isinstance(strategy.checkpoint_io, cls)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        refuse_storage_options(storage_options)
        if stored := self._at(path):
            stored.write_file(checkpoint)
        else:
            self._stock.save_checkpoint(checkpoint, path)

    def load_checkpoint(self, path: Any, map_location: Any = "cpu", **options: Any) -> Any:
        if not (stored := self._at(path)):
            return self._stock.load_checkpoint(path, map_location, **options)
        with stored.fetcher.open(stored.url) as file:
            return torch.load(file, map_location, **options)

    def remove_checkpoint(self, path: Any) -> None:
        if stored := self._at(path):
            stored.remove()
        else:
            self._stock.remove_checkpoint(path)

    def teardown(self) -> None:
        """Nothing runs in the background."""

    def _at(self, path: Any) -> Stored | None:
        """None for a scheme that only fsspec knows."""
        if not CheckpointReader.validate_checkpoint_id(path):
            return None
        return Stored(path, fetcher_for(self._trainer, path))


def refuse_storage_options(storage_options: Any) -> None:
    if storage_options is not None:
        raise InvalidArgumentError("storage_options is not used: pass a fetcher with the options")


def as_bytes(metadata: dict[str, Any]) -> bytes:
    torch.save(metadata, buffer := io.BytesIO())
    return buffer.getvalue()


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """torch wraps the ranks' errors in one that `except Exception` does not catch."""
    try:
        yield
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        raise error.failures[min(error.failures)][0] from error
