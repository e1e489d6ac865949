"""The check's prefix on GCS. A killed resumable upload cannot be listed, and GCS drops it."""

import functools
import json

from safeclient._backends.gcs import multipart
from safeclient._http.url import query_of, quote
from testbed.messages import checksum_of
from tests.store_check.place import Leftover, RestPlace

_CHECKSUMS = {"CRC32C": "crc32c", "MD5": "md5Hash"}


class GcsPlace(RestPlace):
    kind, checksums = "gs", tuple(_CHECKSUMS)

    def put(self, name, data, create_only=False, wrong_checksum=None):
        resource = {"name": self.prefix + name}
        if wrong_checksum:
            wrong = checksum_of(wrong_checksum.lower(), b"other bytes")
            resource[_CHECKSUMS[wrong_checksum]] = wrong
        part = b"--part\r\ncontent-type: %s\r\n\r\n%s\r\n"
        body = part % (b"application/json", json.dumps(resource).encode())
        body += part % (b"application/octet-stream", data) + b"--part--"
        headers = [("content-type", "multipart/related; boundary=part")]
        return self.is_accepted("POST", self._upload("multipart", create_only), headers, body)

    def begin_in_parts(self, name, data):
        url, body = self._upload("resumable", True), json.dumps({"name": self.prefix + name})
        reply = self.send("POST", url, [("content-type", "application/json")], body.encode())
        session = url.follow(reply.headers["location"])._replace(origin=url.origin)
        span = [("content-range", f"bytes 0-{len(data) - 1}/{len(data)}")]
        return lambda: self.is_accepted("PUT", session, span, data)

    def versions(self):
        found, query = [], {"prefix": self.folder, "versions": "true"}
        while True:
            page = json.loads(self.send("GET", self._api("", query)).body)
            for item in page.get("items", ()):
                url = self._api(f"/{quote(item['name'])}", {"generation": item["generation"]})
                found.append(Leftover(item["name"], functools.partial(self.send, "DELETE", url)))
            if not page.get("nextPageToken"):
                return found
            query["pageToken"] = page["nextPageToken"]

    def leftovers(self):
        return [*self._uploads(), *self.versions()]

    def _uploads(self):
        """One page of those that go in parallel parts. The next round lists the rest."""
        endpoint, bucket = self.backend._endpoint, f"/{self.url.bucket}"
        url = endpoint.below(bucket, f"uploads&{query_of({'prefix': self.folder})}")
        reply = self.send("GET", url, statuses=[200, 400, 403, 404, 405, 501])
        if reply.status == 403:
            self.unlisted.add("unfinished uploads")
        for key, upload_id in multipart._uploads_in(reply)[0]:
            url = endpoint.below(f"{bucket}/{quote(key)}", query_of({"uploadId": upload_id}))
            yield Leftover(key, functools.partial(self.send, "DELETE", url))

    def _api(self, path, query):
        objects = f"/storage/v1/b/{self.url.bucket}/o"
        return self.backend._endpoint.below(objects + path, query_of(query))

    def _upload(self, kind, create_only):
        query = query_of({"uploadType": kind, "ifGenerationMatch": 0 if create_only else None})
        return self.backend._endpoint.below(f"/upload/storage/v1/b/{self.url.bucket}/o", query)
