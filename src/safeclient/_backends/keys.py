"""The checks that the keys of all object stores share."""

from safeclient._errors import InvalidArgumentError

_LONGEST_KEY = 1024


def check_key(text: str, key: str, as_prefix: bool, form: str) -> None:
    """`form` shows how such a URL is written. A prefix's key may be empty."""
    try:
        length = len(key.encode())
    except UnicodeEncodeError:
        raise InvalidArgumentError(f"the key of {text!r} is not valid Unicode") from None
    if length > _LONGEST_KEY:
        raise InvalidArgumentError(
            f"the key of {text[:80]!r}... has {length:,} bytes, and the limit is {_LONGEST_KEY:,}"
        )
    if not (key or as_prefix):
        raise InvalidArgumentError(f"{text!r} names a bucket but no key: write {form}")
