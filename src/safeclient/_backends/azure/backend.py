"""One Azure storage account, through the Blob API.

Its copy shows the destination before the bytes are there, so a copy goes through the client.
"""

import base64
import contextlib
import email.utils
import functools
import re
import time
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from xml.etree import ElementTree

from safeclient._auth.credentials import Credentials
from safeclient._auth.tokens import Tokens
from safeclient._backends.azure import signing, upload
from safeclient._backends.azure.account import Account
from safeclient._backends.azure.url import BlobUrl, parse_url
from safeclient._backends.base import (
    Context,
    ObjectInfo,
    RangeRequest,
    Upload,
    Version,
    WriteOptions,
    folder_info,
)
from safeclient._backends.entities import unescape
from safeclient._backends.publishing import Refusal
from safeclient._backends.rest import WRITE_ID, Request, RestBackend, listed_size, pages
from safeclient._concurrency.wait import block_on
from safeclient._errors import (
    AccessDeniedError,
    CredentialsError,
    NotFoundError,
    SafeClientError,
    TransferError,
)
from safeclient._http.checksums import Checksum, first_usable
from safeclient._http.client import HttpClient, Reply
from safeclient._http.failures import ARCHIVED, NO_SUCH_BUCKET, RetryAction, StatusFailure
from safeclient._http.response import Headers, Response
from safeclient._http.source import UploadSource
from safeclient._http.url import HttpUrl, parse_http_url, query_of

_VERSION = ("x-ms-version", "2021-12-02")
_BY_CODE = {
    "ServerBusy": RetryAction.SLOW_DOWN,
    "Md5Mismatch": RetryAction.A_FEW_TRIES,
    "AuthenticationFailed": RetryAction.NEW_CREDENTIALS,
    "InvalidAuthenticationInfo": RetryAction.NEW_CREDENTIALS,
}
_ADVICE = {
    "InvalidBlobOrBlock": "another tool may have left unfinished blocks of this blob, which "
    "storing an empty blob of that name removes"
}
_LARGEST_CLOCK_ERROR = 10 * 60  # the service allows 15 minutes
_FOLDER_MARK = "hdi_isfolder"  # in metadata, whose names a listing gives in their writer's case


class AzureBackend(RestBackend):
    kind, own_headers = "Azure", "x-ms-"
    can_copy = has_suffix_ranges = False

    def __init__(
        self,
        http: HttpClient,
        account: Account,
        tokens: Tokens | None,
        namespace: str,
        default_account: str,
    ) -> None:
        self._account, self._default_account = account, default_account
        self._endpoint, self._clock_offset = parse_http_url(account.endpoint), 0.0
        self.name = str(self._endpoint).rstrip("/")
        self._name_in_cache = f"az\0{self.name}\0{namespace}"
        self._abilities = upload.Abilities()
        self._key = _decoded(account.key)
        self._sas = "" if self._key else self._endpoint.follow(f"?{account.sas}").query
        needs_token = tokens and not (self._key or self._sas)
        if needs_token and not self.name.startswith("https:"):
            raise CredentialsError(
                f"a token is never sent to {self.name} unencrypted: use https://, a key, a SAS or "
                "anonymous=True"
            )
        super().__init__(http, tokens if needs_token else None)
        if self._key or self._sas:
            self.credentials_source = "the account's key" if self._key else "a SAS"

    def parse(self, url: str, as_prefix: bool = False) -> BlobUrl:
        return parse_url(url, as_prefix, self._default_account)

    def cache_name(self, url: BlobUrl) -> str:
        return f"{self._name_in_cache}\0{url.container}\0{url.key}"

    def identity(self, context: Context) -> str:
        return self._account.key or self._sas or super().identity(context)

    def authorized(self, context: Context, request: Request, token: Credentials | None) -> Request:
        method, url, headers, body = request
        headers += (_VERSION, ("x-ms-date", _date(int(time.time() + self._clock_offset))))
        if token:
            headers += (("authorization", f"Bearer {token.token}"),)
        elif self._key:
            unsigned = Request(method, url, headers, body)
            signature = signing.authorization(self._account.name, self._key, unsigned)
            headers += (("authorization", signature),)
        elif self._sas:
            url = url._replace(query=f"{url.query}&{self._sas}".lstrip("&"))
            context.secrets = (self._sas,)
        return Request(method, url, headers, body)

    def failure_in(self, reply: Reply) -> StatusFailure:
        # What follows a message's first line can echo the signature.
        fields = dict(re.findall(r"<(Code|Message)>([^<\n]*)", reply.body.decode(errors="replace")))
        code = reply.headers.get("x-ms-error-code") or fields.get("Code", "")
        message, action = unescape(fields.get("Message", "")[:1000]), _BY_CODE.get(code)
        failure = StatusFailure(
            reply.status, reply.headers, code, message, action, _ADVICE.get(code, "")
        )
        if code == "ContainerNotFound":
            failure.code = NO_SUCH_BUCKET
        elif code in {"BlobArchived", "BlobBeingRehydrated"}:
            failure.error, failure.code = AccessDeniedError, ARCHIVED
        elif code == "PublicAccessNotPermitted":  # a 409
            failure.error = AccessDeniedError
        elif code.startswith("Lease"):  # a 412, though the blob has not changed
            failure.error = TransferError
        elif code == "AuthenticationFailed" and self._key and failure.server_time:
            offset = failure.server_time - time.time()
            was_wrong = abs(offset - self._clock_offset) > _LARGEST_CLOCK_ERROR
            if was_wrong or abs(offset) > _LARGEST_CLOCK_ERROR:  # another thread may have set it
                failure.action, self._clock_offset = RetryAction.SET_CLOCK, offset
        return failure

    def get_request(self, context: Context, headers: Headers) -> Request:
        return Request("GET", self._blob(context), headers)

    def usual_reply(
        self, request: RangeRequest, status: int, headers: Mapping[str, str]
    ) -> tuple[Version | None, int] | None:
        is_marked = upload.METADATA + _FOLDER_MARK in headers
        return None if is_marked else super().usual_reply(request, status, headers)

    async def get(self, context: Context, headers: Headers, stall_timeout: float) -> Response:
        response = await super().get(context, headers, stall_timeout)
        if response.headers.get(upload.METADATA + _FOLDER_MARK, "").lower() == "true":
            response.close()
            raise context.error(NotFoundError, "it is a folder")
        return response

    def checksum_in(self, headers: Mapping[str, str]) -> Checksum | None:
        _, is_ranged, size = headers.get("content-range", "").rpartition("/")
        if md5 := headers.get("x-ms-blob-content-md5" if is_ranged else "content-md5"):
            return first_usable({"md5": md5})
        # With its size, since another tool may keep the metadata and change the bytes.
        stated, _, crc = headers.get(upload.METADATA + upload.CRC, "").partition(":")
        is_current = stated == (size or headers.get("content-length"))
        return first_usable({"crc32": crc}) if is_current else None

    def metadata_in(self, headers: Mapping[str, str]) -> dict[str, str]:
        found = _metadata(headers)
        return {name: found[name] for name in found.keys() - {WRITE_ID, upload.CRC}}

    def tags_of(self, context: Context, headers: Mapping[str, str]) -> dict[str, str]:
        """Reading them needs a right of its own."""
        if headers.get("x-ms-tag-count", "0") != "0":
            request = Request("GET", self._blob(context)._replace(query="comp=tags"))
            context.deadline.renew()
            with contextlib.suppress(AccessDeniedError):
                return block_on(self.call(context, request, _tags))
        return {}

    def list(
        self,
        new_context: Callable[[], Context],
        recursive: bool = True,
        page_size: int | None = None,
    ) -> Iterator[ObjectInfo]:
        prefix: BlobUrl = (context := new_context()).url
        query: dict[str, object] = {"restype": "container", "comp": "list", "include": "metadata"}
        query |= {"prefix": prefix.key, "delimiter": None if recursive else "/"}
        query["maxresults"] = page_size

        def fetch(marker: str | None) -> Any:
            url = self._endpoint.below(f"/{prefix.container}", query_of(query | {"marker": marker}))
            request = Request("GET", url)
            return block_on(self.call(new_context(), request, functools.partial(_page, prefix)))

        yield from pages(fetch, context)

    def lists_in_order(self, prefix: BlobUrl) -> bool:
        return False  # an account with a hierarchical namespace sorts "/" first

    async def put(self, context: Context, source: UploadSource, options: WriteOptions) -> None:
        await upload.put(self, self._blob(context), context, source, options)

    def new_upload(self, new_context: Callable[[], Context], options: WriteOptions) -> Upload:
        url = self._blob(new_context())
        return upload.BlockUpload(self, url, new_context, options, self._abilities)

    def refusal_in(self, error: SafeClientError) -> Refusal | None:
        if error.status in {409, 412} and error.code in {"BlobAlreadyExists", "ConditionNotMet"}:
            return Refusal.TAKEN
        return Refusal.DROPPED if error.code == "InvalidBlockList" else None

    async def stored_metadata(self, context: Context) -> Mapping[str, str]:
        url = self._blob(context)._replace(query="comp=metadata")
        return _metadata(await self.call(context, Request("GET", url), upload.own))

    async def delete_one(self, context: Context) -> None:
        await self.call(context, Request("DELETE", self._blob(context)), upload.own)

    def _blob(self, context: Context) -> HttpUrl:
        url = context.url
        return self._endpoint.below(f"/{url.container}/{urllib.parse.quote(url.key)}")


@functools.lru_cache(maxsize=1)
def _date(second: int) -> str:
    return email.utils.formatdate(second, usegmt=True)


def _decoded(key: str) -> bytes:
    with contextlib.suppress(ValueError):
        return base64.b64decode(key, validate=True)
    raise CredentialsError("the Azure account's key is not base64: copy it again")


def _metadata(headers: Mapping[str, str]) -> dict[str, str]:
    start = upload.METADATA
    return {k.removeprefix(start): v for k, v in headers.items() if k.startswith(start)}


def _tags(reply: Reply) -> dict[str, str]:
    tags = ElementTree.fromstring(reply.body).iterfind("TagSet/Tag")
    return {tag.findtext("Key", ""): tag.findtext("Value", "") for tag in tags}


def _is_folder(blob: ElementTree.Element) -> bool:
    pairs = ((each.tag.lower(), (each.text or "").lower()) for each in blob.iterfind("Metadata/*"))
    return (_FOLDER_MARK, "true") in pairs


def _page(prefix: BlobUrl, reply: Reply) -> tuple[list[ObjectInfo], str | None]:
    page: Any = ElementTree.fromstring(reply.body)
    found = []
    for entry in page.find("Blobs"):
        name = entry.find("Name")
        key = urllib.parse.unquote(name.text) if name.get("Encoded") == "true" else name.text
        url = f"{prefix.root}/{key}"
        if entry.tag == "BlobPrefix":
            found.append(folder_info(url))
        elif not _is_folder(entry):
            told = entry.find("Properties").findtext
            modified = email.utils.parsedate_to_datetime(told("Last-Modified"))
            etag = told("Etag").strip('"')
            found.append(ObjectInfo(url, listed_size(told("Content-Length")), etag, modified))
    return sorted(found, key=lambda info: info.url), page.findtext("NextMarker")
