"""s3fs's calls on what an object has beside its bytes: metadata, tags, ACL, versions and URL."""

import itertools
import numbers
from collections.abc import Mapping
from typing import Any

from safeclient._backends.base import WriteOptions
from safeclient._backends.s3 import presign
from safeclient._backends.s3.metadata import change_metadata
from safeclient._backends.s3.url import is_s3
from safeclient._backends.s3.versions import version_pages
from safeclient._concurrency.wait import block_on
from safeclient._errors import InvalidArgumentError, releasing_frames
from safeclient._fetcher.base import requests_of, writes_of
from safeclient._transfer.bulk import results_of, threaded
from safeclient._util.arguments import check_flag, check_optional, wrong_type
from safeclient.fsspec._errors import UnsupportedError
from safeclient.fsspec._listing import AT_ONCE
from safeclient.fsspec._moving import Moving
from safeclient.fsspec._options import (
    BUCKET_ACLS,
    OBJECT_ACLS,
    check_acl,
    check_unused,
    object_options,
    write_options,
)
from safeclient.fsspec._plan import missing


class Attributes(Moving):
    @releasing_frames
    def metadata(
        self, path: Any, refresh: bool = False, version_id: str | None = None, **options: Any
    ) -> dict[str, str]:
        """The writer's own pairs. For S3, as in s3fs, a name's "_" is given as "-"."""
        check_unused(options)
        url = self._locate(self._at_version(path, version_id))
        pairs = block_on(self._stat(url)).metadata or {}
        return {_dashed(name) if is_s3(url) else name: value for name, value in pairs.items()}

    def getxattr(self, path: Any, attr_name: str, **options: Any) -> str | None:
        pairs = self.metadata(path, **options)
        return {_dashed(name): value for name, value in pairs.items()}.get(_dashed(attr_name))

    @releasing_frames
    def setxattr(
        self, path: Any, copy_kwargs: Mapping[str, Any] | None = None, **pairs: str | None
    ) -> None:
        """Changes these pairs of the metadata. None removes one. `copy_kwargs` are a write's."""
        self._refuse_in_a_transaction("change metadata")
        if not is_s3(url := self._url_of(self._name_to_write(path))):
            raise UnsupportedError("setxattr is only for S3: use copy(path, path, Metadata={...})")
        check_optional("copy_kwargs", copy_kwargs, Mapping, "a dict")
        given = object_options(copy_kwargs or {})
        added = {_dashed(name): value for name, value in pairs.items() if value is not None}
        given["metadata"] = {**given.get("metadata", {}), **added}
        # The filesystem's defaults are for new objects, but a policy may ask for its encryption.
        writes = writes_of(self.fetcher)
        own = writes.defaults
        defaults = WriteOptions(encryption=own.encryption, kms_key_id=own.kms_key_id)
        options = write_options(url, defaults, self._write_defaults, given)
        context = requests_of(self.fetcher).context_for(url)
        try:
            block_on(change_metadata(self._endpoint, context, set(map(_dashed, pairs)), options))
        finally:
            block_on(writes.forget(url))

    def get_tags(self, path: Any) -> dict[str, str]:
        reply = self._ask_s3(self._object_url(path, "get_tags"), "get_object_tagging")
        return {tag["Key"]: tag["Value"] for tag in reply.get("TagSet") or ()}

    def put_tags(self, path: Any, tags: Mapping[str, str], mode: str = "o") -> None:
        """With the mode "o" these replace the object's tags, and with "m" they are added."""
        self._refuse_in_a_transaction("change tags")
        url = self._object_url(path, "put_tags")
        if mode not in {"o", "m"}:
            raise InvalidArgumentError(f"mode must be 'o' to overwrite or 'm' to merge: {mode!r}")
        if not isinstance(tags, Mapping):
            raise wrong_type("tags", "a dict of strings", tags)
        wanted = {**self.get_tags(path), **tags} if mode == "m" else tags
        listed = [{"Key": name, "Value": value} for name, value in wanted.items()]
        self._ask_s3(url, "put_object_tagging", Tagging={"TagSet": listed})

    def chmod(self, path: Any, acl: str, recursive: bool = False, **options: Any) -> None:
        """Sets a canned ACL on an object or a bucket, and with `recursive` on all under it."""
        check_unused(options, may_be_for_writing=False)
        self._refuse_in_a_transaction("change an ACL")
        url = self._s3_url(self._at_version(path), "chmod")
        is_a_bucket = self._is_root(url)
        check_acl(acl, BUCKET_ACLS if is_a_bucket else OBJECT_ACLS)
        objects = [] if is_a_bucket else [url]
        if check_flag("recursive", recursive) and not self._is_a_version(url):
            objects = [self._key_url(name) for name in self.find(path)]
            if not (objects or is_a_bucket):
                raise missing(url)
        change = threaded(lambda each: self._ask_s3(each, "put_object_acl", ACL=acl))
        results_of(change, objects, AT_ONCE)
        if is_a_bucket:
            self._ask_s3(url, "put_bucket_acl", ACL=acl)

    def url(
        self, path: Any, expires: int = 3600, client_method: str = "get_object", **parameters: Any
    ) -> str:
        """A URL that needs no keys for `expires` seconds. The rest is as in botocore."""
        path = self._at_version(path, parameters.pop("version_id", None))
        url = self._s3_url(self._names(path), "a signed URL")
        if not (isinstance(expires, numbers.Real) and 1 <= float(expires) <= presign.LONGEST_LIFE):
            raise InvalidArgumentError(
                f"expires must be from 1 to {presign.LONGEST_LIFE} seconds, a week: {expires!r}"
            )
        context = self._contexts(url)()
        return presign.presign(self._endpoint, context, client_method, int(expires), parameters)

    def sign(self, path: Any, expiration: int = 100, **options: Any) -> str:
        return self.url(path, expiration, **options)

    def object_version_info(self, path: Any, **options: Any) -> list[dict[str, Any]]:
        """The versions of an object, or else of those in a folder, as botocore describes them."""
        check_unused(options)
        self._s3_url(path, "object_version_info")
        self._need_versions("object_version_info")
        bucket, key, _ = self.split_path(path)

        def under(prefix: str) -> Any:
            pages = version_pages(self._endpoint, self._contexts(f"s3://{bucket}/{prefix}"))
            return itertools.chain.from_iterable(page.get("Versions", ()) for page in pages)

        if not key or key.endswith("/"):
            return list(under(key))
        return [each for each in under(key) if each["Key"] == key] or list(under(f"{key}/"))

    def _object_url(self, path: Any, user: str) -> str:
        url = self._s3_url(self._at_version(path), user)
        requests_of(self.fetcher).parse(url)  # refuses a bucket
        return url


def _dashed(name: str) -> str:
    return name.replace("_", "-").lower()
