"""A map-style dataset with one object for each sample."""

import copy
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from torch import Tensor
from torch.utils.data import Dataset

from safeclient._backends.stores import shown
from safeclient._errors import InvalidArgumentError, NotFoundError, SafeClientError
from safeclient._fetcher.any_store import Fetcher, default_for_any_store
from safeclient._fetcher.base import requests_of
from safeclient._fetcher.requests import Requests
from safeclient._fetcher.s3 import S3Fetcher
from safeclient._shared_list.shared_list import SharedList
from safeclient._util.arguments import check_flag, check_optional, wrong_type

Self = TypeVar("Self", bound="S3Dataset")

_MOST_AT_ONCE = 64


class S3Dataset(Dataset[Any]):
    """Item `i` is `transform(bytes of urls[i])`. A DataLoader's batch is fetched all at once.

    Args:
        urls: Any iterable. It is kept in a `SharedList`, so workers do not copy it.
        transform: Turns an object's bytes into a sample. By default the sample is the bytes.
        fetcher: For settings of your own, such as a cache.
        labels: One for each URL, or a mapping or function of the URL. An item is then
            `(sample, label)`.
        with_url: Adds the URL as the last element of each item.
    """

    __module__ = "safeclient.torch"
    _default_fetcher: ClassVar[type[S3Fetcher]] = S3Fetcher

    def __init__(
        self,
        urls: Iterable[str],
        transform: Callable[[bytes], Any] | None = None,
        fetcher: S3Fetcher | None = None,
        *,
        labels: Iterable[Any] | Callable[[str], Any] | None = None,
        with_url: bool = False,
    ) -> None:
        if isinstance(urls, str | os.PathLike):
            raise InvalidArgumentError("urls must be many URLs; for a prefix, use from_prefix")
        for name, many in {"urls": urls, "labels": labels}.items():
            is_many = isinstance(many, Iterable) or hasattr(many, "__getitem__")
            if not (is_many or (name == "labels" and (many is None or callable(many)))):
                raise wrong_type(name, "an iterable", many)
        self.fetcher = _checked_fetcher(fetcher) or self._default_fetcher()
        self.transform = check_optional("transform", transform, Callable, "a function")
        if isinstance(urls, set | frozenset):
            urls = sorted(urls)  # ranks must agree on the order
        self.urls = (
            urls if isinstance(urls, SharedList) else SharedList(_checked(self.fetcher, urls))
        )
        self._labels = labels if labels is None or callable(labels) else _shared(labels, self.urls)
        self._with_url = check_flag("with_url", with_url)
        self._fetched: tuple[int, bytes | SafeClientError] | None = None
        if isinstance(self._labels, SharedList) and len(self._labels) != len(self.urls):
            raise InvalidArgumentError(f"{len(self._labels)} labels for {len(self.urls)} URLs")
        if self.urls:
            _requests(self.fetcher).prepare_for_workers(self.urls[0])

    @classmethod
    def from_prefix(
        cls: type[Self],
        prefix: str,
        transform: Callable[[bytes], Any] | None = None,
        fetcher: S3Fetcher | None = None,
        *,
        suffix: str | tuple[str, ...] = "",
        name: str | None = None,
        labels: Callable[[str], Any] | None = None,
        with_url: bool = False,
    ) -> Self:
        """The objects under `prefix` whose keys end in `suffix`, in any letter case, in key order.

        With a `name`, one rank of each node lists them and the others share its list.
        """
        source = _checked_fetcher(fetcher) or cls._default_fetcher()
        check_optional("transform", transform, Callable, "a function")  # before a long listing
        endings = (
            [suffix] if isinstance(suffix, str) or not isinstance(suffix, Iterable) else suffix
        )
        if not all(isinstance(each, str) for each in endings):
            raise wrong_type("suffix", "a str or a tuple of them", suffix)
        # Ranks that ask for different objects must not get each other's.
        listing = name and repr((name, source, prefix, suffix))
        urls = SharedList(lambda: _listed(source, prefix, suffix), listing)
        if not urls:
            ending = f" that end in {suffix!r}" if suffix else ""
            raise NotFoundError(f"there are no objects{ending} under {prefix!r}")
        return cls(urls, transform, source, labels=labels, with_url=with_url)

    def __len__(self) -> int:
        return len(self.urls)

    def __getitem__(self, index: int) -> Any:
        url, fetched = self.urls[index], self._fetched
        data = fetched[1] if fetched and fetched[0] == index else self.fetcher.get(url)
        if isinstance(data, SafeClientError):
            raise copy.copy(data)  # the error itself, kept by this frame, would make a cycle
        item = [self.transform(data) if self.transform else data]
        if self._labels is not None:
            item.append(self._labels(url) if callable(self._labels) else self._labels[index])
        if self._with_url:
            item.append(url)
        return tuple(item) if len(item) > 1 else item[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        count = len(self.urls)  # a subclass may have more items than URLs
        urls = [self.urls[index] for index in indices if index < count]
        outcomes = _outcomes(self.fetcher, urls)
        items = []
        try:
            # Through `self[index]`, so that a subclass's `__getitem__` is not passed over.
            for index in indices:
                self._fetched = (index, next(outcomes)) if index < count else None
                items.append(self[index])
        finally:
            self._fetched = None
            outcomes.close()
        return items


class ObjectDataset(S3Dataset):
    """An `S3Dataset` for the URLs of any store, and for local paths: it reads with a `Fetcher`."""

    __module__ = "safeclient.torch"
    _default_fetcher = Fetcher


def _outcomes(
    fetcher: S3Fetcher, urls: list[str]
) -> Generator[bytes | SafeClientError, None, None]:
    """Each object's bytes or error. A subclass may catch the error, and want the rest."""
    at_once, done = max(min(len(urls), _MOST_AT_ONCE), 1), 0
    if getattr(fetcher.get_many, "__func__", None) is S3Fetcher.get_many:
        yield from fetcher.get_many(urls, at_once, return_exceptions=True)
        return
    while done < len(urls):  # the user's own `get_many` may not take that argument
        try:
            for data in fetcher.get_many(urls[done:], at_once):
                done += 1
                yield data
        except SafeClientError as error:
            done += 1
            yield copy.copy(error)


def _checked_fetcher(fetcher: S3Fetcher | None) -> S3Fetcher | None:
    """A wrapper or a mock will do."""
    if fetcher and not (hasattr(fetcher, "get_many") or hasattr(fetcher, "local_path")):
        raise wrong_type("fetcher", "an S3Fetcher", fetcher)
    return fetcher


def _requests(fetcher: S3Fetcher) -> Requests:
    return requests_of(fetcher if issubclass(type(fetcher), S3Fetcher) else default_for_any_store())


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


def _checked(fetcher: S3Fetcher, urls: Iterable[str]) -> Iterator[str]:
    parse = _requests(fetcher).parse
    return (os.fspath(url) for url in urls if parse(url))


def _listed(fetcher: S3Fetcher, prefix: str, suffix: str | tuple[str, ...]) -> Iterator[str]:
    endings = tuple(each.lower() for each in ([suffix] if isinstance(suffix, str) else suffix))
    urls = (info.url for info in fetcher.list(prefix))
    wanted = (url for url in urls if url.lower().endswith(endings) and not url.endswith("/"))
    # Ranks must agree on the order.
    backend = _requests(fetcher).backend_for(prefix)
    in_order = backend.lists_in_order(backend.parse(prefix, as_prefix=True))
    return wanted if in_order else iter(sorted(wanted))
