"""An `http://` or `https://` URL, in the form that a request needs. Its query may be a secret."""

import base64
import re
import urllib.parse
from typing import NamedTuple

from safeclient._errors import InvalidArgumentError
from safeclient._http.connect import encoded
from safeclient._util.text import without_secrets

DEFAULT_PORTS = {"http": 80, "https": 443}
_KEPT_AS_TYPED = "%/?:@!$&'()*+,;=[]"
_LONGEST_URL = 64 * 1024
_is_host = re.compile(r"[\w.-]+|[\da-f:.]+", re.ASCII).fullmatch


class HttpUrl(NamedTuple):
    origin: str  # such as https://host:8443
    path: str  # quoted
    query: str = ""

    def __repr__(self) -> str:
        return f"{self.origin}{self.path}" + ("?..." if self.query else "")

    def below(self, path: str, query: str = "") -> "HttpUrl":
        return HttpUrl(self.origin, self.path.rstrip("/") + path, query)

    def follow(self, location: str) -> "HttpUrl":
        """A header's value, which may be relative."""
        text = urllib.parse.quote(location.strip(), _KEPT_AS_TYPED + "#", "latin-1")
        return parse_http_url(text, self.origin + self.path)


def parse_http_url(text: str, relative_to: str = "") -> HttpUrl:
    """Without its fragment, its user and its password."""
    try:
        text.encode()  # refuses half a surrogate pair, in the password too
        whole = urllib.parse.urljoin(relative_to, text) if relative_to else text.strip()
        parts = urllib.parse.urlsplit(whole)
        host, port = encoded(parts.hostname or "").decode(), parts.port
        path, query = (urllib.parse.quote(each, _KEPT_AS_TYPED) for each in parts[2:4])
        is_valid = parts.scheme in DEFAULT_PORTS and _is_host(host) and port != 0
        is_valid = is_valid and all(0 < len(label) < 64 for label in host.rstrip(".").split("."))
    except ValueError:
        is_valid = False
    if not is_valid or len(text) > _LONGEST_URL:
        raise InvalidArgumentError(
            f"{without_secrets(text)!r} must look like https://host/path, in at most 64 KiB"
        )
    place = f"[{host}]" if ":" in host else host
    if port and port != DEFAULT_PORTS[parts.scheme]:
        place += f":{port}"
    return HttpUrl(f"{parts.scheme}://{place}", path or "/", query)


def basic_authorization(text: str) -> str:
    """The header's value for a URL's user and password, or "" if it has none."""
    parts = urllib.parse.urlsplit(text.strip())
    if not (parts.username or parts.password):
        return ""
    pair = urllib.parse.unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
    return f"Basic {base64.b64encode(pair).decode()}"


def quote(text: str) -> str:
    """As one segment of a path, or one value of a query."""
    return urllib.parse.quote(text, safe="")


def query_of(values: dict[str, object]) -> str:
    """Leaves out what is None or empty."""
    return "&".join(f"{k}={quote(str(v))}" for k, v in values.items() if v not in (None, ""))
