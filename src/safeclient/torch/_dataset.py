"""A map-style dataset with one S3 object for each sample."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from torch.utils.data import Dataset

from safeclient._errors import InvalidArgumentError, NotFoundError
from safeclient._fetcher.fetcher import S3Fetcher
from safeclient._s3.url import is_directory_bucket, parse_prefix, parse_url
from safeclient._shared_list.shared_list import SharedList

Self = TypeVar("Self", bound="S3Dataset")

_MOST_AT_ONCE = 64


class S3Dataset(Dataset[Any]):
    """Item `i` is `transform(bytes of urls[i])`. A DataLoader's batch is fetched all at once.

    Args:
        urls: Any iterable. It is kept in a `SharedList`, so workers do not copy it.
        transform: Turns an object's bytes into a sample. By default the sample is the bytes.
        fetcher: For settings of your own, such as a cache.
        labels: One for each URL, or a function of the URL. An item is then `(sample, label)`.
        with_url: Adds the URL as the last element of each item.
    """

    def __init__(
        self,
        urls: Iterable[str],
        transform: Callable[[bytes], Any] | None = None,
        fetcher: S3Fetcher | None = None,
        *,
        labels: Iterable[Any] | Callable[[str], Any] | None = None,
        with_url: bool = False,
    ) -> None:
        if isinstance(urls, str):
            raise InvalidArgumentError("urls must be many URLs; for a prefix, use from_prefix")
        self.fetcher = fetcher or S3Fetcher()
        self.transform = transform
        self.urls = urls if isinstance(urls, SharedList) else SharedList(map(_checked, urls))
        self._labels = labels if labels is None or callable(labels) else SharedList(labels)
        self._with_url = with_url
        self._fetched: tuple[int, bytes] | None = None
        if isinstance(self._labels, SharedList) and len(self._labels) != len(self.urls):
            raise InvalidArgumentError(f"{len(self._labels)} labels for {len(self.urls)} URLs")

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
        source = fetcher or S3Fetcher()
        urls = SharedList(lambda: _listed(source, prefix, suffix), name)
        if not urls:
            ending = f" that end in {suffix!r}" if suffix else ""
            raise NotFoundError(f"there are no objects{ending} under {prefix!r}")
        return cls(urls, transform, source, labels=labels, with_url=with_url)

    def __len__(self) -> int:
        return len(self.urls)

    def __getitem__(self, index: int) -> Any:
        url, fetched = self.urls[index], self._fetched
        data = fetched[1] if fetched and fetched[0] == index else self.fetcher.get(url)
        item = [self.transform(data) if self.transform else data]
        if self._labels is not None:
            item.append(self._labels(url) if callable(self._labels) else self._labels[index])
        if self._with_url:
            item.append(url)
        return tuple(item) if len(item) > 1 else item[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        urls = [self.urls[index] for index in indices]
        objects = self.fetcher.get_many(urls, min(max(len(urls), 1), _MOST_AT_ONCE))
        items = []
        try:
            # Through `self[index]`, so that a subclass's `__getitem__` is not passed over.
            for index, data in zip(indices, objects, strict=True):
                self._fetched = index, data
                items.append(self[index])
        finally:
            self._fetched = None
            objects.close()
        return items


def _checked(url: str) -> str:
    parse_url(url)
    return url


def _listed(fetcher: S3Fetcher, prefix: str, suffix: str | tuple[str, ...]) -> Iterator[str]:
    endings = tuple(each.lower() for each in ([suffix] if isinstance(suffix, str) else suffix))
    urls = (info.url for info in fetcher.list(prefix))
    wanted = (url for url in urls if url.lower().endswith(endings) and not url.endswith("/"))
    # Ranks must agree on the order, and only a directory bucket lists in none.
    return iter(sorted(wanted)) if is_directory_bucket(parse_prefix(prefix).bucket) else wanted
