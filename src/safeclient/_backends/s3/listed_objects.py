"""Reading the objects of a listing's page, at a tenth of the CPU that botocore spends on them."""

import datetime
from typing import Any
from xml.etree import ElementTree

from safeclient._errors import suppress


def parse_contents(
    response_dict: dict[str, Any], customized_response_dict: dict[str, Any], **_: Any
) -> None:
    """A `before-parse` handler. botocore reads the rest of the page, and all of an unusual one."""
    if response_dict["status_code"] != 200:
        return
    with suppress(ElementTree.ParseError, KeyError, ValueError, TypeError, AttributeError):
        page = ElementTree.fromstring(response_dict["body"])
        namespace = page.tag[: page.tag.find("}") + 1]
        contents, key, size, etag, time = (
            namespace + name for name in ("Contents", "Key", "Size", "ETag", "LastModified")
        )
        objects = [
            {
                "Key": each.find(key).text or "",  # type: ignore[union-attr]
                "Size": int(each.findtext(size, "")),
                "ETag": each.findtext(etag, ""),
                "LastModified": _time(each.findtext(time, "")),
            }
            for each in page.findall(contents)
        ]
        page[:] = [each for each in page if each.tag != contents]
        response_dict["body"] = ElementTree.tostring(page)
        customized_response_dict["Contents"] = objects


def _time(text: str) -> datetime.datetime:
    return datetime.datetime.fromisoformat(text.replace("Z", "+00:00"))
