"""Listing, making and removing buckets."""

from collections.abc import Callable, Iterator
from typing import Any

from safeclient._backends.base import Context
from safeclient._backends.s3.endpoint import Endpoint
from safeclient._backends.s3.operations import perform
from safeclient._concurrency.wait import block_on
from safeclient._errors import AlreadyExistsError, NotFoundError, TransferError

_NEEDS_NO_CONSTRAINT = {None, "us-east-1", "aws-global"}


def pages(
    endpoint: Endpoint,
    new_context: Callable[[], Context],
    operation: str,
    markers: dict[str, str],
    **parameters: Any,
) -> Iterator[dict[str, Any]]:
    """`markers` maps each parameter that continues the listing to its field in a page."""
    following: dict[str, str] = {}
    while True:
        context = new_context()
        page = block_on(perform(endpoint, context, operation, **parameters, **following))
        yield page
        before = following
        following = {name: page[field] for name, field in markers.items() if page.get(field)}
        if not page.get("IsTruncated", bool(following)):
            return
        if following in ({}, before):
            raise context.error(TransferError, "the listing is not one that S3 would give")


def list_buckets(endpoint: Endpoint, new_context: Callable[[], Context]) -> list[dict[str, Any]]:
    found = pages(endpoint, new_context, "list_buckets", {"ContinuationToken": "ContinuationToken"})
    return [bucket for page in found for bucket in page.get("Buckets", ())]


def create(endpoint: Endpoint, context: Context, region: str | None, acl: str | None) -> bool:
    """False if this account has the bucket already. `region` is by default the endpoint's."""
    settings = endpoint.settings
    parameters: dict[str, Any] = {"ACL": acl} if acl else {}

    def send(constraint: str | None) -> None:
        if constraint not in _NEEDS_NO_CONSTRAINT:
            parameters["CreateBucketConfiguration"] = {"LocationConstraint": constraint}
        block_on(perform(endpoint, context, "create_bucket", **parameters))

    if not settings.endpoint_url:  # each of AWS's regions makes its own buckets
        region = region or settings.region
        endpoint.move(context.url.bucket, region)
    try:
        try:
            send(region)
        except TransferError as error:
            # Another server is told the signing region only if it asks: Ceph refuses unknown ones.
            if region or error.code != "IllegalLocationConstraintException":
                raise
            send(settings.region)
    except TransferError as error:
        if error.code == "BucketAlreadyOwnedByYou":
            return context.lost_a_reply
        if error.code == "BucketAlreadyExists":
            raise context.error(AlreadyExistsError, "that bucket's name is taken") from None
        raise
    return True


def remove(endpoint: Endpoint, context: Context) -> None:
    try:
        block_on(perform(endpoint, context, "delete_bucket"))
    except NotFoundError:
        if not context.lost_a_reply:
            raise
