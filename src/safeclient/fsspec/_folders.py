"""Making and removing folders and buckets, and s3fs's other calls on a whole bucket."""

import functools
import logging
from typing import Any

from safeclient._backends.s3 import buckets
from safeclient._backends.s3.url import S3Url, is_s3, parse_url
from safeclient._backends.stores import is_web, shown
from safeclient._errors import (
    AccessDeniedError,
    AlreadyExistsError,
    InvalidArgumentError,
    NotFoundError,
    TransferError,
)
from safeclient._util.arguments import check_flag
from safeclient.fsspec._errors import NotEmptyError, UnsupportedError
from safeclient.fsspec._listing import Listing, made_folders
from safeclient.fsspec._options import BUCKET_ACLS, check_acl, check_unused, note_unused

_MOST_MADE_FOLDERS = 10_000
_UPLOAD_MARKERS = {"KeyMarker": "NextKeyMarker", "UploadIdMarker": "NextUploadIdMarker"}
_log = logging.getLogger("safeclient")

# `fsspec.open` calls `makedirs(exist_ok=True)` before each write, on a new filesystem each time.
_seen_buckets: set[str] = set()
# `rm` removes only these along with their objects. Any other has settings that would be lost.
_own_buckets: set[str] = set()


class Folders(Listing):
    _buckets_seen_here: set[str]
    """A new filesystem looks again, since the bucket may have gone, as between two tests."""

    def mkdir(
        self,
        path: Any,
        create_parents: bool = True,
        acl: str | None = None,
        region_name: str | None = None,
        **options: Any,
    ) -> None:
        """Makes a missing bucket of S3, with that ACL and region. A folder needs no making."""
        exist_ok = check_flag("exist_ok", options.pop("exist_ok", False))
        if options.pop("mode", None) is not None:  # UPath always passes it
            note_unused("mode")
        check_unused(options, may_be_for_writing=False)
        check_flag("create_parents", create_parents)
        url = self._url_of(name := self._strip_protocol(path))
        if acl or region_name:
            self._s3_url(name, "acl" if acl else "region_name")
        if not is_s3(url):
            return self._need_bucket(name)
        is_a_bucket = self._is_root(name)
        if not (acl or region_name) and self._is_in_a_seen_bucket(name, self._buckets_seen_here):
            return
        if not (is_a_bucket or create_parents or self._has_bucket(url)):
            raise NotFoundError(f"{url!r} has no bucket: pass create_parents=True to make it")
        is_new = self._make_bucket(url, acl and check_acl(acl, BUCKET_ACLS), region_name)
        if is_a_bucket and not (is_new or exist_ok):
            raise AlreadyExistsError(f"the bucket {url!r} exists already")
        if (acl or region_name) and not is_new:
            raise InvalidArgumentError("acl and region_name are for a new bucket: leave them out")

    def makedirs(self, path: Any, exist_ok: bool | None = None) -> None:
        """Makes a missing bucket of S3. A folder is there for this process until it is removed."""
        if exist_ok is False and self.exists(path):
            raise AlreadyExistsError(f"{shown(self._locate(path))!r} exists already")
        if not (name := self._strip_protocol(path)):
            return
        seen = _seen_buckets if exist_ok else self._buckets_seen_here
        if not is_s3(url := self._url_of(name)):
            self._need_bucket(name)
        elif not self._is_in_a_seen_bucket(name, seen):
            self._make_bucket(url)
        while name and not self._is_root(name):
            made_folders[self._made(self._names(name))] = None
            name = name.rpartition("/")[0]
            if name == "file://":
                break
        if len(made_folders) > _MOST_MADE_FOLDERS:
            for oldest in list(made_folders)[:-_MOST_MADE_FOLDERS]:
                made_folders.pop(oldest, None)

    mkdirs = makedirs

    def is_bucket_versioned(self, bucket: Any) -> bool:
        url = self._bucket_url(bucket, "is_bucket_versioned")
        return self._ask_s3(url, "get_bucket_versioning").get("Status") == "Enabled"

    def make_bucket_versioned(self, bucket: Any, versioned: bool = True) -> dict[str, Any]:
        url = self._bucket_url(bucket, "make_bucket_versioned")
        status = {"Status": "Enabled" if check_flag("versioned", versioned) else "Suspended"}
        return self._ask_s3(url, "put_bucket_versioning", VersioningConfiguration=status)

    def list_multipart_uploads(self, bucket: Any) -> list[dict[str, Any]]:
        """The unfinished uploads, as botocore describes them."""
        new_context = self._contexts(self._bucket_url(bucket, "list_multipart_uploads"))
        pages = buckets.pages(
            self._endpoint, new_context, "list_multipart_uploads", _UPLOAD_MARKERS
        )
        return [upload for page in pages for upload in page.get("Uploads", ())]

    def abort_mpu(self, bucket: Any, key: str, mpu: str) -> None:
        url = f"{self._bucket_url(bucket, 'abort_mpu')}/{key}"
        self._ask_s3(url, "abort_multipart_upload", UploadId=mpu)

    def clear_multipart_uploads(self, bucket: Any) -> None:
        """Aborts every unfinished upload in the bucket, those of running programs too."""
        for upload in self.list_multipart_uploads(bucket):
            try:
                self.abort_mpu(bucket, upload["Key"], upload["UploadId"])
            except NotFoundError:  # it has ended since the listing
                continue

    def _bucket_url(self, bucket: Any, user: str) -> str:
        url = self._s3_url(bucket, user)
        if not self._is_root(url):
            raise InvalidArgumentError(f"{user} takes a bucket's name, not {url!r}")
        return url

    def _need_bucket(self, name: str) -> None:
        if not is_web(name) and self._is_root(name) and not self.exists(name):
            raise NotFoundError(
                f"there is no bucket {name!r}, and safeclient makes only S3's: make it with the "
                "store's own tools"
            )

    def _is_in_a_seen_bucket(self, name: str, seen: set[str]) -> bool:
        bucket = self._made(_bucket(self._url_of(name)))
        is_seen = bucket in seen and bucket in _seen_buckets  # any filesystem's `rmdir` counts
        return is_seen and not self._is_root(name)

    def _has_bucket(self, url: str) -> bool:
        try:
            return self._is_folder(_bucket(url))
        except AccessDeniedError:  # a role may only write, or be confined to a folder
            return True

    def _make_bucket(self, url: str, acl: str | None = None, region: str | None = None) -> bool:
        """Whether the URL's bucket was missing."""
        bucket = _bucket(url)
        create = functools.partial(buckets.create, self._endpoint, region=region, acl=acl)
        is_new = not self._has_bucket(url) and create(self._contexts(bucket)())
        _seen_buckets.add(self._made(bucket))
        self._buckets_seen_here.add(self._made(bucket))
        if is_new:
            _own_buckets.add(self._made(bucket))
            _log.warning("the bucket %r did not exist, and has been made", bucket)
        return is_new

    def _remove_bucket(self, name: str) -> None:
        if not is_s3(url := self._url_of(name)):
            raise UnsupportedError(
                f"rmdir removes only S3's buckets: remove {shown(url)!r} with the store's own tools"
            )
        try:
            buckets.remove(self._endpoint, self._contexts(url)())
        except TransferError as error:
            if error.code != "BucketNotEmpty":
                raise
            raise NotEmptyError(
                f"the bucket {url!r} is not empty. If it lists no object, it holds old versions: "
                "delete them with safeclient.client('s3').delete_objects, or by a lifecycle rule"
            ) from None
        _seen_buckets.discard(self._made(_bucket(url)))
        _own_buckets.discard(self._made(_bucket(url)))
        self._forget_folder(name)

    def _remove_own_buckets(self, emptied: list[str]) -> None:
        """Of these names, which have no final slash, the buckets that this process has made."""
        for name in emptied:
            if not (is_s3(url := self._url_of(name)) and self._is_root(name)):
                continue
            if self._made(_bucket(url)) in _own_buckets:
                self._remove_bucket(name)
            else:
                _log.warning("the bucket %r is now empty, and stays: rmdir removes it", name)

    def _forget_folder(self, name: str) -> None:
        start = self._made(name)
        for made in [each for each in list(made_folders) if each.startswith(start)]:
            made_folders.pop(made, None)


def _bucket(url: str) -> str:
    return str(S3Url(parse_url(url, as_prefix=True).bucket, "")).removesuffix("/")
