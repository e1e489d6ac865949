"""`Fetcher`: an `S3Fetcher` that takes every store's URLs."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from safeclient._backends.base import Router
from safeclient._backends.s3.settings import Settings
from safeclient._backends.stores import Endpoints, Stores, variables_digest
from safeclient._boto.environment import environment_digest
from safeclient._cache.cache import Cache
from safeclient._errors import InvalidArgumentError
from safeclient._fetcher.base import AnyPath, BaseFetcher
from safeclient._fetcher.folders.tree import Tree
from safeclient._fetcher.s3 import S3Fetcher
from safeclient._util.arguments import check_flag, check_path, wrong_type
from safeclient._util.lru import LRUCache
from safeclient._util.variables import DEFAULT_TIMEOUT


class Fetcher(S3Fetcher):
    """Reads and writes S3, GCS, Azure and local files, and reads the web and the Hugging Face Hub.

    It has `S3Fetcher`'s arguments and methods, and is as safe to share, to fork and to pickle. The
    other stores are set up by their usual variables. `anonymous`, `timeout`, `cache`, `verify`,
    `cache_namespace` and the options for writing apply to all of them.

    With `ignore_signatures`, web URLs that differ only in their signature are one object to the
    cache. Pass True for the signatures of S3, GCS, Azure and CloudFront, or else the names of the
    query parameters to ignore.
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
        ignore_signatures: bool | Iterable[str] = False,
        content_type: str | None = None,
        storage_class: str | None = None,
        encryption: str | None = None,
        kms_key_id: str | None = None,
        tags: Mapping[str, str] | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        if not (verify is None or isinstance(verify, bool)):
            verify = check_path("verify", verify)
        self._endpoints, self._ignored = Endpoints.here(verify), _names(ignore_signatures)
        super().__init__(
            *(endpoint_url, profile, region, anonymous, requester_pays, timeout, cache, direct),
            verify=verify,
            aws_access_key_id=aws_access_key_id,
            aws_secret_access_key=aws_secret_access_key,
            aws_session_token=aws_session_token,
            pickle_keys=pickle_keys,
            addressing_style=addressing_style,
            cache_namespace=cache_namespace,
            content_type=content_type,
            storage_class=storage_class,
            encryption=encryption,
            kms_key_id=kms_key_id,
            tags=tags,
            metadata=metadata,
        )

    def _complete(self, given: Settings) -> Settings:
        self._s3_fault = ""
        try:
            return super()._complete(given)
        except InvalidArgumentError as error:
            if given.endpoint_url or given.profile or given.region or isinstance(given.verify, str):
                raise
            self._s3_fault = str(error)  # in the environment, so only S3's users are told
            return given

    def _router(self) -> Router:
        return Stores(self._s3, self._endpoints, self._ignored, self._s3_fault)

    def _settings_state(self) -> dict[str, Any]:
        own = {"endpoints": dataclasses.asdict(self._endpoints), "ignore_signatures": self._ignored}
        return super()._settings_state() | own | {"s3_fault": self._s3_fault}

    def __setstate__(self, state: Any) -> None:
        self._endpoints, self._ignored = Endpoints(**state["endpoints"]), state["ignore_signatures"]
        self._s3_fault = state["s3_fault"]
        super().__setstate__(state)

    def __repr__(self) -> str:
        """Ranks that share a listing tell fetchers apart by this."""
        others = self._endpoints.gcs, self._endpoints.azure, self._endpoints.hub
        return f"<Fetcher for {', '.join(filter(None, [self._s3.name, *others]))}{self._account()}>"

    def _tree(self, name: str, place: AnyPath) -> Tree:
        return Tree(self, check_path(name, place))

    download_file = BaseFetcher.download_file


def _names(ignored: Any) -> bool | tuple[str, ...]:
    if not isinstance(ignored, Iterable) or getattr(ignored, "shape", None) == ():
        return check_flag("ignore_signatures", ignored)
    names = [ignored] if isinstance(ignored, str) else list(ignored)
    if not all(isinstance(name, str) for name in names):
        raise wrong_type("ignore_signatures", "True, or names in a URL's query", ignored)
    return tuple(sorted(filter(None, (name.strip().lower() for name in names))))


_defaults: LRUCache[Fetcher] = LRUCache(4)


def default_for_any_store() -> Fetcher:
    return _defaults.get((environment_digest(), variables_digest()), Fetcher)
