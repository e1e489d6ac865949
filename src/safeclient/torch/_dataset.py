"""A map-style dataset with one object for each sample."""

import copy
import inspect
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal, TypedDict, TypeVar

from torch import Tensor
from typing_extensions import Unpack

from safeclient._backends.stores import shown
from safeclient._bad_samples import MAX_ERROR_RATE, check_rate, name_object, replaces
from safeclient._cache.cache import Cache
from safeclient._errors import InvalidArgumentError, SafeClientError
from safeclient._fetcher.any_store import Fetcher
from safeclient._fetcher.base import needed_store, requests_of
from safeclient._fetcher.s3 import S3Fetcher, pickles_keys
from safeclient._fetcher.selection import Selection
from safeclient._job.pickling import JobOnly, unwrapped
from safeclient._job.signed_urls import as_stored, check_is_whole, has_secret
from safeclient._migrations import object_dataset_state
from safeclient._shared_list.shared_list import SharedList
from safeclient._splits import checked_splits
from safeclient._util.arguments import check_flag, check_optional, wrong_type
from safeclient.torch._data.classes import Classes, check_classes
from safeclient.torch._data.composition import Composable
from safeclient.torch._data.manifest.samples import Manifest
from safeclient.torch._data.manifest.table import Column
from safeclient.torch._data.plan import take_fetched
from safeclient.torch._data.reader import BatchReader, reader_for
from safeclient.torch._data.replacing import expendable, replacing
from safeclient.torch._data.routes import Source
from safeclient.torch._data.snapshot import DatasetSnapshot

Self = TypeVar("Self", bound="S3Dataset")
OnError = Literal["raise", "replace"]
Transform = Callable[[Any], Any]


class Options(TypedDict, total=False):
    """Passed on only if given, since a subclass's constructor may not take them."""

    as_paths: bool
    on_error: OnError
    max_error_rate: float
    allow_changes: bool


class S3Dataset(Source, Composable):
    """Item `i` is `transform(bytes of urls[i])`. A DataLoader's batch is fetched all at once.

    Args:
        urls: Any iterable. It is kept in a `SharedList`, so workers do not copy it.
        transform: Turns an object's bytes into a sample. By default the sample is the bytes.
        fetcher: For settings of your own, such as a cache.
        labels: One for each URL, or a mapping or function of the URL. An item is then
            `(sample, label)`.
        with_url: Adds the URL as the last element of each item.
        as_paths: `transform` gets a file in the cache, which stays until it returns.
        on_error: With "replace", another sample of the batch takes the place of one that is
            missing, is a dead link, or whose transform fails. See also `replace_within`.
        max_error_rate: The share of samples that may be replaced before the error is raised.
        allow_changes: Reads an object that has changed since the dataset was made, where the
            default raises `ObjectChangedError`.
    """

    __module__ = "safeclient.torch"
    _default_fetcher: ClassVar[type[S3Fetcher]] = S3Fetcher
    _splits: Sequence[Any] = ()  # until `replace_within`
    _snapshot: JobOnly[DatasetSnapshot | None] = JobOnly(None, None)

    # Only a dataset with classes has these.
    classes: list[Any]
    class_to_idx: dict[Any, int]
    targets: Sequence[int]

    def __init__(
        self,
        urls: Iterable[str],
        transform: Transform | None = None,
        fetcher: S3Fetcher | None = None,
        *,
        labels: Iterable[Any] | Callable[[str], Any] | None = None,
        with_url: bool = False,
        as_paths: bool = False,
        on_error: OnError = "raise",
        max_error_rate: float = MAX_ERROR_RATE,
        allow_changes: bool = False,
    ) -> None:
        if isinstance(urls, str | os.PathLike):
            raise InvalidArgumentError("urls must be many URLs; for a prefix, use from_prefix")
        for name, many in {"urls": urls, "labels": labels}.items():
            is_many = isinstance(many, Iterable) or hasattr(many, "__getitem__")
            if not (is_many or (name == "labels" and (many is None or callable(many)))):
                raise wrong_type(name, "an iterable", many)
        self.fetcher: S3Fetcher = self._check_arguments(
            transform, fetcher, as_paths, on_error, max_error_rate, allow_changes
        )
        self._allows_changes = bool(allow_changes)
        self._hold_to(DatasetSnapshot())
        self.transform, self._as_paths = transform, bool(as_paths)
        self._max_error_rate = float(max_error_rate) if replaces(on_error) else None
        if replaces(on_error) and not hasattr(type(self).__getitem__, "replaces"):
            raise InvalidArgumentError(
                "on_error='replace' needs a __getitem__ that is a plain method"
            )
        if isinstance(urls, set | frozenset):
            urls = sorted(urls)  # ranks must agree on the order
        self.urls: SharedList[str] = (
            urls if isinstance(urls, SharedList) else SharedList(_parsed(self.fetcher, urls))
        )
        self._labels = labels if labels is None or callable(labels) else _shared(labels, self.urls)
        self._with_url = check_flag("with_url", with_url)
        if isinstance(self._labels, SharedList) and len(self._labels) != len(self.urls):
            raise InvalidArgumentError(f"{len(self._labels)} labels for {len(self.urls)} URLs")
        if self.urls:
            requests_of(self.fetcher).prepare_for_workers(self.urls[0])

    def __init_subclass__(cls, **named: Any) -> None:
        super().__init_subclass__(**named)
        method = inspect.getattr_static(cls, "__getitem__")
        if inspect.isfunction(method) and not hasattr(method, "replaces"):
            cls.__getitem__ = replacing(cls.__getitem__)  # type: ignore[method-assign]

    @classmethod
    def _check_arguments(
        cls,
        transform: Transform | None,
        fetcher: S3Fetcher | None,
        as_paths: bool = False,
        on_error: OnError = "raise",
        max_error_rate: float = MAX_ERROR_RATE,
        allow_changes: bool = False,
    ) -> S3Fetcher:
        """Also called before a long listing."""
        check_optional("fetcher", fetcher, S3Fetcher, "an S3Fetcher")
        check_optional("transform", transform, Callable, "a function")
        replaces(on_error), check_rate(max_error_rate)
        check_flag("allow_changes", allow_changes)
        if not check_flag("as_paths", as_paths):
            return fetcher or cls._default_fetcher()
        if not transform:
            raise InvalidArgumentError("as_paths needs a transform: paths are valid only inside it")
        fetcher = fetcher or cls._default_fetcher(cache=Cache())
        needed_store(fetcher, "as_paths")
        return fetcher

    @classmethod
    def from_prefix(
        cls: type[Self],
        prefix: str,
        transform: Transform | None = None,
        fetcher: S3Fetcher | None = None,
        *,
        suffix: str | tuple[str, ...] = "",
        glob: str | None = None,
        name: str | None = None,
        labels: Callable[[str], Any] | None = None,
        with_url: bool = False,
        **options: Unpack[Options],
    ) -> Self:
        """The objects under `prefix`, in key order.

        `suffix` keeps keys with that ending, in any letter case, and `glob` those whose part below
        the prefix matches it. In a glob, `*`, `?` and `[ab]` stay within a folder, `**/` is any
        number of folders, `{jpg,png}` is a choice, and letter case counts. With a `name`, one rank
        of each node lists and the others share.
        """
        fetcher = cls._check_arguments(transform, fetcher, **options)
        selection, snapshot = Selection(fetcher, prefix, suffix, glob), DatasetSnapshot()
        urls = snapshot.take_listing(selection, _name(name, selection))
        dataset = cls(urls, transform, fetcher, labels=labels, with_url=with_url, **options)
        dataset._hold_to(snapshot)
        return dataset

    @classmethod
    def from_class_folders(
        cls: type[Self],
        prefix: str,
        transform: Transform | None = None,
        fetcher: S3Fetcher | None = None,
        *,
        classes: Sequence[str] | None = None,
        suffix: str | tuple[str, ...] = "",
        glob: str | None = None,
        name: str | None = None,
        with_url: bool = False,
        **options: Unpack[Options],
    ) -> Self:
        """As torchvision's `ImageFolder`: a label is the index of its folder's name in `classes`.

        By default those are the folders' names, sorted. Give a validation set the training set's.
        """
        fetcher = cls._check_arguments(transform, fetcher, **options)
        selection = Selection(fetcher, prefix, suffix, glob, in_folders=True)
        check_classes(classes)
        snapshot = DatasetSnapshot()
        urls = snapshot.take_listing(selection, _name(name, selection))
        found = Classes(lambda: map(selection.folder_of, urls), classes, _name(name, selection))
        dataset = cls(urls, transform, fetcher, labels=found.targets, with_url=with_url, **options)
        vars(dataset).update(vars(found))
        dataset._hold_to(snapshot)
        return dataset

    @classmethod
    def from_manifest(
        cls: type[Self],
        manifest: str | os.PathLike[str],
        transform: Transform | None = None,
        fetcher: S3Fetcher | None = None,
        *,
        root: str | os.PathLike[str] | None = None,
        url_column: Column | None = None,
        label_column: Column | Literal[False] | None = None,
        classes: Sequence[Any] | bool = False,
        quoted: bool | None = None,
        skip_lines: Iterable[int] = (),
        name: str | None = None,
        with_url: bool = False,
        **options: Unpack[Options],
    ) -> Self:
        """The rows of a CSV, JSON Lines or Parquet file, local or remote, in its order.

        Each row gives one sample, or an error with its line.

        Args:
            root: The prefix for keys that are not URLs. By default it is the manifest's folder.
            url_column: The column's name, in any letter case, or for a CSV its number from 0.
                Common names, such as `url`, `key`, `path` and `image`, are found automatically.
            label_column: As `url_column`. By default it is `label`, `labels`, `class` or `target`,
                if there is one. False leaves the labels out.
            classes: True numbers the labels in sorted order, and a list in its own order. The
                dataset then has `classes`, `class_to_idx` and `targets`.
            quoted: Whether quotation marks enclose cells, as pandas writes them, or are text, as
                in Common Voice's TSVs. It is needed only where the file leaves that in doubt.
            skip_lines: The numbers, from 1, of lines or Parquet rows that are no samples, such as
                a total.
        """
        fetcher = cls._check_arguments(transform, fetcher, **options)
        snapshot = DatasetSnapshot()  # before the manifest, whose labels are of this moment
        table = Manifest(fetcher, manifest, root, url_column, label_column, quoted, skip_lines)
        urls, labels, found = table.samples(classes, name)
        dataset = cls(urls, transform, fetcher, labels=labels, with_url=with_url, **options)
        vars(dataset).update(vars(found) if found else {})
        dataset._hold_to(snapshot)
        return dataset

    def replace_within(self, *splits: Iterable[int]) -> None:
        """Take a bad sample's substitute from anywhere in its own split, in place of its batch.

        Give the indices of each split, or `range(len(dataset))` if there is only one. With
        `on_error="replace"`, samples that are read singly need this. Call it before workers start.
        """
        if self._max_error_rate is None:
            raise InvalidArgumentError("replace_within needs a dataset with on_error='replace'")
        self._splits = checked_splits(splits, len(self))

    def index_for(self, key: Any) -> Any:
        """The index that a subclass's `__getitem__` will pass to `super().__getitem__` for `key`.

        By default it is the key. The answer only chooses what is fetched early, and None fetches
        nothing. This may be called several times for one key, so it must have no side effects.
        """
        return key

    def __len__(self) -> int:
        return len(self.urls)

    @replacing
    def __getitem__(self, index: int) -> Any:
        url = self.urls[index]
        place = operator.index(index)
        data = take_fetched(self, place if place >= 0 else place + len(self.urls), url)
        if isinstance(data, SafeClientError):
            raise copy.copy(data)  # the error itself, kept by this frame, would make a cycle
        if self._as_paths:
            with self.fetcher.local_path(self._url_to_fetch(index)) as path:
                item = [_transformed(self.transform, path, url)]
        else:
            data = self.fetcher.get(self._url_to_fetch(index)) if data is None else data
            item = [_transformed(self.transform, data, url)]
        if self._labels is not None:
            item.append(self._labels(url) if callable(self._labels) else self._labels[index])
        if self._with_url:
            item.append(url)
        return tuple(item) if len(item) > 1 else item[0]

    def __getstate__(self) -> dict[str, Any]:
        may_be_signed = isinstance(self.fetcher, Fetcher) and not pickles_keys(self.fetcher)
        if not may_be_signed:
            return vars(self).copy()
        return vars(self) | {"urls": JobOnly(self.urls, _WithoutSecrets(self.urls))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(object_dataset_state(vars(self) | state))
        if "urls" in state:
            self.urls = unwrapped(state["urls"])
        self._hold_to(unwrapped(state.get("_snapshot")) or DatasetSnapshot())

    def _hold_to(self, snapshot: DatasetSnapshot) -> None:
        """A stored pickle leaves the snapshot out, since another job will load it."""
        self._snapshot = JobOnly(None if self._allows_changes else snapshot, None)

    def _url_to_fetch(self, index: int) -> str:
        snapshot = self._snapshot.value
        url = snapshot.url_at(self.urls, index) if snapshot else self.urls[index]
        check_is_whole(url)
        return url if self._max_error_rate is None else expendable(self, url)

    @property
    def _tells_its_indices(self) -> bool:  # type: ignore[override]
        kind = type(self)
        has_hook = kind.index_for is not S3Dataset.index_for
        return has_hook or kind.__getitem__ is S3Dataset.__getitem__

    def _new_reader(self) -> BatchReader:
        return reader_for(self.fetcher, self._as_paths)


class ObjectDataset(S3Dataset):
    """An `S3Dataset` for the URLs of any store, and for local paths: it reads with a `Fetcher`."""

    __module__ = "safeclient.torch"
    _default_fetcher = Fetcher


def listed_version(dataset: S3Dataset, index: int) -> int | None:
    """A hash of the object's ETag, if a listing gave that."""
    snapshot = dataset._snapshot.value  # noqa: SLF001
    return snapshot.fingerprint_at(dataset.urls, index) if snapshot else None


class _WithoutSecrets:
    """Loads as the URLs without passwords and signatures. Only a stored pickle reads them all."""

    def __init__(self, urls: SharedList[str]) -> None:
        self._urls = urls

    def __reduce__(self) -> tuple[Any, ...]:
        urls = self._urls
        if any(map(has_secret, urls)):
            urls = SharedList(map(as_stored, urls))
        return operator.getitem, ((urls,), 0)


def _transformed(transform: Transform | None, content: object, url: str) -> Any:
    try:
        return transform(content) if transform else content
    except Exception as error:
        name_object(error, shown(url))
        raise


def _name(name: str | None, *what: object) -> str | None:
    return name and repr((name, *what))


def _shared(labels: Iterable[Any], urls: Sequence[str]) -> SharedList[Any]:
    if isinstance(labels, SharedList):
        return labels
    if isinstance(labels, Mapping):
        try:
            return SharedList(labels[url] for url in urls)
        except KeyError as error:
            raise InvalidArgumentError(f"there is no label for {shown(error.args[0])}") from None
    # The pickle of a tensor's row holds the whole tensor.
    return SharedList(each.clone() if isinstance(each, Tensor) else each for each in labels)


def _parsed(fetcher: S3Fetcher, urls: Iterable[str]) -> Iterator[str]:
    parse = requests_of(fetcher).parse
    return (os.fspath(url) for url in urls if parse(url))
