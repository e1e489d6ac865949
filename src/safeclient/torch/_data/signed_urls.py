"""A dataset's list of URLs, whose passwords and signatures stay out of stored pickles."""

import operator
from typing import Any

from safeclient._job.pickling import JobOnly
from safeclient._job.signed_urls import as_stored, has_secret
from safeclient._shared_list.shared_list import SharedList


def for_pickle(urls: SharedList[str]) -> JobOnly[Any]:
    return JobOnly(urls, _WithoutSecrets(urls))


class _WithoutSecrets:
    """Loads as a list. Only a pickle that may be stored pays for reading every URL."""

    def __init__(self, urls: SharedList[str]) -> None:
        self._urls = urls

    def __reduce__(self) -> tuple[Any, ...]:
        urls = self._urls
        if any(map(has_secret, urls)):
            urls = SharedList(map(as_stored, urls))
        return operator.getitem, ((urls,), 0)
