"""The Hugging Face Hub, for reading.

It answers for a small file itself. For a large one it gives the SHA-256 and redirects to a signed
URL. It limits how often it is asked, so further ranges go straight to that URL. A URL that
was asked for with a range may be signed for that range alone, so the Hub is asked for none.
"""

import base64
import contextlib
import json
import re
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from safeclient._auth.hub_token import HubToken
from safeclient._backends.base import Context, ObjectInfo, RangeRequest, RangeResponse, folder_info
from safeclient._backends.keys import check_key
from safeclient._backends.rest import MALFORMED, listed_size, pages
from safeclient._backends.web import LONGEST_WINDOW, WebBackend, WebUrl, window_in
from safeclient._concurrency.wait import Deadline, block_on
from safeclient._errors import InvalidArgumentError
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
    r"""\s*(?i:hf)://(?P<root>
        (?: (?P<kind>model|dataset|space|kernel|bucket)s/+
          | (?!(?:model|dataset|space|kernel|bucket)s?/) )
        (?P<repository>
            [\w-][\w.-]*/\w[\w.-]*
          | (?!hf_)\w[\w.-]*(?=@)  # an old name with no owner, and no token in a user's place
        )
        (?:@(?P<revision>refs/(?:convert/[\w.-]+|pr/\d+)|[^/]+))?
    )(?:/(?P<path>.*))?""",
    re.DOTALL | re.VERBOSE,
)
_BUCKETS = "buckets"  # they have no revisions
_ETAG_LENGTH = 40  # a Git hash's, which the cache has room for
_ADVICE = {
    "RepoNotFound": "the repository may not exist; if it is private, {}",
    "GatedRepo": "accept its terms on the Hub, and {}",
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

    def __init__(
        self, http: HttpClient, endpoint: HttpUrl, token: HubToken, namespace: str
    ) -> None:
        super().__init__(http, namespace)
        self._endpoint, self.name = endpoint, str(endpoint).rstrip("/")
        self._token, self._first_authorization = token, token.authorization
        self.credentials_source = "a token" if token.authorization else "none"
        # Not empty for a file that the endpoint has sent with no redirect, as a mirror does.
        self._sent_directly: LRUCache[list[bool]] = LRUCache(256)

    def parse(self, url: str, as_prefix: bool = False) -> HubUrl:
        match = _URL.fullmatch(url)
        if not match or (match["kind"] == "bucket" and match["revision"]):
            raise InvalidArgumentError(
                f"{without_secrets(url)!r} names no repository: write {_FORM}"
            )
        root, kind, repository, revision, path = match.groups("")
        check_key(url, root, as_prefix, _FORM)
        check_key(url, path, as_prefix, _FORM)
        revision = "" if kind == "bucket" else quote(urllib.parse.unquote(revision or "main"))
        return HubUrl(root, f"{kind or 'model'}s", repository, revision, path)

    def cache_name(self, url: HubUrl) -> str:
        return "\0".join(["hf", self.name, self._namespace, *url[1:]])

    def identity(self, context: Context) -> str:
        return self._first_authorization  # a renewed token is the same user's

    def locate(self, url: HubUrl) -> WebUrl:
        repository = urllib.parse.quote(f"/{url.kind}/{url.repository}").removeprefix("/models")
        revision = url.revision and f"/{url.revision}"
        path = f"{repository}/resolve{revision}/{urllib.parse.quote(url.path)}"
        return WebUrl(self._endpoint.below(path), self._token.authorization)

    async def open_range(
        self, context: Context, request: RangeRequest, stall_timeout: float
    ) -> RangeResponse:
        with self._renewing_the_token():
            found = await super().open_range(context, request, stall_timeout)
        if context.url.kind == _BUCKETS:  # its hashes look like SHA-256, but are Xet's own
            return found._replace(version=found.version._replace(checksum=None))
        return found

    @contextlib.contextmanager
    def _renewing_the_token(self) -> Iterator[None]:
        """A request that was refused is tried again if the token's file has changed since."""
        sent = self._token.authorization
        try:
            yield
        except StatusFailure as failure:
            if failure.status in {401, 403} or failure.code == NO_SUCH_BUCKET:
                failure.action = RetryAction.NEW_CREDENTIALS
                failure.remedy = lambda: self._token.replace(sent)
            raise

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
        advice = advice.format(self._token.advice)
        failure = StatusFailure(status, headers, code, message, action, advice)
        if code in {"RepoNotFound", "RevisionNotFound"} and status == 404:
            failure.code = NO_SUCH_BUCKET
        failure.window_ends_in = window_in(status, headers)
        if status == 429 and 0 < failure.retry_after <= LONGEST_WINDOW:
            failure.window_ends_in = max(failure.window_ends_in, failure.retry_after)
        return failure

    def list(
        self,
        new_context: Callable[[], Context],
        recursive: bool = True,
        page_size: int | None = None,
    ) -> Iterator[ObjectInfo]:
        prefix: HubUrl = (context := new_context()).url
        folder = prefix.path.rpartition("/")[0]
        place = f"{prefix.revision}/{urllib.parse.quote(folder)}"
        if prefix.kind == _BUCKETS:
            place = quote(folder)
        path = f"/api/{prefix.kind}/{urllib.parse.quote(prefix.repository)}/tree/{place}"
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
        with self._renewing_the_token():
            located = WebUrl(url, self._token.authorization)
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


def _hash_in(answer: Answer) -> str:
    """Of the file's content, so that a weak ETag is as good as any."""
    etag = answer.first_party.get("x-linked-etag") or answer.response.headers.get("etag", "")
    return etag.strip().removeprefix("W/").strip('"')


def _listed(prefix: HubUrl, entry: dict[str, Any]) -> ObjectInfo:
    url = str(prefix._replace(path=entry["path"]))
    if entry["type"] == "directory":
        return folder_info(f"{url}/")
    name = (entry.get("lfs") or entry).get("oid", entry.get("xetHash", ""))  # a bucket has no oid
    etag = name.strip()[:_ETAG_LENGTH]
    return ObjectInfo(url, listed_size(entry["size"]), etag, None)
