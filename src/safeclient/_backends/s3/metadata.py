"""Changing an object's metadata, which S3 does only by a copy of the object onto itself."""

from safeclient._backends.base import Context, WriteOptions
from safeclient._backends.s3 import upload
from safeclient._backends.s3.endpoint import Endpoint
from safeclient._backends.s3.operations import perform
from safeclient._backends.s3.providers import Feature
from safeclient._backends.s3.support import Way
from safeclient._errors import AccessDeniedError, InvalidArgumentError, TransferError

_LARGEST_COPY = 5 * 2**30
_NO_ACL_TO_READ = {200, 400, 403, 405, 501}  # it needs a right, and a server that has ACLs
_GRANTS = {
    "FULL_CONTROL": "GrantFullControl",
    "READ": "GrantRead",
    "READ_ACP": "GrantReadACP",
    "WRITE_ACP": "GrantWriteACP",
}
_KEPT = (
    *("CacheControl", "ContentDisposition", "ContentEncoding", "ContentLanguage", "ContentType"),
    *("Expires", "StorageClass", "ServerSideEncryption", "SSEKMSKeyId"),
)


async def change_metadata(
    endpoint: Endpoint, context: Context, removed: set[str], options: WriteOptions
) -> None:
    """Adds `options.metadata`. All that `options` does not set stays, the tags and the ACL too.

    In `removed`, as in s3fs, "-" also stands for "_".
    """
    found, key = await upload.head(endpoint, context), context.url.key
    if found["ContentLength"] > _LARGEST_COPY:
        why = "S3 changes metadata only up to 5 GiB: use copy(path, path, Metadata={...})"
        raise context.error(InvalidArgumentError, why)
    parameters = {name: found[name] for name in _KEPT if found.get(name)}
    if options.encryption:
        parameters.pop("SSEKMSKeyId", None)
    parameters |= upload.object_parameters(options)
    await upload.settle_encryption(endpoint, context, parameters)
    replaced = {upload.WRITE_ID, *removed, *(options.metadata or ())}
    metadata = {name.lower(): value for name, value in found.get("Metadata", {}).items()}
    kept = {k: v for k, v in metadata.items() if k.replace("_", "-") not in replaced}
    parameters["Metadata"] = kept | (options.metadata or {})
    if options.tags:
        parameters["TaggingDirective"] = "REPLACE"
    if parameters.keys().isdisjoint({"ACL", *_GRANTS.values()}):
        parameters |= await _grants(endpoint, context)
    source = {"Bucket": context.url.bucket, "Key": key}
    parameters |= {"Key": key, "CopySource": source, "MetadataDirective": "REPLACE"}

    async def copy(way: Way) -> None:
        condition = {"CopySourceIfMatch": found["ETag"]} if way else {}
        await perform(endpoint, context, "copy_object", **parameters, **condition)

    support = endpoint.support(context.url.bucket)
    await support.first_accepted([(Feature.COPY_CONDITION,), ()], copy)


async def _grants(endpoint: Endpoint, context: Context) -> dict[str, str]:
    """The ACL as a write's parameters, if it grants anything to others. A copy is private."""
    try:
        reply = await perform(endpoint, context, "get_object_acl", Key=context.url.key)
    except (AccessDeniedError, TransferError) as error:
        if error.status not in _NO_ACL_TO_READ:  # an outage must not make the object private
            raise
        return {}
    owner, is_shared = reply.get("Owner", {}).get("ID"), False
    grantees: dict[str, list[str]] = {}
    for grant in reply.get("Grants", ()):
        grantee, parameter = grant.get("Grantee", {}), _GRANTS.get(grant.get("Permission"))
        kind = "URI" if grantee.get("URI") else "ID"
        if parameter and grantee.get(kind):
            grantees.setdefault(parameter, []).append(f'{kind.lower()}="{grantee[kind]}"')
            is_shared |= grantee[kind] != owner
    return {name: ", ".join(each) for name, each in grantees.items()} if is_shared else {}
