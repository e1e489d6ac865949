"""Sending an object's or a part's bytes so that damage on the way is caught, on any server.

A server that has checked a CRC repeats it in its reply. Until one has, Content-MD5 stands in, which
takes many times the CPU. A PUT carries it from the start, since a damaged object must never
appear. A part appears only at the commit, so it is enough to check it afterwards and send it again.
"""

import base64
import re
from typing import Any

from safeclient._backends.base import Context
from safeclient._backends.s3.endpoint import Endpoint
from safeclient._backends.s3.operations import Reply, headers_of, perform
from safeclient._backends.s3.providers import Feature
from safeclient._backends.s3.support import Support, Way
from safeclient._errors import IntegrityError
from safeclient._http.checksums import can_compute
from safeclient._http.source import UploadSource

_TRIES = 3
# Whether the server takes the operation's CRC, and whether it checks it.
_FEATURES = {
    "put_object": (Feature.CRC_ON_PUT, Feature.CHECKS_PUT_CRC),
    "upload_part": (Feature.CRC_ON_PART, Feature.CHECKS_PART_CRC),
}
_looks_like_md5 = re.compile(r"[0-9a-f]{32}").fullmatch


async def send_body(
    endpoint: Endpoint, context: Context, operation: str, parameters: dict[str, Any], crc: str
) -> Reply:
    """`parameters` have the `Body`. `crc` is its CRC32, or "" if none is to be sent."""
    body = _Body(endpoint, context, operation, parameters, crc)
    for _ in range(_TRIES):
        reply = await body.send()
        if body.has_arrived(reply):
            return reply
        body.prepare_to_replace()
    raise context.error(IntegrityError, "the server got bytes with another MD5 than was sent")


class _Body:
    def __init__(
        self,
        endpoint: Endpoint,
        context: Context,
        operation: str,
        parameters: dict[str, Any],
        crc: str,
    ) -> None:
        self._s3, self._context, self._operation = endpoint, context, operation
        self._parameters, self._crc = parameters, crc
        self._support: Support = endpoint.support(context.url.bucket)
        self._takes_crc, self._checks_crc = _FEATURES[operation]
        self._md5, self._has_differed = "", False
        self._sent: dict[str, str] = {}

    async def send(self) -> Reply:
        support = self._support
        if self._operation == "put_object":
            needs_md5 = not support.has(self._checks_crc)
        else:
            needs_md5 = support.lacks(self._checks_crc)
        ways: list[Way] = [(self._takes_crc,), ()] if self._crc else [()]
        if self._crc and needs_md5:
            ways.insert(0, (self._takes_crc, Feature.MD5_BESIDE_CRC))
            if support.lacks(self._checks_crc):
                del ways[1]
        return await support.first_accepted(ways, self._attempt)

    async def _attempt(self, way: Way) -> Reply:
        self._sent = {"ChecksumCRC32": self._crc} if way else {}
        if way != (self._takes_crc,) and self._compute_md5():
            self._sent["ContentMD5"] = self._md5
        parameters = self._parameters | self._sent
        return await perform(self._s3, self._context, self._operation, **parameters)

    def _compute_md5(self) -> str:
        if not (self._md5 or self._support.lacks(Feature.MD5)) and can_compute("md5"):
            source: UploadSource = self._parameters["Body"]
            self._md5 = source.checksum("md5")
        return self._md5

    def has_arrived(self, reply: Reply) -> bool:
        """False if the bytes are to be sent again. `perform` has compared a repeated CRC."""
        support = self._support
        if "ChecksumCRC32" in self._sent:
            support.learn(self._checks_crc, bool(reply.get("ChecksumCRC32")))
            if reply.get("ChecksumCRC32"):
                return True
        if not self._compute_md5():
            return True
        etag = (reply.get("ETag") or "").strip('"').lower()
        if etag == base64.b64decode(self._md5).hex():
            support.found.setdefault(Feature.MD5_ETAGS, True)
            return True
        if "ContentMD5" not in self._sent:
            return False
        # The server may have ignored Content-MD5 too, or its ETags may only look like MD5s.
        is_encrypted = "x-amz-server-side-encryption" in headers_of(reply)
        if is_encrypted or support.lacks(Feature.MD5_ETAGS) or not _looks_like_md5(etag):
            return True
        if support.has(Feature.MD5_ETAGS):
            return False
        if self._has_differed:  # twice, which is no accident
            support.learn(Feature.MD5_ETAGS, False)
            return True
        self._has_differed = True
        return not self._crc  # with checksums switched off, no upload is repeated to find out

    def prepare_to_replace(self) -> None:
        """A create-only PUT has won, and the object that it would meet now is its own."""
        self._parameters = {k: v for k, v in self._parameters.items() if k != "IfNoneMatch"}
        self._context.deadline.renew()
