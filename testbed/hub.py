"""The Hugging Face Hub as its documents describe it, with a second server for its large files."""

import hashlib
import json
import math
import re
import urllib.parse

from testbed.messages import Reply
from testbed.scripted import ScriptedS3

_REPOSITORY = r"(?:(?:datasets|spaces|kernels)/)?(?:[^/]+/)?[^/]+"
_RESOLVE = re.compile(rf"/({_REPOSITORY})/resolve/([^/]+)/(.*)")
_TREE = re.compile(rf"/api/(?:models/)?({_REPOSITORY})/tree/([^/]+)/?(.*)")
_BUCKET_RESOLVE = re.compile(r"/(buckets/[^/]+/[^/]+)/resolve()/(.*)")
_BUCKET_TREE = re.compile(r"/api/(buckets/[^/]+/[^/]+)/tree()/?([^/]*)")
_CACHED = re.compile(r"/api/resolve-cache/models/([^/]+/[^/]+)/([^/]+)/(.*)")
_LARGE = 1000


class ScriptedHub(ScriptedS3):
    """A signed URL works while its `signature` is the current one.

    One that was asked for with a range is good for that range alone.
    """

    def __init__(self, storage):
        super().__init__()
        self.storage, self.signature, self.token = storage, "secret-signature-1", None
        self.repositories = {}
        self.longest_reply = math.inf  # of the second server
        storage.always(self._check_signature)

    def add(self, repository, path, data, revision="main"):
        self.repositories.setdefault((repository, revision), {})[path] = data
        if len(data) < _LARGE and not repository.startswith("buckets/"):
            self.put(_git_hash(data), data, checksum=None)
        else:
            self.storage.put(hashlib.sha256(data).hexdigest(), data, checksum=None)
        at = "" if revision == "main" else f"@{revision}"
        return f"hf://{repository}{at}/{path}"

    def reply_to(self, request):
        target = request.target.partition("?")[0]
        routes = _BUCKET_TREE, _BUCKET_RESOLVE, _TREE, _CACHED, _RESOLVE
        match = next(filter(None, (route.fullmatch(target) for route in routes)))
        repository, revision, path = map(urllib.parse.unquote, match.groups())
        revision, is_bucket = revision or "main", repository.startswith("buckets/")
        is_allowed = not self.token or request.headers["Authorization"] == f"Bearer {self.token}"
        if not is_allowed or repository not in dict(self.repositories.keys()):
            if "Authorization" in request.headers:
                return _error(404, "RepoNotFound")
            headers = {"X-Error-Message": "Invalid username or password.", "Content-Length": 0}
            return Reply(401, headers)
        if (files := self.repositories.get((repository, revision))) is None:
            return _error(404, "RevisionNotFound")
        if match.re in {_TREE, _BUCKET_TREE}:
            return self._tree(request, files, path, _bucket_entry if is_bucket else _entry)
        if (data := files.get(path)) is None:
            return _error(404, "EntryNotFound")
        headers = {"X-Repo-Commit": _git_hash(repr(files).encode()[-99:]), "x-amz-request-id": None}
        if len(data) < _LARGE and not is_bucket:
            request.bucket, request.key = "bucket", _git_hash(data)
            reply = self._read(request)
            reply.headers |= headers | {"ETag": f'"{_git_hash(data)}"'}
            return reply
        name = hashlib.sha256(data).hexdigest()
        headers["Location"] = f"{self.storage.endpoint}/bucket/{name}?Signature={self.signature}"
        if "Range" in request.headers:
            headers["Location"] += f"&Range={urllib.parse.quote(request.headers['Range'])}"
        headers |= {"X-Linked-ETag": f'"{name}"', "X-Linked-Size": len(data), "Content-Length": 0}
        if is_bucket:
            headers |= {"X-Linked-ETag": f'"{_xet_hash(data)}"', "X-Xet-Hash": _xet_hash(data)}
        return Reply(302, headers)

    def _tree(self, request, files, folder, describe):
        entries, start = {}, f"{folder}/".lstrip("/")
        for path, data in files.items():
            if path.startswith(start):
                parts = path.removeprefix(start).split("/")
                deepest = len(parts) if request.query["recursive"].lower() == "true" else 1
                for depth in range(1, deepest + 1):
                    name = start + "/".join(parts[:depth])
                    entries[name] = describe(name, data if depth == len(parts) else None)
        if not entries:
            return _error(404, "EntryNotFound")
        ordered = sorted(entries.values(), key=lambda entry: (entry["type"], entry["path"]))
        end = (first := int(request.query.get("cursor", 0))) + self.page_size
        body = json.dumps(ordered[first:end]).encode()
        headers = {"Content-Length": len(body), "Content-Type": "application/json"}
        if end < len(ordered):
            query = urllib.parse.urlencode(request.query | {"cursor": end})
            following = f"{self.endpoint}{request.target.partition('?')[0]}?{query}"
            headers["Link"] = f'<{following}>; rel="next"'
        return Reply(200, headers, body)

    def _check_signature(self, request, reply):
        if request.query.get("Signature") != self.signature or "Authorization" in request.headers:
            reply.become_error(403, "AccessDenied")
        elif request.query.get("Range") not in {None, request.headers["Range"]}:
            reply.become_error(403, "InvalidRange")
        elif len(reply.body) > self.longest_reply:
            reply.become_error(400, "BadRequest")


def _git_hash(data):
    return hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()


def _xet_hash(data):
    """It only looks like Xet's: as long as a SHA-256, and not that of the bytes."""
    return hashlib.blake2s(data).hexdigest()


def _bucket_entry(path, data):
    if data is None:
        return {"type": "directory", "path": path}
    return {"type": "file", "path": path, "size": len(data), "xetHash": _xet_hash(data)}


def _entry(path, data):
    if data is None:
        return {"type": "directory", "oid": "0" * 40, "size": 0, "path": path}
    entry = {"type": "file", "oid": _git_hash(data), "size": len(data), "path": path}
    stored = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
    return entry | ({"lfs": stored} if len(data) >= _LARGE else {})


def _error(status, code):
    headers = {"X-Error-Code": code, "X-Error-Message": f"Scripted {code}", "Content-Length": 0}
    return Reply(status, headers)
