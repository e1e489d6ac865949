"""The Hugging Face Hub, for reading.

It answers for a small file itself. For a large one it gives the SHA-256 and redirects to a signed
URL. It limits how often it is asked, so further ranges go straight to that URL. A URL that
was asked for with a range may be signed for that range alone, so the Hub is asked for none.
"""

import base64
import json
import os
import re
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from safeclient._backends.base import Context, ObjectInfo, folder_info
from safeclient._backends.keys import check_key
from safeclient._backends.rest import MALFORMED, listed_size, pages
from safeclient._backends.web import WebBackend, WebUrl
from safeclient._concurrency.wait import Deadline, block_on
from safeclient._errors import CredentialsError, InvalidArgumentError, from_os_error
from safeclient._http.checksums import Checksum, first_usable
from safeclient._http.client import MOST_REDIRECTS, Answer, HttpClient, read_body, redirected
from safeclient._http.context import Retries
from safeclient._http.failures import NO_SUCH_BUCKET, InvalidResponse, RetryAction, StatusFailure
from safeclient._http.response import REDIRECTS, Headers
from safeclient._http.url import HttpUrl, quote
from safeclient._util.lru import LRUCache
from safeclient._util.text import without_secrets

ENDPOINT = "https://huggingface.co"
_FORM = "hf://owner/model/path or hf://datasets/owner/name@revision/path"
_URL = re.compile(
    r"\s*(?i:hf)://((?:(datasets|spaces|models)/|(?!(?:datasets|spaces|models|buckets)/))"
    r"(\w[\w.-]*/\w[\w.-]*)(?:@(refs/(?:convert/\w+|pr/\d+)|[\w.%+-]+))?)(?:/(.*))?",
    re.DOTALL | re.ASCII,
)
_ETAG_LENGTH = 40  # a Git hash's, which the cache has room for
_ADVICE = {
    "RepoNotFound": "the repository may not exist; if it is private, set HF_TOKEN",
    "GatedRepo": "accept its terms on the Hub, and set HF_TOKEN",
}


class HubUrl(NamedTuple):
    root: str  # up to the path, as it was written
    kind: str
    repository: str
    revision: str  # quoted
    path: str

    def __str__(self) -> str:
        return f"hf://{self.root}/{self.path}"


class HubBackend(WebBackend):
    kind = "the Hugging Face Hub"
    redirects_name_a_version = ranges_bring_checksums = True

    def __init__(self, http: HttpClient, endpoint: HttpUrl, token: str, namespace: str) -> None:
        super().__init__(http, namespace)
        self._endpoint, self.name = endpoint, str(endpoint).rstrip("/")
        self._authorization = token and f"Bearer {token}"
        self.credentials_source = "a token" if token else "none"
        # Not empty for a file that the endpoint has sent with no redirect, as a mirror does.
        self._sent_directly: LRUCache[list[bool]] = LRUCache(256)

    def parse(self, url: str, as_prefix: bool = False) -> HubUrl:
        if not (match := _URL.fullmatch(url)):
            raise InvalidArgumentError(
                f"{without_secrets(url)!r} names no repository: write {_FORM}"
            )
        root, kind, repository, revision, path = match.groups("")
        check_key(url, path, as_prefix, _FORM)
        revision = quote(urllib.parse.unquote(revision or "main"))
        return HubUrl(root, kind or "models", repository, revision, path)

    def cache_name(self, url: HubUrl) -> str:
        return "\0".join(["hf", self.name, self._namespace, *url[1:]])

    def identity(self, context: Context) -> str:
        return self._authorization

    def locate(self, url: HubUrl) -> WebUrl:
        repository = f"/{url.kind}/{url.repository}".removeprefix("/models")
        path = f"{repository}/resolve/{url.revision}/{urllib.parse.quote(url.path)}"
        return WebUrl(self._endpoint.below(path), self._authorization)

    async def ask(
        self, context: Context, url: WebUrl, headers: Headers, stall_timeout: float
    ) -> Answer:
        unranged = tuple(each for each in headers if each[0] != "range")
        if unranged == headers or (sent_directly := self._sent_directly.get(context.url, list)):
            return await super().ask(context, url, headers, stall_timeout)
        for _ in range(MOST_REDIRECTS):  # a renamed repository leads to another /resolve/
            response = await self._http.get(
                context, url.place, unranged + url.credentials, stall_timeout
            )
            if response.status == 200:
                response.close()
                sent_directly[:] = [True]
                break
            if response.status not in REDIRECTS or "location" not in response.headers:
                return Answer(response, url.place, response.headers)
            response.close()
            origin, target = url.place.origin, redirected(url.place, response.headers["location"])
            if target.origin not in {origin, origin.replace("http:", "https:", 1)}:
                answer = await self._http.follow(context, target, headers, stall_timeout)
                return answer._replace(first_party=response.headers)
            url = url._replace(place=target)
            if "/resolve/" not in target.path:  # the Hub's own cache of small files
                break
        return await super().ask(context, url, headers, stall_timeout)

    def etag_in(self, answer: Answer) -> str:
        return f'"{found[:_ETAG_LENGTH]}"' if (found := _hash_in(answer)) else ""

    def checksum_in(self, answer: Answer) -> Checksum | None:
        is_linked = "x-linked-etag" in answer.first_party
        if not (is_linked and re.fullmatch(r"[0-9a-f]{64}", found := _hash_in(answer))):
            return None
        return first_usable({"sha256": base64.b64encode(bytes.fromhex(found)).decode()})

    def failure_in(self, status: int, headers: Mapping[str, str]) -> StatusFailure:
        code, message = headers.get("x-error-code", ""), headers.get("x-error-message", "")
        action = RetryAction.NONE if status == 401 else None
        # Without a token, a missing repository looks like a private one, and has no code.
        advice = _ADVICE.get("RepoNotFound" if status == 401 and not code else code, "")
        failure = StatusFailure(status, headers, code, message, action, advice)
        if code in {"RepoNotFound", "RevisionNotFound"} and status == 404:
            failure.code = NO_SUCH_BUCKET
        if status == 429 and (reset := re.search(r";\s*t=(\d{1,6})", headers.get("ratelimit", ""))):
            failure.retry_after = failure.retry_after or int(reset[1])
        return failure

    def list(
        self,
        new_context: Callable[[], Context],
        recursive: bool = True,
        page_size: int | None = None,
    ) -> Iterator[ObjectInfo]:
        prefix: HubUrl = (context := new_context()).url
        folder = urllib.parse.quote(prefix.path.rpartition("/")[0])
        path = f"/api/{prefix.kind}/{prefix.repository}/tree/{prefix.revision}/{folder}"
        first = self._endpoint.below(path.rstrip("/"), f"recursive={str(recursive).lower()}")

        def fetch(url: HttpUrl | None) -> Any:
            retries = Retries(page := new_context(), context.timeout / 3)
            asking = retries.run(lambda: self._page(page, url or first, retries.stall_timeout))
            return block_on(asking)

        found: Iterator[ObjectInfo] = (
            info
            for info in pages(fetch, context)
            if info.url.startswith(str(prefix)) and not (recursive and info.url.endswith("/"))
        )
        yield from sorted(found, key=lambda info: info.url)  # the Hub gives its folders first

    async def _page(self, context: Context, url: HttpUrl, stall_timeout: float) -> Any:
        located = WebUrl(url, self._authorization)
        context.secrets = located.secrets
        response, url, _ = await self.ask(context, located, (), stall_timeout)
        if response.status != 200:
            response.close()
            if response.headers.get("x-error-code") == "EntryNotFound":
                return [], None
            raise self.failure_in(response.status, response.headers)
        body = await read_body(response, Deadline(stall_timeout))
        try:
            found = [_listed(context.url, entry) for entry in json.loads(body)]
            link = re.search(r'<([^>]*)>;\s*rel="?next', response.headers.get("link", ""))
            # Our own origin, so that no reply can send the token elsewhere.
            return found, link and url.follow(link[1])._replace(origin=self._endpoint.origin)
        except MALFORMED:
            raise InvalidResponse("it is no list of files") from None


def token_in(variables: Mapping[str, str]) -> str:
    """As huggingface_hub finds it, or "" for none."""
    token = variables.get("HF_TOKEN") or variables.get("HUGGING_FACE_HUB_TOKEN") or ""
    if not token.strip():
        caches = variables.get("XDG_CACHE_HOME", "~/.cache")
        home = variables.get("HF_HOME") or f"{caches}/huggingface"
        path = variables.get("HF_TOKEN_PATH") or f"{home}/token"
        path = os.path.expandvars(os.path.expanduser(path))
        try:
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                token = file.read()
        except (FileNotFoundError, NotADirectoryError):
            return ""
        except OSError as error:
            raise from_os_error(error, f"cannot read the Hub's token in {path!r}") from None
    if not re.fullmatch(r"[!-~]*", token.strip()):
        raise CredentialsError("the Hub's token must be one word of ASCII: copy it again")
    return token.strip()


def _hash_in(answer: Answer) -> str:
    """Of the file's content, so that a weak ETag is as good as any."""
    etag = answer.first_party.get("x-linked-etag") or answer.response.headers.get("etag", "")
    return etag.strip().removeprefix("W/").strip('"')


def _listed(prefix: HubUrl, entry: dict[str, Any]) -> ObjectInfo:
    url = str(prefix._replace(path=entry["path"]))
    if entry["type"] == "directory":
        return folder_info(f"{url}/")
    etag = (entry.get("lfs") or entry).get("oid", "").strip()[:_ETAG_LENGTH]
    return ObjectInfo(url, listed_size(entry["size"]), etag, None)
