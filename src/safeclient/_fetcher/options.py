"""What can be said of an object that is being written, as users give it."""

import re
from collections.abc import Mapping
from typing import Any, TypedDict

from safeclient._backends.base import WriteOptions
from safeclient._errors import InvalidArgumentError
from safeclient._util.arguments import check_flag, check_optional, wrong_type

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_ENCRYPTIONS = {name.lower(): name for name in ["AES256", "aws:kms", "aws:kms:dsse", "aws:fsx"]}


class ObjectOptions(TypedDict, total=False):
    content_type: str | None
    storage_class: str | None
    encryption: str | None
    kms_key_id: str | None
    tags: Mapping[str, str] | None
    metadata: Mapping[str, str] | None


def combined(
    defaults: WriteOptions, given: Mapping[str, Any], overwrite: Any = True
) -> WriteOptions:
    """What is given wins. Tags and metadata are added to the defaults."""
    if unknown := sorted(given.keys() - ObjectOptions.__optional_keys__):
        known = ", ".join(ObjectOptions.__annotations__)
        raise InvalidArgumentError(f"there is no option {unknown[0]!r}; there are {known}")
    texts = {name: _header_value(name, given.get(name)) for name in WriteOptions._fields[1:5]}
    encryption, key = _encryption(texts["encryption"], texts["kms_key_id"], defaults)
    metadata = {
        _header_name(name): _header_value(f"the metadata {name!r}", value)
        for name, value in _pairs("metadata", given.get("metadata")).items()
    }
    return WriteOptions(
        check_flag("overwrite", overwrite),
        texts["content_type"] or defaults.content_type,
        texts["storage_class"].upper() or defaults.storage_class,
        encryption,
        key,
        (defaults.tags or {}) | _pairs("tags", given.get("tags")) or None,
        (defaults.metadata or {}) | metadata or None,
    )


def _encryption(kind: str, key: str, defaults: WriteOptions) -> tuple[str | None, str | None]:
    if kind and kind.lower() not in _ENCRYPTIONS:
        known = ", ".join(_ENCRYPTIONS.values())
        raise InvalidArgumentError(f"encryption must be one of {known}")
    chosen = _ENCRYPTIONS.get(kind.lower(), defaults.encryption)
    if chosen and chosen.startswith("aws:kms"):
        return chosen, key or defaults.kms_key_id
    if key and kind:
        raise InvalidArgumentError(f"kms_key_id needs encryption='aws:kms', not {chosen!r}")
    return ("aws:kms", key) if key else (chosen, None)


def _pairs(name: str, pairs: Any) -> dict[str, str]:
    check_optional(name, pairs, Mapping, "a dict of strings")
    for each in (*pairs, *pairs.values()) if pairs else ():
        if not isinstance(each, str):
            raise wrong_type(f"each name and value in {name}", "a str", each)
        if each != each.encode(errors="replace").decode():
            raise InvalidArgumentError(f"{each!r} in {name} is not valid Unicode")
    return dict(pairs or {})


def _header_name(name: str) -> str:
    if not _HEADER_NAME.fullmatch(name):
        raise InvalidArgumentError(
            f"a name in metadata may have letters, digits, - and _: {name!r}"
        )
    return name.lower()


def _header_value(name: str, value: Any) -> str:
    text: str = (check_optional(name, value, str, "a str") or "").strip()
    if not (text.isascii() and text.isprintable()):
        raise InvalidArgumentError(f"{name} travels as a header, so it must be one line of ASCII")
    return text
