"""`S3Fetcher`, its keys in a pickle, and the `download_file` hook on a default one."""

import contextlib
import dataclasses
import types
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from safeclient import _migrations
from safeclient._auth.credentials import Credentials, cleaned
from safeclient._backends.base import Router
from safeclient._backends.local import LocalBackend
from safeclient._backends.s3.backend import S3Backend
from safeclient._backends.s3.endpoint import Endpoint, shared_endpoint
from safeclient._backends.s3.settings import Settings, complete
from safeclient._backends.s3.url import is_s3
from safeclient._backends.stores import scheme_of
from safeclient._boto import given_secrets
from safeclient._boto.environment import Environment, environment_digest
from safeclient._cache.cache import Cache
from safeclient._concurrency.wait import Deadline, shielded
from safeclient._errors import InvalidArgumentError, releasing_frames
from safeclient._fetcher.base import AnyPath, BaseFetcher, needed_store
from safeclient._fetcher.folders.exclude import Excluded
from safeclient._fetcher.folders.local_dir import LocalDir
from safeclient._fetcher.folders.sync import Sync, SyncResult, Watcher
from safeclient._fetcher.folders.tree import Tree
from safeclient._fetcher.writes import ObjectOptions
from safeclient._job.pickling import JobOnly, unwrapped
from safeclient._util.arguments import check_flag, check_optional, check_path
from safeclient._util.lru import LRUCache
from safeclient._util.variables import DEFAULT_TIMEOUT, timeout_in_force

_WITHHELD = "a pickle that left them out"  # the source of keys of which only the name is known

local_files = BaseFetcher(LocalBackend())
# Those of `BaseFetcher`, `S3Fetcher` and `Fetcher`. Loading a pickle makes them anew.
_OUR_ATTRIBUTES = frozenset(
    [*vars(local_files), "_endpoint", "_s3", "_pickle_keys", "_endpoints", "_ignored", "_s3_fault"]
)


class S3Fetcher(BaseFetcher):
    """Reads and writes S3 objects. Safe to share between threads, to fork and to pickle.

    Settings left out come from the environment and the AWS profile, as in boto3, and are fixed
    when the fetcher is made. A call fails once `timeout` seconds, retries included, have brought
    less than 64 KiB. Keys that you pass in reach this job's workers, and any other pickle only
    with `pickle_keys=True`. Keys that were looked up are in no pickle.
    Fetchers with different `cache_namespace`s share a cache's room, and none of its objects.
    The arguments from `content_type` on apply to every object that it writes.
    """

    __module__ = "safeclient"

    def __init__(
        self,
        endpoint_url: str | None = None,
        profile: str | None = None,
        region: str | None = None,
        anonymous: bool = False,
        requester_pays: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
        cache: Cache | None = None,
        direct: bool = True,
        *,
        verify: bool | AnyPath | None = None,
        aws_access_key_id: str | None = None,
        aws_secret_access_key: str | None = None,
        aws_session_token: str | None = None,
        pickle_keys: bool = False,
        addressing_style: str | None = None,
        cache_namespace: str | None = None,
        content_type: str | None = None,
        storage_class: str | None = None,
        encryption: str | None = None,
        kms_key_id: str | None = None,
        tags: Mapping[str, str] | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        given = Settings(
            check_optional("endpoint_url", endpoint_url, str, "a URL"),
            check_optional("profile", profile, str, "a name"),
            check_optional("region", region, str, "a name"),
            check_flag("anonymous", anonymous),
            check_flag("requester_pays", requester_pays),
            verify if verify is None or isinstance(verify, bool) else check_path("verify", verify),
            _explicit_credentials(aws_access_key_id, aws_secret_access_key, aws_session_token),
            check_flag("direct", direct),
            cache_namespace=_namespace(cache_namespace),
            addressing_style=_addressing_style(addressing_style),
        )
        if given.keys and given.anonymous:
            raise InvalidArgumentError("pass keys or anonymous=True, not both")
        self._pickle_keys = check_flag("pickle_keys", pickle_keys)
        check_optional("cache", cache, Cache, "a safeclient.Cache(directory, limit)")
        options = ObjectOptions(
            content_type=content_type,
            storage_class=storage_class,
            encryption=encryption,
            kms_key_id=kms_key_id,
            tags=tags,
            metadata=metadata,
        )
        self._connect(self._complete(given), timeout_in_force(timeout), cache, options)

    def _complete(self, given: Settings) -> Settings:
        return complete(given, environment_digest())

    def _connect(
        self,
        settings: Settings,
        timeout: float,
        cache: Cache | None,
        options: ObjectOptions | None = None,
    ) -> None:
        # A pickle gives a dict, or None if it is older than that field.
        settings = dataclasses.replace(settings, environment=Environment.of(settings.environment))
        self._endpoint = _endpoint_for(settings)
        self._s3 = S3Backend(self._endpoint)
        super().__init__(self._router(), timeout, cache, options)

    def _router(self) -> Router:
        return self._s3

    def __getstate__(self) -> dict[str, Any]:
        added = added_attributes(self)
        return self._settings_state() | ({"added": added} if added else {})

    def _settings_state(self) -> dict[str, Any]:
        settings = self._endpoint.settings
        plain = vars(settings) | {"keys": _packed_keys(settings, self._pickle_keys)}
        timeout = self._request_factory.timeout
        options = {
            name: getattr(self._writes.defaults, name) for name in ObjectOptions.__annotations__
        }
        return {
            "version": 5,
            "settings": plain,
            "timeout": timeout,
            "cache": self._cache,
            "options": options,
            "pickle_keys": self._pickle_keys,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = _migrations.fetcher_state(state)
        self._pickle_keys = state["pickle_keys"]
        plain = state["settings"]
        keys = _unpacked_keys(plain["keys"], plain["endpoint_url"])
        settings = Settings(**plain | {"keys": keys})
        self._connect(settings, state["timeout"], state["cache"], state["options"])
        for name, value in state.get("added", {}).items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        """Ranks that share a listing tell fetchers apart by this."""
        return f"<S3Fetcher for {self._s3.name}{self._account()}>"

    def _account(self) -> str:
        settings = self._endpoint.settings
        chosen = {
            "keys": (name_of_keys(self) or "")[-8:],
            "profile": settings.profile,
            "anonymous": settings.anonymous,
            "cache_namespace": settings.cache_namespace,
        }
        return "".join(f", {name}={value}" for name, value in chosen.items() if value)

    def download_file(self, remote: AnyPath, local: AnyPath, timeout: float | None = None) -> None:
        """Save an object, a local file or a `file://` URL as `local`: whole, or not at all.

        Makes parent folders, and replaces an existing file. The cache is not used.
        """
        source = self if is_s3(check_path("remote", remote)) else local_files
        seconds = self._request_factory.timeout if timeout is None else timeout
        BaseFetcher.download_file(source, remote, local, seconds)

    @releasing_frames
    @shielded
    def sync(
        self,
        source: AnyPath,
        destination: AnyPath,
        delete: bool = False,
        *,
        exclude: str | Iterable[str] = (),
        dry_run: bool = False,
        on_progress: Callable[[int, int], object] | None = None,
    ) -> SyncResult:
        """Copy the files whose bytes differ from one folder or prefix to another.

        With `delete`, it then removes what the source lacks, unless anything has failed. Only a
        file or folder that is in the way of a copy goes first. What matches a glob in `exclude` is
        neither copied nor deleted. `on_progress` is given the bytes copied and their total, after
        each file. One file's failure does not stop the rest. The error that is raised at the end
        has `failures`.
        """
        flags = check_flag("delete", delete), check_flag("dry_run", dry_run)
        watcher = Watcher(check_optional("on_progress", on_progress, Callable, "a function"))
        sync = Sync(self._tree("source", source), self._tree("destination", destination), watcher)
        result = sync.run(exclude, *flags)
        sync.raise_failures(result)
        return result

    def local_dir(
        self, prefix: AnyPath, *, exclude: str | Iterable[str] = ()
    ) -> contextlib.AbstractContextManager[Path]:
        """The files under `prefix` as a read-only folder, for the length of the `with` block.

        They have their real names, are as the store has them when the block begins, and are
        pinned in the cache, so a node downloads each once. What matches a glob in `exclude` is
        left out, as in `sync`.
        """
        store, source = needed_store(self, "local_dir"), Tree(self, check_path("prefix", prefix))
        in_cache = Tree(local_files, store.layout.root)
        return LocalDir(source, in_cache, store, Excluded(exclude)).opened()

    def _tree(self, name: str, place: AnyPath) -> Tree:
        url = check_path(name, place)
        return Tree(local_files if scheme_of(url) in {"", "file"} else self, url)


def endpoint_of(fetcher: S3Fetcher) -> Endpoint:
    return fetcher._endpoint  # noqa: SLF001


def settings_state(fetcher: S3Fetcher) -> dict[str, Any]:
    """The state in its pickle, less what a subclass adds."""
    return fetcher._settings_state()  # noqa: SLF001


def added_attributes(fetcher: S3Fetcher) -> dict[str, Any]:
    """What a user's subclass keeps on the fetcher, in its dictionary or in slots."""
    if type(fetcher).__module__ == "safeclient":
        return {}
    added = {name: value for name, value in vars(fetcher).items() if name not in _OUR_ATTRIBUTES}
    for kind in type(fetcher).__mro__:
        for name, member in vars(kind).items():
            if isinstance(member, types.MemberDescriptorType) and hasattr(fetcher, name):
                added[name] = getattr(fetcher, name)
    return added


def pickles_keys(fetcher: S3Fetcher) -> bool:
    return fetcher._pickle_keys  # noqa: SLF001


def name_of_keys(fetcher: S3Fetcher) -> str | None:
    """What stands for its explicit keys where they must not be stored. None if it has none."""
    keys = endpoint_of(fetcher).settings.keys
    return _name_of(keys) if keys else None


def with_keys_named(fetcher: S3Fetcher, name: str | None) -> S3Fetcher:
    """A copy that signs with those keys, or raises at its first request if they are not at hand."""
    if name is None:
        return fetcher
    state, other = fetcher.__getstate__(), object.__new__(type(fetcher))
    other.__setstate__(state | {"settings": state["settings"] | {"keys": name, "anonymous": False}})
    return other


def _explicit_credentials(
    access_key: str | None, secret_key: str | None, token: str | None
) -> Credentials | None:
    for part in access_key, secret_key, token:
        check_optional("a key or a token", part, str, "a str")
    if access_key and secret_key:
        return Credentials(*cleaned(access_key, secret_key, token))
    if access_key or secret_key or token:
        raise InvalidArgumentError("pass both aws_access_key_id and aws_secret_access_key")
    return None


def _addressing_style(style: Any) -> str | None:
    if (chosen := str(style or "").strip().lower()) not in {"", "auto", "path", "virtual"}:
        raise InvalidArgumentError("addressing_style must be 'auto', 'path' or 'virtual'")
    return chosen or None


def _namespace(name: Any) -> str | None:
    if name is None or (isinstance(name, str) and name and name.isprintable()):
        return name
    raise InvalidArgumentError(f"cache_namespace must be a name, such as the tenant's: {name!r}")


_default_fetchers: LRUCache[S3Fetcher] = LRUCache(4)


def default_fetcher() -> S3Fetcher:
    return _default_fetchers.get(environment_digest(), S3Fetcher)


def download_file(remote: AnyPath, local: AnyPath, timeout: float = DEFAULT_TIMEOUT) -> None:
    """`S3Fetcher().download_file`, in the form of mosaicml-streaming's download function."""
    fetcher = default_fetcher() if is_s3(check_path("remote", remote)) else local_files
    fetcher.download_file(remote, local, timeout_in_force(timeout))


download_file.__module__ = "safeclient"


def _name_of(keys: Credentials) -> str:
    return keys.access_key if keys.source == _WITHHELD else given_secrets.name_of(keys[:3])


def _packed_keys(settings: Settings, is_asked_for: bool) -> Any:
    """A pickle's field for the keys. It loads as the keys, or as their name."""
    keys = settings.keys
    if not keys:
        return None
    name = _name_of(keys)
    found: tuple[str | None, ...] | str = tuple(keys[:3])
    if keys.source == _WITHHELD:
        found = given_secrets.at_hand(name, settings.endpoint_url) or name
    return found if is_asked_for else JobOnly(found, name)


def _unpacked_keys(field: Any, server: str | None) -> Credentials | None:
    found = unwrapped(field)
    if not isinstance(found, str):
        return Credentials(*found) if found else None
    if keys := given_secrets.at_hand(found, server):
        return Credentials(*keys)
    # Not None, which would mean this machine's credentials, to the cache as well as to a request.
    return Credentials(found, "", source=_WITHHELD)


def _endpoint_for(settings: Settings) -> Endpoint:
    if settings.keys and settings.keys.source == _WITHHELD:
        return _EndpointWithoutKeys(settings)
    if settings.keys:
        given_secrets.remember(settings.keys[:3], settings.endpoint_url)
    elif Environment.of(settings.environment).has_lost_keys:
        return _EndpointWithoutKeys(settings)
    return shared_endpoint(settings, environment_digest())


class _EndpointWithoutKeys(Endpoint):
    """Looks for its keys again at each request, and raises until they are at hand."""

    def credentials(self, deadline: Deadline) -> Credentials | None:
        self._find_keys()
        return super().credentials(deadline)

    def client(self, *arguments: Any, **named: Any) -> Any:
        self._find_keys()
        return super().client(*arguments, **named)

    def _find_keys(self) -> None:
        settings = self.settings
        if settings.keys and settings.keys.source == _WITHHELD:
            keys = given_secrets.required(settings.keys.access_key, settings.endpoint_url)
            self.settings = dataclasses.replace(settings, keys=Credentials(*keys))
        elif not (settings.keys or settings.profile or settings.anonymous):
            self._environment.check_keys()
