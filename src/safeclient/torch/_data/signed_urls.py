"""Keeps the passwords and signatures in a dataset's web URLs out of stored pickles."""

import operator
import re
from typing import Any

from safeclient._errors import CredentialsError
from safeclient._os.pickling import JobOnly
from safeclient._shared_list.shared_list import SharedList

_LEFT_OUT = "#a-secret-was-left-out"
_PASSWORD = re.compile(r"(?<=://)[^/?#]*@")
_SIGNED = re.compile(
    r"[?&](x-amz-|x-goog-|access_|api_?)?(sig|signature|token|key)=", re.IGNORECASE
)
_is_web = re.compile(r"\s*https?://", re.IGNORECASE).match


def for_pickle(urls: SharedList[str]) -> JobOnly[Any]:
    return JobOnly(urls, _WithoutSecrets(urls))


def check_is_whole(url: str) -> None:
    if url.endswith(_LEFT_OUT):
        raise CredentialsError(
            "This dataset comes from a pickle, which leaves out the password or signature of "
            f"{url.removesuffix(_LEFT_OUT)!r}. Make the dataset again. To have every pickle hold "
            "its whole URLs, as Ray and Dask need, give it fetcher=Fetcher(pickle_keys=True)."
        )


class _WithoutSecrets:
    """Loads as a list. Only a pickle that may be stored pays for reading every URL."""

    def __init__(self, urls: SharedList[str]) -> None:
        self._urls = urls

    def __reduce__(self) -> tuple[Any, ...]:
        urls = self._urls
        if any(map(_has_secret, urls)):
            urls = SharedList(_without_secret(url) if _has_secret(url) else url for url in urls)
        return operator.getitem, ((urls,), 0)


def _has_secret(url: str) -> bool:
    return bool(_is_web(url) and (_PASSWORD.search(url.partition("?")[0]) or _SIGNED.search(url)))


def _without_secret(url: str) -> str:
    return _PASSWORD.sub("", url.partition("?")[0]) + _LEFT_OUT
