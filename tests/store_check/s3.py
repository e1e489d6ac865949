"""The check's prefix on S3, through boto3 alone."""

import functools

import boto3
import botocore.config
import botocore.handlers
from botocore.exceptions import ClientError

from testbed.messages import checksum_of
from tests.store_check.place import Leftover, Place

_CHECKSUMS = {"CRC32": "ChecksumCRC32", "MD5": "ContentMD5"}


class S3Place(Place):
    kind, checksums = "s3", tuple(_CHECKSUMS)

    def __init__(self, fetcher, root):
        super().__init__(fetcher, root)
        settings, self._keeps_versions = self.backend.endpoint.settings, False
        config = botocore.config.Config(
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            retries={"total_max_attempts": 3},
            max_pool_connections=16,
        )
        self._session = boto3.Session()
        self._client = self._session.client(
            "s3", endpoint_url=settings.endpoint_url, verify=settings.verify, config=config
        )
        events = self._client.meta.events
        events.unregister("before-parameter-build.s3", botocore.handlers.validate_bucket_name)
        events.unregister("before-call.s3", botocore.handlers.add_expect_header)

    def secrets(self):
        return self._session.get_credentials().get_frozen_credentials()[:3]

    def put(self, name, data, create_only=False, wrong_checksum=None):
        more = {"IfNoneMatch": "*"} if create_only else {}
        if wrong_checksum:
            more[_CHECKSUMS[wrong_checksum]] = checksum_of(wrong_checksum.lower(), b"other bytes")
        return self._is_accepted("put_object", Key=self.prefix + name, Body=data, **more)

    def begin_in_parts(self, name, data):
        upload = {"Key": self.prefix + name}
        upload["UploadId"] = self._call("create_multipart_upload", **upload)["UploadId"]
        etag = self._call("upload_part", **upload, PartNumber=1, Body=data)["ETag"]
        upload["MultipartUpload"] = {"Parts": [{"PartNumber": 1, "ETag": etag}]}
        return lambda: self._is_accepted("complete_multipart_upload", **upload, IfNoneMatch="*")

    def versions(self):
        try:
            listed = self._listed("list_object_versions", "Versions", "DeleteMarkers")
        except ClientError:
            if self._keeps_versions:
                raise
            return []
        return [self._object(each["Key"], each.get("VersionId")) for each in listed]

    def leftovers(self):
        return [*self._uploads(), *(self.versions() or self._objects() or self._folders())]

    def _objects(self):
        return [self._object(each["Key"]) for each in self._listed("list_objects_v2", "Contents")]

    def _folders(self, prefix=None):
        """SeaweedFS keeps a folder for a while after its last object. These are the innermost."""
        level = {"Prefix": prefix or self.folder, "Delimiter": "/"}
        names = [
            each["Prefix"] for each in self._listed("list_objects_v2", "CommonPrefixes", **level)
        ]
        own = [name for name in names if name.startswith(self.prefix) and name != prefix]
        return [each for name in own for each in self._folders(name) or [self._object(name)]]

    def _uploads(self):
        under = functools.partial(self._listed, "list_multipart_uploads", "Uploads")
        try:
            listed = under()
            if not listed:
                # MinIO finds none by a folder. With no prefix it also names some that have ended.
                keys = {each["Key"] for each in under(Prefix="")}
                listed = [
                    each
                    for key in keys
                    if key.startswith(self.prefix)
                    for each in under(Prefix=key)
                ]
        except ClientError:
            self.unlisted.add("unfinished uploads")
            return []
        abort = functools.partial(self._call, "abort_multipart_upload")
        return [
            Leftover(
                each["Key"], functools.partial(abort, Key=each["Key"], UploadId=each["UploadId"])
            )
            for each in listed
        ]

    def _object(self, key, version=None):
        # Deleting by version needs a right of its own.
        is_plain = version is None or (version == "null" and not self._keeps_versions)
        named = {} if is_plain else {"VersionId": version}
        return Leftover(key, functools.partial(self._call, "delete_object", Key=key, **named))

    def _listed(self, operation, *fields, **asked):
        asked = {"Bucket": self.url.bucket, "Prefix": self.folder} | asked
        pages = self._client.get_paginator(operation).paginate(**asked)
        return [each for page in pages for field in fields for each in page.get(field, ())]

    def _is_accepted(self, operation, **parameters):
        try:
            reply = self._call(operation, **parameters)
        except ClientError as error:
            if error.response["ResponseMetadata"]["HTTPStatusCode"] in {400, 409, 412}:
                return False
            raise
        self._keeps_versions |= reply.get("VersionId", "null") != "null"
        return True

    def _call(self, operation, **parameters):
        return getattr(self._client, operation)(Bucket=self.url.bucket, **parameters)
