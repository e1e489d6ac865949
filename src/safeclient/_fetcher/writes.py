"""Changing objects, and the options for that. A change drops the cached copy, even if it fails."""

import contextlib
import functools
import itertools
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, TypedDict, TypeVar

from safeclient._backends.base import (
    PART_SIZES,
    Backend,
    CannotCopy,
    Context,
    WriteOptions,
    refuse_to_write,
)
from safeclient._cache.store import Store
from safeclient._concurrency.loop import in_thread, off_loop, one_at_a_time
from safeclient._concurrency.wait import CancelScope, Deadline, block_on, current
from safeclient._errors import (
    AccessDeniedError,
    InvalidArgumentError,
    NotFoundError,
    SafeClientError,
    TransferError,
)
from safeclient._fetcher.prefetch import Prefetches
from safeclient._fetcher.requests import Requests, first_block_name
from safeclient._http.source import UploadSource
from safeclient._interrupts import unless_interrupt
from safeclient._job import job_counters
from safeclient._job.counter_table import WRITTEN_BYTES
from safeclient._transfer import download, upload
from safeclient._transfer.bulk import run_all
from safeclient._transfer.copy import copy_through
from safeclient._transfer.range_reader import current_version
from safeclient._transfer.shortcut import LARGEST_ON_THE_LOOP
from safeclient._transfer.stream import UploadStream
from safeclient._transfer.upload import refuse_a_folder
from safeclient._transfer.writer import ObjectWriter
from safeclient._util.arguments import check_bytes, check_flag, check_optional, wrong_type
from safeclient._util.sizes import format_size, parse_size

T = TypeVar("T")
W = TypeVar("W", bound=ObjectWriter)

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

    async def put(self, url: str, data: Any, options: WriteOptions) -> None:
        # Released, or the caller could not close its mmap while an error is on its way.
        with check_bytes("put", data) as view:
            await self.store(url, UploadSource.of(view), options)

    async def upload(
        self,
        url: str,
        source: UploadSource,
        options: WriteOptions,
        on_progress: Callable[[int], object] | None = None,
    ) -> str:
        """Returns the new object's ETag, or "" if that is not known."""
        return (await self.store(url, source, options, on_progress)).stored_etag

    async def store(
        self,
        url: str,
        source: UploadSource,
        options: WriteOptions,
        on_progress: Callable[[int], object] | None = None,
    ) -> Context:
        """Returns the context of the request that made the object appear."""
        context = self._requests.context_for(url)
        if source.size:
            refuse_a_folder(context)
        if source.size >= upload.ONE_REQUEST_SIZE:

            def new_context() -> Context:
                nonlocal context  # the last one completes the upload
                context = made = self._requests.context_for(url)
                return made

            send = functools.partial(
                upload.upload_in_parts, new_context, source, options, on_progress
            )
            await self._changing([url], in_thread, send)
            return context
        if context.backend.blocks or source.size > LARGEST_ON_THE_LOOP:
            await off_loop(self._changing([url], context.backend.put, context, source, options))
        else:
            await self._changing([url], context.backend.put, context, source, options)
        job_counters.add(WRITTEN_BYTES, source.size)
        if on_progress:
            on_progress(source.size)
        return context

    def open(
        self,
        url: str,
        options: WriteOptions,
        part_size: int | str | None,
        kind: type[W],
        new_context: Callable[[], Context] | None = None,
    ) -> W:
        size = None if part_size is None else parse_size(part_size, "part_size")
        if size is not None and not PART_SIZES[0] <= size <= PART_SIZES[1]:
            least, most = map(format_size, PART_SIZES)
            raise InvalidArgumentError(f"part_size must be from {least} to {most}: {part_size!r}")
        stream = UploadStream(new_context or self._requests.contexts(url), options, size)
        committing = functools.partial(self._commit, url)
        return kind(str(self._requests.parse(url)), stream, committing)

    async def copy(self, source: str, destination: str, options: WriteOptions) -> None:
        old_context, new_context = map(self._requests.contexts, (source, destination))
        origin, backend = old_context(), new_context().backend
        if not str(source).endswith("/"):
            refuse_a_folder(new_context())
        if backend.is_read_only:
            refuse_to_write(new_context())

        async def attempt() -> None:
            if backend is origin.backend and backend.can_copy:
                with contextlib.suppress(CannotCopy):
                    return await backend.copy(origin, new_context, options)
            await in_thread(functools.partial(copy_through, old_context, new_context, options))

        try:
            await self._changing([destination], download.starting_over, origin, attempt)
        except NotFoundError as error:
            if error.status == 404 and not error.code:  # a HEAD's; a GET says what is missing
                await current_version(old_context())
            raise

    def delete(self, urls: Iterable[str]) -> None:
        # All are checked first, so that a typo does not leave the work half done.
        by_backend: dict[Backend, dict[str, None]] = {}
        for url in urls:
            if (backend := self._requests.backend_for(url)).is_read_only:
                refuse_to_write(self._requests.context_for(url))
            by_backend.setdefault(backend, {})[str(backend.parse(url))] = None
        left = dict.fromkeys(itertools.chain(*by_backend.values()))
        if all(url.endswith("/") for url in left):
            self._refuse_full_folders(left)
        total = len(left)
        failures: dict[str, SafeClientError] = {}

        def note(outcome: tuple[list[str], Sequence[SafeClientError]]) -> None:
            batch, errors = outcome
            failures.update((str(error.url), error) for error in errors)
            for url in batch:
                del left[url]

        try:
            for backend, group in by_backend.items():
                names, step = list(group), backend.deletes_in_a_batch
                batches = [names[at : at + step] for at in range(0, len(names), step)]
                run_all(self._delete_batch, batches, backend.batches_at_once, note)
        except unless_interrupt(SafeClientError) as error:
            failures.update(dict.fromkeys(left, error.with_traceback(None)))
        if failures:
            raise summary(failures, total, "objects may not have been deleted")

    async def forget(self, *urls: str) -> None:
        """Drop the cached copies. It is never cancelled, or an old copy would be served."""
        if not (self._cache or self._prefetches.are_used):
            return
        outer, forget = current.scope, functools.partial(self._forget, urls)
        try:
            current.scope = outer and CancelScope(outer, shields=True)
            await one_at_a_time(self, forget, Deadline(self._requests.timeout))
        finally:
            current.scope = outer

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

    async def _delete_batch(self, urls: list[str]) -> tuple[list[str], Sequence[SafeClientError]]:
        contexts = [self._requests.context_for(url) for url in urls]
        backend = contexts[0].backend
        deleting = self._changing(urls, backend.delete, contexts)
        return urls, await (off_loop(deleting) if backend.blocks or len(urls) > 1 else deleting)

    def _commit(self, url: str, commit: Callable[[], None]) -> None:
        block_on(self._changing([url], in_thread, commit))

    async def _changing(
        self, urls: list[str], change: Callable[..., Awaitable[T]], *arguments: object
    ) -> T:
        if not (self._cache or self._prefetches.are_used):
            return await change(*arguments)
        try:
            result = await change(*arguments)
            await self.forget(*urls)
        except BaseException:  # a request whose answer was lost may have been carried out
            await self.forget(*urls)
            raise
        return result

    def _forget(self, urls: Iterable[str]) -> None:
        for name in map(self._requests.cache_name, urls):
            if self._prefetches.are_used:
                self._prefetches.forget(name)
            if self._cache:
                self._cache.forget(name)
                if self._cache.has(first_block_name(name)):
                    self._cache.forget(first_block_name(name))


def summary(failures: dict[str, SafeClientError], total: int, outcome: str) -> SafeClientError:
    """Of the failures' class, if they have one in common."""
    distinct = list(dict.fromkeys(failures.values()))
    kinds, first = set(map(type, distinct)), distinct[0]
    lines = [str(error) for error in distinct[:_FAILURES_SHOWN]]
    if len(distinct) > _FAILURES_SHOWN:
        lines.append("The error's `failures` has them all.")
    if total > 1:
        lines.insert(0, f"{len(failures):,} of {total:,} {outcome}:")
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
    texts = {name: header_value(name, given.get(name)) for name in WriteOptions._fields[1:5]}
    encryption, key = _encryption(texts["encryption"], texts["kms_key_id"], defaults)
    metadata = {
        _header_name(name): header_value(f"the metadata {name!r}", value)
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


def header_value(name: str, value: Any) -> str:
    text: str = (check_optional(name, value, str, "a str") or "").strip()
    if not (text.isascii() and text.isprintable()):
        raise InvalidArgumentError(f"{name} travels as a header, so it must be one line of ASCII")
    return text
