"""`safeclient doctor`: try a URL and this machine, and say what to do about a failure."""

import argparse
import math
import re
import time
from pathlib import Path

from safeclient._backends.s3.endpoint import Endpoint
from safeclient._backends.s3.url import S3Url, is_s3
from safeclient._backends.stores import is_web
from safeclient._cache.cache import resolve_directory
from safeclient._cli import machine
from safeclient._cli.connection import add_connection_arguments, fetcher_from, parse_url
from safeclient._cli.write_check import WriteCheck
from safeclient._concurrency.wait import Deadline
from safeclient._errors import InvalidArgumentError, SafeClientError
from safeclient._fetcher.base import requests_of
from safeclient._fetcher.s3 import S3Fetcher, endpoint_of
from safeclient._http.url import parse_http_url
from safeclient._util.sizes import format_size
from safeclient._util.text import printable

_SOURCES = {
    "env": "the AWS_ACCESS_KEY_ID variable",
    "shared-credentials-file": "the shared credentials file",
    "config-file": "the AWS config file",
    "custom-process": "the profile's credential_process",
    "iam-role": "the instance's role",
    "container-role": "the container's role",
}
# The first pattern that the error matches gives the advice.
_ADVICE = {
    "no usable credentials|no credentials after": "Set AWS_ACCESS_KEY_ID and "
    "AWS_SECRET_ACCESS_KEY, pick a profile with --profile, or pass --anonymous for a public "
    "bucket. If the profile signs in through SSO, run `aws sso login`.",
    "ExpiredToken|TokenRefreshRequired": "The keys have expired. Renew them; for a long job use a "
    "role or a credential_process, which are refreshed.",
    "InvalidAccessKeyId|InvalidToken|Unauthorized": "This endpoint does not know the access key. "
    "Check that the credentials and the endpoint above belong together.",
    "SignatureDoesNotMatch": "The secret key is wrong, or a proxy alters requests. Copy it again.",
    "RequestTimeTooSkewed": "Set this machine's clock.",
    "InvalidObjectState": "The object is archived. Restore it first.",
    "NoSuchBucket|InvalidBucketName": "Check the bucket's name, and that it is on this endpoint.",
    "NoSuchKey": "The bucket is there and the key is not. Keys are case-sensitive and read as "
    "typed, spaces included. To try a prefix, end the URL with a slash.",
    r"kms:|KMS\.": "The object is encrypted with a KMS key. Check that the key is enabled, and "
    "that these credentials have kms:Decrypt on it.",
    "Server Side Encryption": "The object needs its owner's key (SSE-C), which the fetcher cannot "
    "send. Read it with safeclient.client.",
    "HTTP 403": "These credentials need s3:GetObject on the key, and s3:ListBucket to list. Check "
    "the key's spelling too. A requester-pays bucket needs --requester-pays.",
    "HTTP 30[127]|AuthorizationHeaderMalformed|IllegalLocationConstraint": "Give the bucket's "
    "region with --region. An --endpoint-url must be that region's too.",
    "CERTIFICATE_VERIFY_FAILED": "Point AWS_CA_BUNDLE at the certificate of the CA that signed "
    "the server's, and use a host name that the server's certificate lists.",
    "TLS failed": "The port may not speak TLS. Try the endpoint with http://.",
    "does not resolve": "Check the endpoint's spelling, the region and this machine's DNS.",
    "HTTP (429|5..)": "The server is overloaded or down. Try later, or with fewer readers.",
    "no progress": "Nothing useful answers there. Check the endpoint's host and port, that the "
    "server runs, and any firewall or HTTPS_PROXY setting.",
    "": "Check that the endpoint is the server's S3 port, not its console or a login page, and "
    "that http:// or https:// is right.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exit status: 0 fine or only warnings, 1 a failure, 2 usage. With a URL and no --cache,"
        " only the read or the write decides it."
    )
    parser.add_argument(
        "url",
        metavar="URL",
        nargs="?",
        help="an object, or a prefix that ends in /; without one, only the machine is checked",
    )
    parser.add_argument(
        "--write",
        action="store_true",
        help="in place of a read, try the rights that checkpoints need under the URL, and clean up",
    )
    parser.add_argument(
        "--cache",
        metavar="FOLDER",
        help="check this folder as the place for a cache (default: the default cache's)",
    )
    add_connection_arguments(parser, timeout=8)


def run(arguments: argparse.Namespace) -> int:
    if not 0 < arguments.timeout < math.inf:
        raise InvalidArgumentError(
            f"timeout must be a positive number of seconds: {arguments.timeout!r}"
        )
    if arguments.write and arguments.url is None:
        raise InvalidArgumentError("--write needs a place: doctor --write s3://bucket/runs/")
    folder = None if arguments.cache is None else resolve_directory(arguments.cache)
    if arguments.url is not None:
        try:
            _check_url(arguments)
        except SafeClientError as error:
            if not isinstance(error, InvalidArgumentError):
                _check_machine(folder, arguments.timeout)
            raise
    failed = _check_machine(folder, arguments.timeout)
    # Scripts run `doctor URL` to ask whether the URL can be read.
    if failed and (arguments.url is None or folder):
        raise SafeClientError(f"this machine failed these checks: {', '.join(failed)}")
    return 0


def _check_machine(folder: Path | None, timeout: float) -> list[str]:
    failed = []
    for label, finding in machine.check(folder, timeout):
        _show(label, f"{finding.level}, {finding.text}")
        if finding.level == machine.FAILED:
            failed.append(label)
    return failed


def _check_url(arguments: argparse.Namespace) -> None:
    fetcher = fetcher_from(arguments)
    url = parse_url(requests_of(fetcher), arguments.url, as_prefix=True)
    if is_s3(arguments.url):
        return _check_s3(arguments, fetcher, url)
    backend = requests_of(fetcher).backend_for(arguments.url)
    _show("Store", f"{backend.kind}, at {backend.name}")
    _show("Credentials", backend.credentials_source)
    attempt = _try_writing if arguments.write else _try_reading
    attempt(fetcher, arguments.url if is_web(arguments.url) else str(url))


def _check_s3(arguments: argparse.Namespace, fetcher: S3Fetcher, url: S3Url) -> None:
    endpoint = endpoint_of(fetcher)
    settings, client = endpoint.settings, endpoint.client(url.bucket)
    _show("Endpoint", client.meta.endpoint_url)
    _show("Region", client.meta.region_name + ("" if settings.region else " (none is set)"))
    if client.meta.endpoint_url.startswith("https"):
        trusted = {True: "botocore's CA bundle", False: "NOT CHECKED"}
        _show(
            "TLS",
            trusted[settings.verify] if isinstance(settings.verify, bool) else settings.verify,
        )
    _show("GET path", _get_path(endpoint, url))
    if proxy := endpoint.http.host(parse_http_url(client.meta.endpoint_url).origin).address.proxy:
        _show("Proxy", f"{proxy.host}:{proxy.port}")
    try:
        credentials = endpoint.credentials(Deadline(arguments.timeout))
        _show(
            "Credentials",
            _SOURCES.get(credentials.source, credentials.source)
            if credentials
            else "none (anonymous)",
        )
        if not arguments.write:
            _try_reading(fetcher, str(url))
    except SafeClientError as error:
        advice = next(text for sign, text in _ADVICE.items() if re.search(sign, str(error)))
        if settings.anonymous and "HTTP 403" in str(error):
            advice = "That is not open to anonymous requests. Try without --anonymous."
        raise type(error)(f"{error}. {advice}") from None
    if arguments.write:
        _try_writing(fetcher, str(url))
    if (region := endpoint.client(url.bucket).meta.region_name) != client.meta.region_name:
        _show("Note", f"the bucket is in {region}; setting that region saves a redirect")
    if endpoint.clock_offset:
        _show("Note", f"this machine's clock is {abs(endpoint.clock_offset):,.0f} s off")


def _show(label: str, value: object) -> None:
    print(f"{label:<12} {printable(str(value))}", flush=True)


def _get_path(endpoint: Endpoint, url: S3Url) -> str:
    if route := endpoint.route(url.bucket):
        return f"direct, to {route.host_header}{route.path_prefix}"
    if not endpoint.settings.direct:
        return "botocore, since SAFECLIENT_DIRECT turns the direct path off"
    return "botocore, which this kind of bucket or signature needs"


def _try_writing(fetcher: S3Fetcher, url: str) -> None:
    failed = []

    def show(label: str, finding: machine.Finding) -> None:
        _show(label, f"{finding.level}, {finding.text}")
        if finding.level == machine.FAILED:
            failed.append(label)

    WriteCheck(fetcher, url).run(show)
    if failed:
        raise SafeClientError(f"checkpoints cannot be kept there. Failed: {', '.join(failed)}")


def _try_reading(fetcher: S3Fetcher, target: str) -> None:
    if target.endswith("/") and not is_web(target):
        first = next((info for info in fetcher.list(target) if not info.url.endswith("/")), None)
        _show("List", f"ok, starting with {first.url}" if first else "ok, but nothing is there")
        if first is None:
            return
        target = first.url
    started = time.monotonic()
    with fetcher.open(target) as file:
        milliseconds = (time.monotonic() - started) * 1000
        size = format_size(file.seek(0, 2))
    _show("Read", f"ok, the object has {size} and its first bytes came in {milliseconds:.0f} ms")
