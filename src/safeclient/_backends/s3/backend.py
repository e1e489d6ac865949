"""S3, and the servers that speak its protocol."""

import functools
import urllib.parse
from collections.abc import Callable, Iterator, Mapping, Sequence

from safeclient._backends.base import (
    Context,
    ObjectInfo,
    PreparedGet,
    RangeRequest,
    Upload,
    WriteOptions,
)
from safeclient._backends.http_ranges import EXPECTED, HttpBackend, first_headers
from safeclient._backends.s3 import direct, transport, upload, via_botocore
from safeclient._backends.s3.copy import copy, tags_of
from safeclient._backends.s3.delete import delete
from safeclient._backends.s3.endpoint import Endpoint
from safeclient._backends.s3.errors import ErrorResponse
from safeclient._backends.s3.listing import Listing
from safeclient._backends.s3.operations import credentials_for, route_for, send_authorized
from safeclient._backends.s3.providers import Feature
from safeclient._backends.s3.url import S3Url, parse_url
from safeclient._concurrency.wait import Deadline, block_on
from safeclient._errors import AccessDeniedError, SafeClientError
from safeclient._http.checksums import ALGORITHMS, Checksum, can_compute
from safeclient._http.client import redirected
from safeclient._http.failures import RetryAction
from safeclient._http.response import Headers, Response
from safeclient._http.source import UploadSource
from safeclient._http.url import parse_http_url

_MODE = "x-amz-checksum-mode"
_CHECKSUM_HEADERS = [(name, f"x-amz-checksum-{name}") for name in ALGORITHMS]


class S3Backend(HttpBackend):
    kind, own_headers = "S3", "x-amz-"
    ranges_bring_checksums = False

    def __init__(self, endpoint: Endpoint) -> None:
        settings = endpoint.settings
        self.endpoint, self.name = endpoint, settings.endpoint_url or "AWS S3"
        self._checksum_mode: Headers = ((_MODE, "ENABLED"),) if settings.checksums else ()
        # No endpoint has a "?" in it, so no namespace can give another endpoint's name.
        self._name_in_cache = "?".join(filter(None, [self.name, settings.cache_namespace]))

    parse = staticmethod(parse_url)  # type: ignore[assignment]

    def cache_name(self, url: S3Url) -> str:
        if version_id := url.version_id:  # beside the bucket, whose name has no "?"
            return f"{self._name_in_cache}\0{url.bucket}?{version_id}\0{url.key}"
        return f"{self._name_in_cache}\0{url.bucket}\0{url.key}"

    def identity(self, context: Context) -> str:
        credentials = credentials_for(self.endpoint, context)
        return credentials.identity if credentials else ""

    def prepared_get(self, context: Context, request: RangeRequest) -> PreparedGet | None:
        endpoint, url = self.endpoint, context.url
        route = None if url.version_id else endpoint.routes.get(url.bucket)
        if not (route and endpoint.has_answered and endpoint.has_credentials()):
            return None
        headers = self._checksum_mode + first_headers(request)
        keys = context.sent_with = credentials_for(endpoint, context)
        return route.address, direct.head_of_get(endpoint, url, route, headers, keys), headers

    async def get(self, context: Context, headers: Headers, stall_timeout: float) -> Response:
        try:
            return await self._get(context, headers, stall_timeout)
        except ErrorResponse as failure:
            if failure.status in {400, 501} and _MODE in str(failure):  # go on without it
                self._checksum_mode, failure.action = (), RetryAction.A_FEW_TRIES
            if not (location := failure.location) or not self.endpoint.settings.endpoint_url:
                raise
        # A gateway sends us to a signed URL, which takes no signature of ours.
        bucket, key = context.url
        asked = parse_http_url(self.name).below(f"/{bucket}/{urllib.parse.quote(key)}")
        url = redirected(asked, location)
        context.secrets += (url.query,)
        response = (await self.endpoint.http.follow(context, url, headers, stall_timeout)).response
        if response.status in EXPECTED:
            return response
        refusal = await transport.error_in(response, Deadline(stall_timeout), to_a_get=False)
        if response.status in {400, 401, 403}:  # the next try gets a new signature
            refusal.action, refusal.error = RetryAction.A_FEW_TRIES, AccessDeniedError
        raise refusal

    async def _get(self, context: Context, headers: Headers, stall_timeout: float) -> Response:
        endpoint = self.endpoint
        # A pinned request continues one that has brought the checksum already.
        if not (headers and headers[0][0] == "if-match"):
            headers = self._checksum_mode + headers
        if route := await route_for(endpoint, context):
            send = functools.partial(direct.get, endpoint, context, route, headers, stall_timeout)
            return await send_authorized(endpoint, context, send)
        return await send_authorized(
            endpoint, context, lambda _: via_botocore.get(endpoint, context, headers, stall_timeout)
        )

    def checksum_in(self, headers: Mapping[str, str]) -> Checksum | None:
        """None also for a checksum of the parts' checksums, which needs the upload's part sizes."""
        # Under a range, even one that covers the object, S3 leaves the "-N" off such a checksum.
        assumed = None if "content-range" in headers else "FULL_OBJECT"
        is_whole = headers.get("x-amz-checksum-type", assumed) == "FULL_OBJECT"
        if not (is_whole and self.endpoint.settings.checksums):
            return None
        for algorithm, name in _CHECKSUM_HEADERS:
            if (value := headers.get(name)) and "-" not in value and can_compute(algorithm):
                return Checksum(algorithm, value.strip())
        return None

    def metadata_in(self, headers: Mapping[str, str]) -> dict[str, str]:
        found = direct.metadata_in(headers)
        found.pop(upload.WRITE_ID, None)
        return found

    def tags_of(self, context: Context, headers: Mapping[str, str]) -> dict[str, str]:
        return block_on(tags_of(self.endpoint, context)) if "x-amz-tagging-count" in headers else {}

    def list(
        self,
        new_context: Callable[[], Context],
        recursive: bool = True,
        page_size: int | None = None,
    ) -> Iterator[ObjectInfo]:
        return Listing(self.endpoint, new_context).entries(recursive, page_size)

    def list_after(
        self, new_context: Callable[[], Context], url: str
    ) -> Iterator[ObjectInfo] | None:
        return Listing(self.endpoint, new_context).entries_after(url)

    async def put(self, context: Context, source: UploadSource, options: WriteOptions) -> None:
        await upload.put(self.endpoint, context, source, options)

    def new_upload(self, new_context: Callable[[], Context], options: WriteOptions) -> Upload:
        return upload.MultipartUpload(self.endpoint, new_context, options)

    async def check_create_only(self, context: Context, options: WriteOptions) -> None:
        parameters = upload.object_parameters(options)
        await upload.settle_encryption(self.endpoint, context, parameters)
        await upload.require_create_only(self.endpoint, context, parameters)

    def abort_uploads(self, new_context: Callable[[], Context]) -> None:
        upload.abort_all(self.endpoint, new_context)

    async def copy(
        self, source: Context, new_context: Callable[[], Context], options: WriteOptions
    ) -> None:
        await copy(self.endpoint, source, new_context, options)

    async def delete(self, contexts: Sequence[Context]) -> Sequence[SafeClientError]:
        return await delete(self.endpoint, contexts)

    def lists_in_order(self, prefix: S3Url) -> bool:
        return not self.endpoint.support(prefix.bucket).lacks(Feature.ORDER)

    def prepare_for_workers(self, prefix: S3Url) -> None:
        """Work out the bucket's route, so that forked workers need no boto3 client."""
        self.endpoint.route(prefix.bucket)
