"""Keeps the passwords and signatures in a dataset's URLs out of stored pickles."""

import re
from typing import Any

from safeclient._errors import CredentialsError
from safeclient._job.pickling import JobOnly, include_other_pools

_LEFT_OUT = "#a-secret-was-left-out"
_USER_AND_PASSWORD = re.compile(r"(?<=://)[^/?#]*@")
# On the web a token may stand in the user's place. Elsewhere that is a user, bucket or container.
_has_password = re.compile(
    r"\s*(https?://|[a-z][a-z0-9+.-]*://[^/?#]*:)[^/?#]*@", re.IGNORECASE
).match
# In the names of these stores, "?" is a character like any other.
_may_have_query = re.compile(
    r"\s*(?!(s3a?|gs|gcs|az|azure|abfss?|hf|oci|file):)[a-z][a-z0-9+.-]*://", re.IGNORECASE
).match
_SIGNED = re.compile(
    r"[?&](x-amz-|x-goog-|access_|api_?)?(sig|signature|token|key)=", re.IGNORECASE
)


def has_secret(url: object) -> bool:
    if not isinstance(url, str):
        return False
    return bool(_has_password(url) or ("?" in url and _may_have_query(url) and _SIGNED.search(url)))


def as_stored(url: Any) -> Any:
    """Without its secret, and marked so that it is never requested. Any other value is kept."""
    if not has_secret(url):
        return url
    return _USER_AND_PASSWORD.sub("", url.partition("?")[0]) + _LEFT_OUT


def let_reach_workers(url: object) -> None:
    """Call it when a URL is given: a pool's pickler has to know the rule before it starts."""
    if has_secret(url):
        include_other_pools()


def for_pickle(url: Any) -> Any:
    """Read it back through `unwrapped`."""
    return JobOnly(url, as_stored(url)) if has_secret(url) else url


def check_is_whole(url: object) -> None:
    if isinstance(url, str) and url.endswith(_LEFT_OUT):
        raise CredentialsError(
            "This dataset comes from a pickle, which leaves out the password or signature of "
            f"{url.removesuffix(_LEFT_OUT)!r}. Make the dataset again. To have every pickle hold "
            "its whole URLs, as Ray and Dask need, give it fetcher=Fetcher(pickle_keys=True)."
        )
