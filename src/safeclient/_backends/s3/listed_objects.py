"""The objects of a listing's page, read at a small part of the CPU that botocore spends on them."""

import contextlib
import datetime
import re
import sys
import urllib.parse
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

from safeclient._backends.base import ObjectInfo
from safeclient._backends.s3.url import S3Url

_COLUMNS = "safeclient columns"
_OPEN, _CLOSE = "<Contents>", "</Contents>"
_QUOTE = '(?:&quot;|&#34;|"|)'
_FIELDS = [
    re.compile(pattern).findall
    for pattern in (
        "<Key>([^<]*)</Key>",
        "<Size>([0-9]+)</Size>",
        f'<ETag>{_QUOTE}([^<&"]*){_QUOTE}</ETag>',
        "<LastModified>([-0-9]{10}T[:0-9]{8}[.0-9]*)Z</LastModified>",
    )
]
_storage_classes_in = re.compile(r"<StorageClass>(\w*)</StorageClass>").findall


def parse_contents(
    response_dict: dict[str, Any], customized_response_dict: dict[str, Any], **_: Any
) -> None:
    """A `before-parse` handler. botocore reads the rest of the page, and all of an unusual one."""
    if response_dict["status_code"] != 200:
        return
    with contextlib.suppress(ElementTree.ParseError, ValueError):
        page = response_dict["body"].decode()
        start, end = page.index(_OPEN), page.rindex(_CLOSE) + len(_CLOSE)
        contents = page[start:end]
        count = contents.count(_CLOSE + _OPEN) + 1
        keys, sizes, etags, times = columns = [find(contents) for find in _FIELDS]
        if (
            "<!" in page
            or "\r" in contents
            or "<Contents" in page[:start] + page[end:]
            or {contents.count(_OPEN), *map(len, columns)} != {count}
        ):
            return
        classes, nothing = _storage_classes_in(contents), [None] * count
        customized_response_dict[_COLUMNS] = (
            [_unescaped(key) if "&" in key else key for key in keys],
            list(map(int, sizes)),
            etags,
            [datetime.datetime.fromisoformat(each + "+00:00") for each in times],
            nothing,  # a listing tells neither content types nor metadata
            nothing,
            list(map(sys.intern, classes)) if len(classes) == count else nothing,
        )
        response_dict["body"] = (page[:start] + page[end:]).encode()


def is_well_formed(page: dict[str, Any]) -> bool:
    """botocore leaves out an element that is missing, and makes a list of one that is repeated."""
    kinds = {
        (type(entry.get("Key")), type(entry.get("Size")), type(entry.get("ETag", "")))
        for entry in page.get("Contents", ())
    }
    folders = {type(each.get("Prefix")) for each in page.get("CommonPrefixes", ())}
    return "IsTruncated" in page and kinds <= {(str, int, str)} and folders <= {str}


def objects_in(bucket: str, page: dict[str, Any]) -> Iterator[ObjectInfo]:
    root = str(S3Url(bucket, ""))
    if _COLUMNS not in page:
        return (_as_info(root, entry) for entry in page.get("Contents", ()))
    keys, *others = page[_COLUMNS]
    if page.get("EncodingType") == "url":
        keys = [urllib.parse.unquote_plus(k) if "%" in k or "+" in k else k for k in keys]
    return map(ObjectInfo, map(root.__add__, keys), *others)


def _as_info(root: str, entry: dict[str, Any]) -> ObjectInfo:
    etag = entry.get("ETag", "").strip('"')
    url, modified = root + entry["Key"], entry.get("LastModified")
    return ObjectInfo(url, entry["Size"], etag, modified, storage_class=entry.get("StorageClass"))


def _unescaped(text: str) -> str:
    return ElementTree.fromstring(f"<Key>{text}</Key>").text or ""
