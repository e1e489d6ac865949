"""URLs that carry their own signature."""

import weakref
from typing import Any

import botocore.exceptions

from safeclient._backends.base import Context
from safeclient._backends.s3.endpoint import Endpoint
from safeclient._backends.s3.operations import credentials_for, perform
from safeclient._concurrency.wait import block_on
from safeclient._errors import InvalidArgumentError, SafeClientError
from safeclient._interrupts import ignoring

LONGEST_LIFE = 7 * 24 * 3600  # in seconds, of a signature of version 4

_located: "weakref.WeakKeyDictionary[Endpoint, set[str]]" = weakref.WeakKeyDictionary()


def presign(
    endpoint: Endpoint, context: Context, operation: str, seconds: int, parameters: dict[str, Any]
) -> str:
    """`operation` and `parameters` are botocore's. The context's URL supplies the object."""
    url = context.url
    credentials_for(endpoint, context)  # so that their absence is an error of ours
    _learn_region(endpoint, context)
    named = {"Bucket": url.bucket, "Key": url.key, "VersionId": url.version_id}
    parameters = {name: value for name, value in named.items() if value} | parameters
    client = endpoint.client(url.bucket)
    # botocore's default for a URL is version 2, which newer buckets and KMS keys refuse.
    client.meta.events.register_first("choose-signer.s3", _version_4, unique_id=__name__)
    try:
        signed: str = client.generate_presigned_url(operation, parameters, seconds)
    except botocore.exceptions.BotoCoreError as error:
        raise context.error(InvalidArgumentError, f"cannot sign a URL: {error}") from None
    return signed


def _learn_region(endpoint: Endpoint, context: Context) -> None:
    """A signature names the bucket's region, and whoever gets the URL cannot sign again."""
    located = _located.setdefault(endpoint, set())
    if context.url.bucket in located:
        return
    with ignoring(SafeClientError):  # a redirect comes before any refusal
        block_on(perform(endpoint, context.brief(), "head_bucket"))
    if endpoint.has_answered:
        located.add(context.url.bucket)


def _version_4(signature_version: object, **_: object) -> str | None:
    return "s3v4-query" if signature_version in {"v4-query", "s3v4-query"} else None
