"""Changing objects, and the options for that. A change drops the cached copy, even if it fails."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypedDict, TypeVar

from safeclient._backends.base import (
    DELETES_AT_ONCE,
    PART_SIZES,
    Backend,
    WriteOptions,
    refuse_to_write,
)
from safeclient._cache.store import Store
from safeclient._concurrency.loop import in_thread
from safeclient._concurrency.wait import block_on
from safeclient._errors import (
    AccessDeniedError,
    InvalidArgumentError,
    SafeClientError,
    TransferError,
)
from safeclient._fetcher.prefetch import Prefetches
from safeclient._fetcher.requests import Requests, first_block_name
from safeclient._http.source import UploadSource
from safeclient._interrupts import unless_interrupt
from safeclient._look_ahead.window import Window, fetch_in_order
from safeclient._transfer import download, upload
from safeclient._transfer.copy import copy_through
from safeclient._transfer.stream import UploadStream
from safeclient._transfer.upload import refuse_a_folder
from safeclient._transfer.writer import ObjectWriter
from safeclient._util.arguments import check_flag, check_optional, wrong_type
from safeclient._util.sizes import format_size, parse_size

W = TypeVar("W", bound=ObjectWriter)

_BULK_DELETES_AT_ONCE = 4
_FAILURES_SHOWN = 20


_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_ENCRYPTIONS = {name.lower(): name for name in ["AES256", "aws:kms", "aws:kms:dsse", "aws:fsx"]}


class ObjectOptions(TypedDict, total=False):
    content_type: str | None
    storage_class: str | None
    encryption: str | None
    kms_key_id: str | None
    tags: Mapping[str, str] | None
    metadata: Mapping[str, str] | None


class Writes:
    def __init__(
        self,
        requests: Requests,
        cache: Store | None,
        prefetches: Prefetches,
        defaults: WriteOptions,
    ) -> None:
        self._requests, self._cache, self._prefetches = requests, cache, prefetches
        self.defaults = defaults

    def options(self, given: Mapping[str, Any], overwrite: bool = True) -> WriteOptions:
        if overwrite is True and not given:
            return self.defaults
        return combined(self.defaults, given, overwrite)

    def upload(
        self,
        url: str,
        source: UploadSource,
        options: WriteOptions,
        on_progress: Callable[[int], object] | None = None,
    ) -> None:
        context = self._requests.context_for(url)
        if source.size:
            refuse_a_folder(context)
        if source.size >= upload.ONE_REQUEST_SIZE:
            new_context = self._requests.contexts(url)
            return self._changing(
                [url], upload.upload_in_parts, new_context, source, options, on_progress
            )
        self._changing([url], context.backend.put, context, source, options)
        if on_progress:
            on_progress(source.size)

    def open(
        self, url: str, options: WriteOptions, part_size: int | str | None, kind: type[W]
    ) -> W:
        size = None if part_size is None else parse_size(part_size, "part_size")
        if size is not None and not PART_SIZES[0] <= size <= PART_SIZES[1]:
            least, most = map(format_size, PART_SIZES)
            raise InvalidArgumentError(f"part_size must be from {least} to {most}: {part_size!r}")
        stream = UploadStream(self._requests.contexts(url), options, size)
        committing = functools.partial(self._changing, [url])
        return kind(str(self._requests.parse(url)), stream, committing)

    def copy(self, source: str, destination: str, options: WriteOptions) -> None:
        old_context, new_context = map(self._requests.contexts, (source, destination))
        origin, backend = old_context(), new_context().backend
        if not str(source).endswith("/"):
            refuse_a_folder(new_context())
        if backend.is_read_only:
            refuse_to_write(new_context())
        if backend is origin.backend and backend.can_copy:
            attempt = functools.partial(backend.copy, origin, new_context, options)
        else:
            attempt = functools.partial(copy_through, old_context, new_context, options)
        copying = functools.partial(download.starting_over, origin, lambda: in_thread(attempt))
        self._changing([destination], lambda: block_on(copying()))

    def delete(self, urls: Iterable[str]) -> None:
        # All are checked first, so that a typo does not leave the work half done.
        by_backend: dict[Backend, dict[str, None]] = {}
        for url in urls:
            if (backend := self._requests.backend_for(url)).is_read_only:
                refuse_to_write(self._requests.context_for(url))
            by_backend.setdefault(backend, {})[str(backend.parse(url))] = None
        groups = [list(group) for group in by_backend.values()]
        left = dict.fromkeys(itertools.chain(*groups))
        if all(url.endswith("/") for url in left):
            self._refuse_full_folders(left)
        total, step = len(left), DELETES_AT_ONCE
        failures: dict[str, SafeClientError] = {}
        batches = (each[at : at + step] for each in groups for at in range(0, len(each), step))
        window = Window(self._delete_batch, _BULK_DELETES_AT_ONCE)
        tasks = fetch_in_order(window, batches, _BULK_DELETES_AT_ONCE, wait_at_close=True)
        try:
            with contextlib.closing(tasks):
                for task in tasks:
                    batch, errors = task.result()
                    failures.update((str(error.url), error) for error in errors)
                    for url in batch:
                        del left[url]
        except unless_interrupt(SafeClientError) as error:
            failures.update(dict.fromkeys(left, error.with_traceback(None)))
        if failures:
            raise _summary(failures, total)

    def forget(self, url: str) -> None:
        if self._prefetches.are_used:
            self._prefetches.forget(self._requests.cache_name(url))
        if self._cache:
            self._cache.forget(name := self._requests.cache_name(url))
            if self._cache.has(first_block_name(name)):
                self._cache.forget(first_block_name(name))

    def _refuse_full_folders(self, urls: Iterable[str]) -> None:
        """Such a URL may name a folder's marker. If it does not, nothing would be deleted."""
        for url in urls:
            new_context = self._requests.contexts(url, as_prefix=True)
            with contextlib.suppress(AccessDeniedError):  # a role need not be allowed to list
                first = next(new_context().backend.list(new_context, page_size=1), None)
                if first and first.url != url:
                    raise new_context().error(
                        InvalidArgumentError,
                        "this names a folder: to delete what is in it, write "
                        "fetcher.delete(each.url for each in fetcher.list(folder))",
                    )

    def _delete_batch(self, urls: list[str]) -> tuple[list[str], list[SafeClientError]]:
        contexts, errors = (
            [self._requests.context_for(url) for url in urls],
            list[SafeClientError](),
        )
        self._changing(urls, lambda: errors.extend(contexts[0].backend.delete(contexts)))
        return urls, errors

    def _changing(self, urls: list[str], change: Callable[..., object], *arguments: object) -> None:
        stale = urls if self._cache or self._prefetches.are_used else ()
        try:
            change(*arguments)
            for url in stale:
                self.forget(url)
        except BaseException:  # a request whose answer was lost may have been carried out
            for url in stale:
                self.forget(url)
            raise


def _summary(failures: dict[str, SafeClientError], total: int) -> SafeClientError:
    """Of the failures' class, if they have one in common."""
    distinct = list(dict.fromkeys(failures.values()))
    kinds, first = set(map(type, distinct)), distinct[0]
    lines = [str(error) for error in distinct[:_FAILURES_SHOWN]]
    if len(distinct) > _FAILURES_SHOWN:
        lines.append("The error's `failures` has them all.")
    if total > 1:
        lines.insert(0, f"{len(failures):,} of {total:,} objects may not have been deleted:")
    error: SafeClientError = (kinds.pop() if len(kinds) == 1 else TransferError)("\n".join(lines))
    if len(distinct) == 1:
        vars(error).update(vars(first))
    error.failures = failures
    return error


def combined(
    defaults: WriteOptions, given: Mapping[str, Any], overwrite: Any = True
) -> WriteOptions:
    """What is given wins. Tags and metadata are added to the defaults."""
    if unknown := sorted(given.keys() - ObjectOptions.__optional_keys__):
        known = ", ".join(ObjectOptions.__annotations__)
        raise InvalidArgumentError(f"there is no option {unknown[0]!r}; there are {known}")
    texts = {name: _header_value(name, given.get(name)) for name in WriteOptions._fields[1:5]}
    encryption, key = _encryption(texts["encryption"], texts["kms_key_id"], defaults)
    metadata = {
        _header_name(name): _header_value(f"the metadata {name!r}", value)
        for name, value in _pairs("metadata", given.get("metadata")).items()
    }
    return WriteOptions(
        check_flag("overwrite", overwrite),
        texts["content_type"] or defaults.content_type,
        texts["storage_class"].upper() or defaults.storage_class,
        encryption,
        key,
        (defaults.tags or {}) | _pairs("tags", given.get("tags")) or None,
        (defaults.metadata or {}) | metadata or None,
    )


def _encryption(kind: str, key: str, defaults: WriteOptions) -> tuple[str | None, str | None]:
    if kind and kind.lower() not in _ENCRYPTIONS:
        known = ", ".join(_ENCRYPTIONS.values())
        raise InvalidArgumentError(f"encryption must be one of {known}")
    chosen = _ENCRYPTIONS.get(kind.lower(), defaults.encryption)
    if chosen and chosen.startswith("aws:kms"):
        return chosen, key or defaults.kms_key_id
    if key and kind:
        raise InvalidArgumentError(f"kms_key_id needs encryption='aws:kms', not {chosen!r}")
    return ("aws:kms", key) if key else (chosen, None)


def _pairs(name: str, pairs: Any) -> dict[str, str]:
    check_optional(name, pairs, Mapping, "a dict of strings")
    for each in (*pairs, *pairs.values()) if pairs else ():
        if not isinstance(each, str):
            raise wrong_type(f"each name and value in {name}", "a str", each)
        if each != each.encode(errors="replace").decode():
            raise InvalidArgumentError(f"{each!r} in {name} is not valid Unicode")
    return dict(pairs or {})


def _header_name(name: str) -> str:
    if not _HEADER_NAME.fullmatch(name):
        raise InvalidArgumentError(
            f"a name in metadata may have letters, digits, - and _: {name!r}"
        )
    return name.lower()


def _header_value(name: str, value: Any) -> str:
    text: str = (check_optional(name, value, str, "a str") or "").strip()
    if not (text.isascii() and text.isprintable()):
        raise InvalidArgumentError(f"{name} travels as a header, so it must be one line of ASCII")
    return text
