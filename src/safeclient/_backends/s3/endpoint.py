"""What all fetchers with the same settings share: credentials, clients and what servers taught us.

Invariants:
- Routes, regions and the clock offset are plain values, replaced whole, and a forked child keeps
  them. Clients are per process and shared by its threads.
- botocore decides every route, so the direct path obeys the same settings as boto3.
- The clients open no connection: they hand each signed request to `outbox.send`.
"""

import base64
import contextlib
import datetime
import functools
import hashlib
import re
import threading
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import botocore
import botocore.auth
import botocore.config
import botocore.exceptions
import botocore.handlers

from safeclient._auth.credentials import Credentials
from safeclient._auth.shared import CLIENT_TIMEOUT
from safeclient._backends.s3 import providers
from safeclient._backends.s3.listed_objects import parse_contents
from safeclient._backends.s3.settings import Settings, check_ca_bundle
from safeclient._backends.s3.support import Support
from safeclient._backends.trust import trusted_by
from safeclient._boto.credentials import shared_credentials
from safeclient._boto.environment import Environment
from safeclient._boto.registry import SharedSession
from safeclient._concurrency.fork import ProcessLocal
from safeclient._concurrency.setup_lock import SetupLock
from safeclient._concurrency.wait import Deadline
from safeclient._errors import InvalidArgumentError
from safeclient._http.client import HttpClient
from safeclient._http.connection import Address
from safeclient._http.url import parse_http_url
from safeclient._util.lru import LRUCache

_ROUTE_PROBE = uuid.uuid4().hex  # the key of a request that is prepared and never sent


class Route(NamedTuple):
    address: Address
    host_header: str
    path_prefix: str
    region: str
    before_path: str  # these two are for a proxy, as in `Host`
    proxy_lines: str


class UploadStyle(NamedTuple):
    """What the user's settings ask for. `Support` has what the server does."""

    checksums: bool
    may_be_direct: bool


class _Unsent(Exception):
    """Carries a prepared request's URL, signature version and signing scope out of botocore."""


class _Outbox(threading.local):
    """Where the calling thread's requests go. `via_botocore` sets it around each call."""

    send: Callable[..., Any] | None = None


outbox = _Outbox()


class Endpoint:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._environment = Environment.of(settings.environment)
        self.shared_credentials = shared_credentials(settings.profile, self._environment)
        self.http = HttpClient(trusted_by(settings.verify))
        self.clock_offset = 0.0
        self.has_answered = False
        self.upload_style: UploadStyle | None = None  # known once there is a client
        self._supports: dict[str, Support] = {}
        self._regions: dict[str, str] = {}
        self.routes: dict[str, Route | None] = {}
        self._clients: ProcessLocal[LRUCache[Any]] = ProcessLocal(lambda: LRUCache(16))
        self._lock = ProcessLocal(SetupLock)  # a batch's threads all arrive at once

    def credentials(self, deadline: Deadline) -> Credentials | None:
        if self.settings.anonymous:
            return None
        if self.settings.keys:
            return self.settings.keys
        self.shared_credentials.note_region(self.settings.region)
        return self.shared_credentials.current(deadline)

    def has_credentials(self) -> bool:
        """Whether `credentials` returns at once."""
        settings = self.settings
        return bool(settings.anonymous or settings.keys or self.shared_credentials.are_at_hand())

    def route(self, bucket: str) -> Route | None:
        """Where the bucket's requests go, or None if botocore must build and sign them."""
        try:
            return self.routes[bucket]
        except KeyError:
            pass
        return self._lock.get().run(lambda: self._learn_route(bucket))

    def support(self, bucket: str) -> Support:
        """What the bucket's server is known to do. Does no I/O."""
        if not (found := self._supports.get(bucket)):
            provider = providers.by_address(self.settings.endpoint_url, bucket)
            found = self._supports.setdefault(bucket, Support(provider))
        return found

    def _learn_route(self, bucket: str) -> Route | None:
        with contextlib.suppress(KeyError):
            return self.routes[bucket]
        route = self.find_route(bucket) if self.settings.direct else None
        return self.routes.setdefault(bucket, route)

    def move(self, bucket: str, region: str | None) -> bool:
        """Follow a redirect, if it is to a valid region."""
        if not region or not re.fullmatch(r"[a-zA-Z0-9-]{1,63}", region):
            return False
        self._regions[bucket] = region
        self.routes.pop(bucket, None)
        return True

    def client(self, bucket: str) -> Any:
        region = self._regions.get(bucket, self.settings.region)
        get = functools.partial(self._clients.get().get, region)
        return get(lambda: self._lock.get().run(lambda: get(lambda: self._build(region))))

    def _build(self, region: str | None) -> Any:
        settings, credentials = self.settings, self.settings.keys
        check_ca_bundle(settings.verify, settings.endpoint_url)  # a pickle may have moved
        config = botocore.config.Config(
            retries={"total_max_attempts": 1, "mode": "standard"},  # the retries are ours
            user_agent_extra="safeclient",
            ignore_configured_endpoint_urls=True,  # `settings` has them already
            response_checksum_validation="when_required",  # we ask for checksums ourselves
            request_checksum_calculation="when_required",  # and send them
            **({"signature_version": botocore.UNSIGNED} if settings.anonymous else {}),
        )
        if settings.addressing_style:
            config.s3 = {"addressing_style": settings.addressing_style}
        try:
            session = self._new_session(region)
            calculation = session.get_config_variable("request_checksum_calculation")
            client = session.wrap().client(
                "s3",
                endpoint_url=settings.endpoint_url,
                verify=settings.verify,
                aws_access_key_id=credentials and credentials.access_key,
                aws_secret_access_key=credentials and credentials.secret_key,
                aws_session_token=credentials and credentials.token,
                config=config,
            )
        except (botocore.exceptions.BotoCoreError, ValueError) as error:
            raise InvalidArgumentError(f"cannot make an S3 client: {error}") from None
        checksums = str(calculation).strip().lower() == "when_supported"
        signs_bodies = (client.meta.config.s3 or {}).get("payload_signing_enabled")
        self.upload_style = UploadStyle(checksums, checksums and not signs_bodies)
        # `parse_url` has checked the bucket's name, and botocore would refuse a tenant's.
        client.meta.events.unregister(
            "before-parameter-build.s3", botocore.handlers.validate_bucket_name
        )
        client.meta.events.register_last("before-send.s3", _hand_over)
        client.meta.events.register("before-parse.s3.ListObjectsV2", parse_contents)
        client.meta.events.register("before-call.s3", _leave_redirects_to_us)
        client.meta.events.register_first("before-sign.s3.GetObject", _stop_route_probe)
        client.meta.events.register_last("request-created.s3", self._sign_at_server_time)
        client.meta.events.register("before-call.s3.DeleteObjects", _add_md5)
        return client

    def _new_session(self, region: str | None) -> Any:
        settings = self.settings
        make = functools.partial(
            SharedSession, settings.profile, region, self.shared_credentials, resend=False
        )
        try:
            return make(environment=self._environment)
        except botocore.exceptions.ProfileNotFound:
            if not settings.keys and not settings.anonymous:
                raise
            return make()  # AWS_PROFILE came from another machine, and gives no keys anyway

    def find_route(self, bucket: str) -> Route | None:
        """`route`, even if the direct path is switched off, and not remembered."""
        if bucket.startswith("arn:") or self.support(bucket).provider.has_sessions:
            return None
        try:
            self.client(bucket).get_object(Bucket=bucket, Key=_ROUTE_PROBE)
        except _Unsent as unsent:
            url, signature, service, region = unsent.args
        except botocore.exceptions.BotoCoreError as error:
            raise InvalidArgumentError(f"cannot address the bucket {bucket!r}: {error}") from None
        if service != "s3" or signature not in {"s3v4", "v4", botocore.UNSIGNED}:
            return None
        probed = parse_http_url(url)
        host, prefix = self.http.host(probed.origin), probed.path.removesuffix(_ROUTE_PROBE)
        return Route(host.address, host.name, prefix, region, host.before_path, host.proxy_lines)

    def _sign_at_server_time(self, request: Any, **_: object) -> None:
        """botocore signs by the local clock only, so sign again where that clock is wrong."""
        scope = request.headers.get("Authorization", "").split(",")[0].split("/")
        if self.clock_offset and scope[-2:] == ["s3", "aws4_request"]:
            signer = _OffsetSigner(self.credentials(Deadline(CLIENT_TIMEOUT)), "s3", scope[-3])
            signer.offset = datetime.timedelta(seconds=self.clock_offset)
            signer.add_auth(request)


class _OffsetSigner(botocore.auth.S3SigV4Auth):  # type: ignore[misc]
    offset: datetime.timedelta

    def canonical_request(self, request: Any) -> Any:
        now = datetime.datetime.now(datetime.timezone.utc) + self.offset
        request.context["timestamp"] = now.strftime(botocore.auth.SIGV4_TIMESTAMP)
        request.headers.replace_header("X-Amz-Date", request.context["timestamp"])
        return super().canonical_request(request)


def _leave_redirects_to_us(context: dict[str, Any], **_: object) -> None:
    """botocore's own handling recurses without end on a redirect that names no region."""
    context.setdefault("s3_redirect", {})["redirected"] = True


def _hand_over(request: Any, event_name: str, **_: object) -> Any:
    assert outbox.send
    return outbox.send(request, event_name.rpartition(".")[2])


def _add_md5(params: dict[str, Any], **_: object) -> None:
    """Many servers insist on it, and botocore now sends only a CRC."""
    with contextlib.suppress(ValueError):  # a FIPS Python
        digest = hashlib.md5(params["body"], usedforsecurity=False).digest()
        params["headers"]["Content-MD5"] = base64.b64encode(digest).decode()


def _stop_route_probe(
    request: Any, signature_version: object, signing_name: str, region_name: str, **_: object
) -> None:
    if request.url.endswith(_ROUTE_PROBE):
        scope = request.context.get("signing", {})
        service, region = scope.get("signing_name", signing_name), scope.get("region", region_name)
        raise _Unsent(request.url, signature_version, service, region)


_endpoints: LRUCache[Endpoint] = LRUCache(32)


def shared_endpoint(settings: Settings, environment: bytes) -> Endpoint:
    return _endpoints.get((settings, environment), lambda: Endpoint(settings))
