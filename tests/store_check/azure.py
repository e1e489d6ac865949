"""The check's prefix on Azure."""

import functools
import urllib.parse
from xml.etree import ElementTree

import safeclient
from safeclient._http.url import query_of
from testbed.messages import checksum_of
from tests.store_check.place import Leftover, RestPlace

_BLOCK_ID = "AAAA"


class AzurePlace(RestPlace):
    kind, checksums = "az", ("MD5",)

    def put(self, name, data, create_only=False, wrong_checksum=None):
        headers = [("x-ms-blob-type", "BlockBlob")]
        if create_only:
            headers.append(("if-none-match", "*"))
        if wrong_checksum:
            headers.append(("content-md5", checksum_of("md5", b"other bytes")))
        return self.is_accepted("PUT", self._blob(self.prefix + name), headers, data)

    def begin_in_parts(self, name, data):
        """Another's write drops the blocks, so this sends its block only as it ends."""
        key, listed = self.prefix + name, f"<BlockList><Latest>{_BLOCK_ID}</Latest></BlockList>"

        def end():
            self.send("PUT", self._blob(key, comp="block", blockid=_BLOCK_ID), (), data)
            url = self._blob(key, comp="blocklist")
            return self.is_accepted("PUT", url, [("if-none-match", "*")], listed.encode())

        return end

    def versions(self):
        try:
            return self._list("uncommittedblobs,versions")
        except safeclient.TransferError as error:
            if error.status != 400:  # an account with a hierarchical namespace has no versions
                raise
        return self._list("uncommittedblobs")

    def _list(self, include):
        query = {"restype": "container", "comp": "list", "prefix": self.folder, "include": include}
        found = []
        while True:
            url = self.backend._endpoint.below(f"/{self.url.container}", query_of(query))
            page = ElementTree.fromstring(self.send("GET", url).body)
            for blob in page.iterfind("Blobs/Blob"):
                key = blob.findtext("Name")
                if blob.find("Name").get("Encoded") == "true":
                    key = urllib.parse.unquote(key)
                is_current = blob.findtext("IsCurrentVersion") == "true"
                version = None if is_current else blob.findtext("VersionId")
                found.append(Leftover(key, functools.partial(self._remove, key, version)))
            if not page.findtext("NextMarker"):
                return found
            query["marker"] = page.findtext("NextMarker")

    def _remove(self, key, version):
        try:
            self.send("DELETE", self._blob(key, versionid=version))
        except safeclient.NotFoundError:
            if not version:  # it has only uncommitted blocks, which a write drops
                self.put(key.removeprefix(self.prefix), b"")

    def _blob(self, key, **query):
        path = f"/{self.url.container}/{urllib.parse.quote(key)}"
        return self.backend._endpoint.below(path, query_of(query))
