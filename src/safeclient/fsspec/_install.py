"""Taking over fsspec's schemes."""

from collections.abc import Callable, Iterable

from safeclient._errors import InvalidArgumentError
from safeclient._fetcher.any_store import Fetcher
from safeclient._fetcher.s3 import S3Fetcher
from safeclient._installers.fsspec_schemes import Schemes, checked, default_fetcher, export
from safeclient._util.arguments import check_optional, wrong_type


def install(fetcher: S3Fetcher | None = None, protocols: str | Iterable[str] = "s3") -> None:
    """Make fsspec use `fetcher` for `s3://`, here and in every Python process started from here.

    `protocols` may also name "gs", "az", "https" and "hf". Each includes its aliases, such as
    "gcs". A later call adds more protocols, and if it gives a fetcher, all of them use that one.
    With no fetcher, each filesystem takes its settings from the environment when it is made.
    """
    check_optional("fetcher", fetcher, S3Fetcher, "a safeclient.Fetcher")
    if not isinstance(protocols, Iterable):
        raise wrong_type("protocols", "names such as 's3'", protocols)
    names = protocols.split(",") if isinstance(protocols, str) else protocols
    earlier = Schemes.current or Schemes(default_fetcher, ())
    schemes = checked([*names, *earlier.schemes], "protocols")
    get_fetcher: Callable[[], S3Fetcher] = (lambda: fetcher) if fetcher else earlier.get_fetcher
    chosen = None if get_fetcher is default_fetcher else get_fetcher()
    if chosen and not isinstance(chosen, Fetcher) and set(schemes) - {"s3", "s3a"}:
        raise InvalidArgumentError("an S3Fetcher takes only s3://: pass a safeclient.Fetcher")
    export(schemes, chosen)
    Schemes(get_fetcher, schemes).install()


install.__module__ = "safeclient.fsspec"
