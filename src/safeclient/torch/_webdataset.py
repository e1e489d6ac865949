"""Shards from any store for webdataset."""

from safeclient._backends.stores import REMOTE_SCHEMES
from safeclient._fetcher.any_store import Fetcher
from safeclient._fetcher.s3 import S3Fetcher
from safeclient._installers.webdataset_scheme import Handler, HandlerAllowingChanges
from safeclient._util.arguments import check_flag, wrong_type

_WEBDATASETS_OWN = ("gs", "http", "https", "hf")  # through gsutil and curl


def install_webdataset(fetcher: S3Fetcher | None = None, *, allow_changes: bool = False) -> None:
    """Make webdataset use `fetcher` for its shards, here and in workers started later.

    A `Fetcher` reads every store, and an `S3Fetcher` only S3. The default reads S3 and Azure.
    Shards are streamed, or kept in the fetcher's cache if it has one. A shard that is written
    after the job has begun to read its series raises `ObjectChangedError`, unless `allow_changes`
    is set.
    """
    import webdataset  # noqa: F401  # optional, even where torch is installed

    if fetcher and not hasattr(fetcher, "open"):
        raise wrong_type("fetcher", "an S3Fetcher or a Fetcher", fetcher)
    schemes: tuple[str, ...] = REMOTE_SCHEMES if isinstance(fetcher, Fetcher) else ("s3", "s3a")
    if not fetcher:
        schemes = tuple(each for each in REMOTE_SCHEMES if each not in _WEBDATASETS_OWN)
    chosen = fetcher or Fetcher()
    kind = HandlerAllowingChanges if check_flag("allow_changes", allow_changes) else Handler
    kind(lambda: chosen, schemes).install()


install_webdataset.__module__ = "safeclient.torch"
