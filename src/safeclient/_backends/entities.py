"""Text that a pattern has cut out of an XML reply."""

import html
import re


def unescape(text: str) -> str:
    """`html.unescape`, which by itself raises ValueError for a number of thousands of digits."""
    return html.unescape(re.sub(r"&#[0-9]{20,};?", "\ufffd", text))
