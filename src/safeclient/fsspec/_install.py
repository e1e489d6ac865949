"""Taking over fsspec's schemes."""

from collections.abc import Iterable

from safeclient._errors import InvalidArgumentError
from safeclient._fetcher import fsspec_schemes
from safeclient._fetcher.any_store import Fetcher
from safeclient._fetcher.s3 import S3Fetcher, endpoint_of
from safeclient._util.arguments import check_optional, wrong_type


def install(fetcher: S3Fetcher | None = None, protocols: str | Iterable[str] = "s3") -> None:
    """Make fsspec use `fetcher` for `s3://`, here and in every Python process started from here.

    `protocols` may also name "gs", "az", "https" and "hf". Each brings its other spellings. A later
    call adds its protocols, and its fetcher then serves them all.
    """
    chosen = check_optional("fetcher", fetcher, S3Fetcher, "a safeclient.Fetcher") or Fetcher()
    if not isinstance(protocols, Iterable):
        raise wrong_type("protocols", "names such as 's3'", protocols)
    names = protocols.split(",") if isinstance(protocols, str) else protocols
    earlier = fsspec_schemes.Schemes.current
    schemes = fsspec_schemes.checked([*names, *(earlier.schemes if earlier else ())], "protocols")
    if not isinstance(chosen, Fetcher) and set(schemes) - {"s3", "s3a"}:
        raise InvalidArgumentError("an S3Fetcher takes only s3://: pass a safeclient.Fetcher")
    fsspec_schemes.export(schemes, chosen, has_keys=bool(endpoint_of(chosen).settings.keys))
    fsspec_schemes.Schemes(lambda: chosen, schemes).install()


install.__module__ = "safeclient.fsspec"
