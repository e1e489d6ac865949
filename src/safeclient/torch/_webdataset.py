"""`s3://` shards for webdataset."""

from safeclient._fetcher.s3 import S3Fetcher
from safeclient._fetcher.webdataset_scheme import Handler
from safeclient._util.arguments import wrong_type


def install_webdataset(fetcher: S3Fetcher | None = None) -> None:
    """Make webdataset read `s3://` shards through `fetcher`, here and in workers started later.

    Shards are streamed, or kept in the fetcher's cache if it has one.
    """
    import webdataset  # noqa: F401  # optional, even where torch is installed

    if fetcher and not hasattr(fetcher, "open"):
        raise wrong_type("fetcher", "an S3Fetcher", fetcher)
    chosen = fetcher or S3Fetcher()
    Handler(lambda: chosen).install()


install_webdataset.__module__ = "safeclient.torch"
