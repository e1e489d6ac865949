"""Google Cloud Storage, mostly through its JSON API. An object's generation serves as its ETag."""

import contextlib
import datetime
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from safeclient._auth.credentials import Credentials
from safeclient._auth.tokens import Tokens
from safeclient._backends.base import Context, ObjectInfo, Upload, WriteOptions, folder_info
from safeclient._backends.entities import unescape
from safeclient._backends.gcs import multipart, upload
from safeclient._backends.keys import check_key
from safeclient._backends.publishing import Refusal
from safeclient._backends.rest import (
    MALFORMED,
    WRITE_ID,
    Request,
    RestBackend,
    listed_size,
    pages,
    with_write_id,
)
from safeclient._concurrency.wait import block_on
from safeclient._errors import (
    AccessDeniedError,
    InvalidArgumentError,
    NoProgressError,
    NotFoundError,
    ObjectChangedError,
    SafeClientError,
    TransferError,
)
from safeclient._http.checksums import Checksum, first_usable
from safeclient._http.client import HttpClient, Reply
from safeclient._http.failures import NO_SUCH_BUCKET, RetryAction, StatusFailure
from safeclient._http.response import Headers, Response
from safeclient._http.source import UploadSource
from safeclient._http.url import HttpUrl, query_of, quote
from safeclient._util.text import without_secrets

ENDPOINT = "https://storage.googleapis.com"
_URL = re.compile(r"\s*(?i:gc?s)://([\w.-]{1,222})(?:/(.*))?", re.DOTALL | re.ASCII)
_CONDITIONS = {"if-match": "generation", "if-none-match": "ifGenerationNotMatch"}
_THROTTLED = {"rateLimitExceeded", "userRateLimitExceeded"}
_DAMAGED = {"BadDigest", "CrcMismatch"}
_AGAINST_POLICY = "orgPolicyConstraintFailed"  # or only the message names the policy
_LISTED = "kind,nextPageToken,prefixes,items(name,size,generation,updated)"
_COPIED = "cacheControl contentDisposition contentEncoding contentLanguage contentType"


class GcsUrl(NamedTuple):
    bucket: str
    key: str

    def __str__(self) -> str:
        return f"gs://{self.bucket}/{self.key}"

    @property
    def path(self) -> str:
        return f"/b/{self.bucket}/o/{quote(self.key)}"


class GcsBackend(RestBackend):
    kind, own_headers = "GCS", "x-goog-"

    def __init__(
        self, http: HttpClient, endpoint: HttpUrl, tokens: Tokens | None, namespace: str
    ) -> None:
        super().__init__(http, tokens)
        self._endpoint, self.name = endpoint, str(endpoint).rstrip("/")
        self._name_in_cache = f"gs\0{self.name}\0{namespace}"

    def parse(self, url: str, as_prefix: bool = False) -> GcsUrl:
        if not (match := _URL.fullmatch(url)):
            raise InvalidArgumentError(
                f"{without_secrets(url)!r} has no valid bucket name: write gs://bucket/key"
            )
        check_key(url, match[2] or "", as_prefix, "gs://bucket/key")
        return GcsUrl(match[1], match[2] or "")

    def cache_name(self, url: GcsUrl) -> str:
        return f"{self._name_in_cache}\0{url.bucket}\0{url.key}"

    def authorized(self, context: Context, request: Request, token: Credentials | None) -> Request:
        if not token:
            return request
        headers = (*request.headers, ("authorization", f"Bearer {token.token}"))
        if token.account_id:
            headers += (("x-goog-user-project", token.account_id),)
        return request._replace(headers=headers)

    def failure_in(self, reply: Reply) -> StatusFailure:
        code, message, action = "", "", None
        if reply.body.startswith(b"{"):
            with contextlib.suppress(*MALFORMED):
                error = json.loads(reply.body)["error"]
                message = str(error["message"])
                code = str(error["errors"][0]["reason"])
        elif b"<Error>" in reply.body:  # the XML API's
            text = reply.body.decode(errors="replace")
            fields = dict(re.findall(r"<(Code|Message|Details)>([^<]*)", text))
            code = fields.pop("Code", "")
            message = unescape(" ".join(fields.values()))
        elif b"<" not in reply.body:  # a download's errors are plain text
            message = reply.body.decode(errors="replace").strip()
        if reply.status == 404 and "bucket does not exist" in message:
            code = NO_SUCH_BUCKET
        elif code in _THROTTLED:
            action = RetryAction.SLOW_DOWN
        elif reply.status == 400 and (code in _DAMAGED or "match calculated" in message):
            action = RetryAction.A_FEW_TRIES
        elif code == "ExpiredToken":
            action = RetryAction.NEW_CREDENTIALS
        failure = StatusFailure(reply.status, reply.headers, code, message, action)
        if reply.status == 410:  # an upload or a copy is gone, never an object
            failure.error = TransferError
        elif reply.status == 412 and (code == _AGAINST_POLICY or "constraints/" in message):
            failure.error = AccessDeniedError
        return failure

    def refusal_in(self, error: SafeClientError) -> Refusal | None:
        is_taken = error.status in {409, 412} and isinstance(error, ObjectChangedError)
        return Refusal.TAKEN if is_taken else None

    def get_request(self, context: Context, headers: Headers) -> Request:
        conditions = {_CONDITIONS[name]: value for name, value in headers if name in _CONDITIONS}
        headers = tuple(each for each in headers if each[0] not in _CONDITIONS)
        query = query_of({"alt": "media", **conditions})
        url = self._endpoint.below(f"/download/storage/v1{context.url.path}", query)
        return Request("GET", url, headers)

    async def get(self, context: Context, headers: Headers, stall_timeout: float) -> Response:
        try:
            return await super().get(context, headers, stall_timeout)
        except StatusFailure as failure:
            if failure.status == 404 and "if-match" in dict(headers):
                why = "the object was replaced or deleted while it was being read"
                raise context.error(ObjectChangedError, why) from None
            raise

    def etag_in(self, headers: Mapping[str, str]) -> str:
        return headers.get("x-goog-generation", "").strip()

    def checksum_in(self, headers: Mapping[str, str]) -> Checksum | None:
        return first_usable(upload.hashes_in(headers))

    def list(
        self,
        new_context: Callable[[], Context],
        recursive: bool = True,
        page_size: int | None = None,
    ) -> Iterator[ObjectInfo]:
        level = {"delimiter": None if recursive else "/", "maxResults": page_size}
        return self._list(new_context, level)

    def list_after(self, new_context: Callable[[], Context], url: str) -> Iterator[ObjectInfo]:
        return self._list(new_context, {"startOffset": url.split("/", 3)[3]})

    def _list(
        self, new_context: Callable[[], Context], choice: Mapping[str, object]
    ) -> Iterator[ObjectInfo]:
        bucket, prefix = (context := new_context()).url
        query = {"prefix": prefix, "fields": _LISTED, **choice}

        def fetch(token: str | None) -> Any:
            url = self._api(f"/b/{bucket}/o", query | {"pageToken": token})
            request = Request("GET", url)
            return block_on(self.call(new_context(), request, lambda reply: _page(bucket, reply)))

        yield from pages(fetch, context)

    async def put(self, context: Context, source: UploadSource, options: WriteOptions) -> None:
        await upload.put(self, self._endpoint, context, source, options)

    def new_upload(self, new_context: Callable[[], Context], options: WriteOptions) -> Upload:
        kind = multipart.MultipartUpload if multipart.suits(options) else upload.ResumableUpload
        return kind(self, self._endpoint, new_context, options)

    def abort_uploads(self, new_context: Callable[[], Context]) -> None:
        multipart.abort_all(self, self._endpoint, new_context)

    async def copy(
        self, source: Context, new_context: Callable[[], Context], options: WriteOptions
    ) -> None:
        found, context = await self._resource(source), new_context()
        await self.refuse_if_taken(context, options)
        metadata = {k: v for k, v in found.get("metadata", {}).items() if k != WRITE_ID}
        options = with_write_id(options._replace(metadata=metadata | (options.metadata or {})))
        resource = {name: found[name] for name in _COPIED.split() if name in found}
        body = json.dumps(resource | upload.resource(context, options)).encode()
        query = upload.conditions(options) | {"sourceGeneration": found["generation"]}
        query["destinationKmsKeyName"] = options.kms_key_id

        async def rewrite() -> None:
            """A large object takes several requests, each of which has to get further."""
            path, token, copied = f"{source.url.path}/rewriteTo{context.url.path}", None, -1
            while True:
                url = self._api(path, query | {"rewriteToken": token})
                request = Request("POST", url, upload.JSON, UploadSource.of(body))
                token, count = await self.call(context, request, _rewrite_progress)
                if not token:
                    return
                if count > copied:
                    copied = count
                    context.deadline.renew()
                elif context.deadline.left() <= 0:
                    raise context.error(NoProgressError, "the server's copy stands still")

        try:
            await self.publish(context, options, rewrite)
        except NotFoundError:
            if (await self._resource(source.brief()))["generation"] == found["generation"]:
                raise
            raise source.error(ObjectChangedError, "it was replaced during the copy") from None

    async def describe(self, context: Context) -> ObjectInfo:
        def read(reply: Reply) -> ObjectInfo:
            found = upload.stored(reply)
            pairs = (found.get("metadata") or {}).items()
            metadata = {name: value for name, value in pairs if name != WRITE_ID}
            size, etag = listed_size(found.get("size", 0)), str(found["generation"])
            modified, kind = _time_of(found), found.get("contentType")
            return ObjectInfo(str(context.url), size, etag, modified, kind, metadata)

        context.may_be_missing = True
        return await self.call(context, Request("GET", self._api(context.url.path, {})), read)

    async def stored_metadata(self, context: Context) -> Mapping[str, str]:
        return dict((await self._resource(context)).get("metadata", {}))

    async def delete_one(self, context: Context) -> None:
        await self.call(context, Request("DELETE", self._api(context.url.path, {})), _is_empty)

    async def _resource(self, context: Context) -> dict[str, Any]:
        return await upload.look_up(self, self._endpoint, context)

    def _api(self, path: str, query: dict[str, object]) -> HttpUrl:
        return self._endpoint.below(f"/storage/v1{path}", query_of(query))


def _page(bucket: str, reply: Reply) -> tuple[list[ObjectInfo], str | None]:
    page = json.loads(reply.body)
    if page["kind"] != "storage#objects":
        raise ValueError
    found = [folder_info(f"gs://{bucket}/{name}") for name in page.get("prefixes") or ()]
    for item in page.get("items") or ():
        url, modified = f"gs://{bucket}/{item['name']}", _time_of(item)
        found.append(
            ObjectInfo(url, listed_size(item.get("size", 0)), str(item["generation"]), modified)
        )
    return sorted(found, key=lambda info: info.url), _token(page.get("nextPageToken") or "")


def _time_of(item: Mapping[str, Any]) -> datetime.datetime:
    # Python 3.10 reads neither the "Z" nor every length of a fraction.
    moment = re.sub(r"(?<=\.)\d+", lambda digits: f"{digits[0]:0<6.6}", item["updated"])
    return datetime.datetime.fromisoformat(moment.replace("Z", "+00:00"))


def _token(value: Any) -> str:
    """It is sent back in a URL, and JSON can hold text that UTF-8 cannot."""
    return str(value).encode().decode()


def _rewrite_progress(reply: Reply) -> tuple[str | None, int]:
    progress = json.loads(reply.body)
    token = None if progress["done"] else _token(progress["rewriteToken"])
    return token, int(progress.get("totalBytesRewritten", 0))


def _is_empty(reply: Reply) -> None:
    if reply.body.strip() not in {b"", b"null", b"{}"}:
        raise ValueError
