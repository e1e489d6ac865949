"""The text of the job's source lines, without the credentials that may be written in them."""

import linecache
import os
from collections.abc import Iterable

from safeclient.probe._collect.redact import redact_source


def source_texts(sources: Iterable[str | None]) -> dict[str, str]:
    """By `file:line`, for those that can be read."""
    texts = {}
    for source in filter(None, sources):
        path, _, number = source.rpartition(":")
        readable = os.path.isfile(path) and number.isdigit()
        if readable and (text := linecache.getline(path, int(number)).strip()):
            texts[source] = redact_source(text)
    return texts
