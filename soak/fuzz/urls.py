"""URLs of every scheme, and redirects' locations. A URL means the same when parsed again."""

import re

from safeclient import InvalidArgumentError
from safeclient._backends.stores import shown
from safeclient._backends.web import WebUrl
from safeclient._fetcher.base import requests_of
from safeclient._http.url import parse_http_url
from soak.fuzz._wire import new_fetcher

_stores = requests_of(new_fetcher(ignore_signatures=True))
_BASE = parse_http_url("https://host.invalid/a/b?c")


def seeds():
    return b"""
    s3://bucket/a/key s3a://bucket/a%20b s3://arn:aws:s3:us-east-1:123:accesspoint/name/key
    gs://bucket/a/key gcs://bucket/key az://container/a/key azure://dummy/container/key
    abfss://container@account.dfs.core.windows.net/key
    azure://account.blob.core.windows.net/container/key
    https://user:word@host.invalid:8443/a/b?X-Amz-Signature=1&b=2#c http://[::1]:80/
    http://b\xc3\xbccher.invalid/\xc3\xbc hf://owner/name/a/file
    hf://datasets/owner/name@refs/pr/1/file hf://owner/name@a%2Fb/file
    file:///folder/a%20b file://localhost/file /folder/file
    """.split()


def check(data):
    text = data.decode(errors="surrogateescape")
    shown(text)
    try:
        _check_sendable(_BASE.follow(data.decode("latin-1")))
    except InvalidArgumentError:
        assert not re.fullmatch(r"/\w+", text, re.ASCII)
    return all([_parses(text, as_prefix) for as_prefix in (False, True)])  # noqa: C419


def _parses(text, as_prefix):
    try:
        backend = _stores.backend_for(text)
        url = backend.parse(text, as_prefix)
    except InvalidArgumentError:
        return False
    backend.cache_name(url)
    if isinstance(url, WebUrl):
        _check_sendable(url.place)
        assert re.fullmatch(r"[ -~]*", url.authorization)
    elif not isinstance(url, str):
        assert _stores.backend_for(str(url)).parse(str(url), as_prefix) == url
    return True


def _check_sendable(url):
    whole = f"{url.origin}{url.path}?{url.query}"
    assert re.fullmatch(r"[!-~]+", whole)
    assert parse_http_url(whole) == url
