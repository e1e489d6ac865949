"""Output without secrets. Servers echo requests in their errors, and libraries repeat those."""

import contextlib
import os
import re
import urllib.parse

from safeclient._util.text import printable

_SECRET_NAME = re.compile(r"KEY|SECRET|TOKEN|PASSWORD|SAS|CONNECTION_STRING", re.IGNORECASE)
_SECRET_PART = re.compile(r"(?:AccountKey=|sig=|://[^/:@]*:(?=[^@]*@))([^;&@]+)")
_IN_A_REQUEST = re.compile(
    r"(Bearer |SharedKey |Credential=|Signature=|\bsig=|security-token[:=] ?)[^\s&,'\"<]+",
    re.IGNORECASE,
)
_SHORTEST = 4


class Redactor:
    def __init__(self):
        self._known = set()
        for name, value in os.environ.items():
            self._known.update(_SECRET_PART.findall(value))
            if _SECRET_NAME.search(name):
                self._known.add(value)

    def add(self, secrets):
        self._known.update(filter(None, secrets))

    def redact(self, text):
        spellings = {
            spelling
            for secret in self._known
            for spelling in (secret, urllib.parse.quote(secret, ""), urllib.parse.unquote(secret))
            if len(spelling) >= _SHORTEST
        }
        for secret in sorted(spellings, key=len, reverse=True):
            text = text.replace(secret, "...")
        return _IN_A_REQUEST.sub(r"\1...", text)

    def print(self, text):
        with contextlib.suppress(OSError):  # a closed terminal must not stop the removal
            print(printable(self.redact(text))[:600], flush=True)
