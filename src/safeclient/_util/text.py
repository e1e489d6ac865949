"""Other people's text, made safe to show."""

import re


def printable(text: str) -> str:
    """Escape line breaks, terminal controls and whatever else would not show as itself."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def without_secrets(text: str) -> str:
    """Mask the password and query of any URL, such as a presigned one passed by mistake."""
    text = re.sub(r"(?<=://)[^\s/]*\?[^\s/]*@\S*", "...", text)  # either may hold the other's sign
    return re.sub(r"(?:(?<=://)|^(?!\S*://))\S*@", "...@", re.sub(r"\?\S*", "?...", text))[:300]
