"""The rest of what s3fs documents: buckets, attributes, signed URLs and options."""

import datetime
import io
import logging
import pickle
import urllib.request
from unittest import mock

import fsspec
import pytest

import safeclient
from safeclient import InvalidArgumentError
from safeclient.fsspec import FileSystem, _options
from testbed import faults
from testbed.servers import Moto


@pytest.fixture
def fs(bucket):
    return FileSystem()


@pytest.fixture
def with_acls(tmp_path, monkeypatch):
    """MinIO has none."""
    with Moto(tmp_path) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        yield server.new_bucket()


def head(bucket, key):
    return bucket.server.client.head_object(Bucket=bucket.name, Key=key)


def language_of(fs, url):
    with fs.fetcher.open(url) as file:
        return file.raw.version.headers.get("content-language")


def test_buckets_are_made_listed_and_removed(fs, bucket):
    first, second = f"{bucket.name}-1", f"{bucket.name}-2"
    with pytest.raises(FileNotFoundError, match="create_parents"):
        fs.mkdir(f"{first}/folder", create_parents=False)
    fs.mkdir(first)
    fs.makedirs(f"{second}/folder", exist_ok=True)
    assert {bucket.name, first, second} <= set(fs.ls(""))
    with pytest.raises(FileExistsError):
        fs.mkdir(first)
    fs.pipe({f"{first}/key": b"x", f"{second}/key": b"x"})
    with pytest.raises(OSError, match="not empty"):
        fs.rmdir(first)
    fs.mv(f"{first}/key", f"{first}/folder/key")
    fs.rm(f"{first}/folder/", recursive=True)
    assert fs.ls(first) == []
    fs.rmdir(first)
    assert fs.rm(second, recursive=True) == [f"{second}/key"]
    assert not {first, second} & set(fs.ls("s3://"))
    assert not fs.exists(f"{second}/folder")


def test_rm_keeps_a_bucket_that_was_made_elsewhere(fs, bucket):
    bucket.put("key", b"x")
    fs.makedirs(bucket.name, exist_ok=True)
    fs.rm(bucket.name, recursive=True)
    assert fs.ls(bucket.name) == []


def test_making_folders_looks_for_their_bucket_only_once(scripted):
    fs = FileSystem()
    fs.mkdir("bucket", exist_ok=True)
    scripted.forget()
    fs.mkdir("bucket/a")
    fs.mkdir("bucket/b", create_parents=False, mode=0o777)
    fs.makedirs("bucket/c")
    fs.makedirs("bucket/d", exist_ok=True)
    assert not scripted.requests


def test_a_new_filesystem_makes_a_bucket_that_has_gone(bucket):
    for _ in range(2):
        FileSystem().mkdir(f"{bucket.name}/folder")
        assert FileSystem().exists(bucket.name)
        bucket.server.client.delete_bucket(Bucket=bucket.name)
    FileSystem().mkdir(bucket.name)


def test_setxattr_changes_nothing_if_an_outage_hides_the_acl(scripted, monkeypatch):
    outage = mock.AsyncMock(side_effect=safeclient.TransferError("no reply in time"))
    monkeypatch.setattr("safeclient._backends.s3.metadata.perform", outage)
    with pytest.raises(safeclient.TransferError):
        FileSystem().setxattr(scripted.put("key", b"x"), run="7")
    assert [call.args[2] for call in outage.call_args_list] == ["get_object_acl"]


def test_a_role_that_only_writes_can_call_makedirs(scripted):
    scripted.always(faults.on("list", faults.error(403, "AccessDenied")))
    with fsspec.open("safeclient://bucket/new/key", "wb") as file:
        file.write(b"x")
    assert list(scripted.objects) == [("bucket", "new/key")]


@pytest.mark.parametrize("recursive", [False, True])
@pytest.mark.parametrize("end", ["", "/"])
def test_a_touched_folder_is_removed(fs, bucket, recursive, end):
    fs.touch(bucket.url("sub/"))
    assert fs.isdir(bucket.url("sub"))
    fs.rm(bucket.url("sub") + end, recursive=recursive)
    assert not fs.exists(bucket.url("sub"))


def test_attributes_are_read_and_changed(fs, bucket):
    path = bucket.url("key")
    kept = {"ContentType": "a/b", "CacheControl": "no-cache", "StorageClass": "REDUCED_REDUNDANCY"}
    fs.pipe(path, b"x", Metadata={"run_id": "7", "old": "1", "same": "s"}, Tagging="a=b", **kept)
    info, [listed] = fs.info(path), fs.ls(bucket.name, detail=True)
    assert (info["ContentType"], info["Metadata"]["run_id"]) == ("a/b", "7")
    assert info["StorageClass"] == listed["StorageClass"] == "REDUCED_REDUNDANCY"
    assert (fs.getxattr(path, "run_id"), fs.getxattr(path, "absent")) == ("7", None)
    fs.setxattr(path, run_id="8", old=None)
    fs.put_tags(path, {"c": "d"}, mode="m")
    with fs.open(path, "ab") as file:
        file.write(b"y")
    with fs.open(path) as file:
        assert file.metadata() == {"run-id": "8", "same": "s"}
        assert (file.info(), file.bucket, file.key) == (fs.info(path), bucket.name, "key")
    assert head(bucket, "key").items() >= kept.items()
    assert fs.get_tags(path) == {"a": "b", "c": "d"}
    fs.put_tags(path, {"e": "f"})
    assert fs.get_tags(path) == {"e": "f"}


def test_other_stores_keep_a_writes_headers(gs_root, az_root):
    fs = FileSystem()
    for root in gs_root, az_root:
        fs.pipe(root + "a", b"x", ContentType="a/b", ContentLanguage="de", Metadata={"a_b": "1"})
        fs.copy(root + "a", root + "b", ContentLanguage="fr")
        assert (fs.info(root + "b")["ContentType"], fs.metadata(root + "b")) == (
            "a/b",
            {"a_b": "1"},
        )
        languages = [language_of(fs, root + name) for name in "ab"]
        assert languages == ["de", "fr"]


def test_an_archived_object_is_described(scripted):
    url = scripted.put("key", b"cold")
    archived = faults.error(403, "InvalidObjectState")
    scripted.always(lambda r, reply: r.method == "GET" and r.key and archived(r, reply))
    assert (FileSystem().size(url), FileSystem().isfile(url)) == (4, True)


@pytest.mark.parametrize("size", [1, pytest.param(17 * 2**20, marks=pytest.mark.long)])
def test_a_writes_options_reach_every_kind_of_write(scripted, tmp_path, size):
    scripted.put("source", data := bytes(size))
    (tmp_path / "file").write_bytes(data)
    defaults = {"ACL": "bucket-owner-full-control", "CacheControl": "no-cache"}
    fs = pickle.loads(pickle.dumps(FileSystem(s3_additional_kwargs=defaults)))
    rare = {"WebsiteRedirectLocation": "/new", "Expires": datetime.datetime(2030, 1, 1)}
    for more in {}, {"acl": "private", **rare}:
        scripted.forget()
        fs.pipe("bucket/piped", data, **more)
        fs.put(tmp_path / "file", "bucket/put", **more)
        fs.copy("bucket/source", "bucket/copied", **more)
        fs.touch("bucket/folder/", **more)
        with fs.open("bucket/opened", "wb", **more) as file:
            file.write(data)
        first = {r.key: r.headers for r in scripted.requests if "x-amz-acl" in r.headers}
        assert set(first) == {"piped", "put", "copied", "folder/", "opened"}
        for headers in first.values():
            assert headers["x-amz-acl"] == more.get("acl", defaults["ACL"])
            assert headers["cache-control"] == "no-cache"
            assert ("expires" in headers) == ("x-amz-website-redirect-location" in headers)
            assert ("expires" in headers) == bool(more)


@pytest.mark.long
def test_acls_are_set_and_kept(with_acls):
    fs, client, name = FileSystem(), with_acls.server.client, with_acls.name

    def is_public(key):
        return "AllUsers" in str(client.get_object_acl(Bucket=name, Key=key)["Grants"])

    fs.pipe(f"{name}/set/a", b"x", ACL="public-read")
    fs.pipe(f"{name}/set/b", b"x")
    fs.setxattr(f"{name}/set/a", run="7")
    assert (is_public("set/a"), is_public("set/b")) == (True, False)
    fs.chmod(f"{name}/set", "public-read", recursive=True)
    fs.chmod(f"{name}/set/a", "private")
    assert (is_public("set/a"), is_public("set/b")) == (False, True)
    fs.mkdir("shared", acl="public-read", region_name="eu-west-1")
    assert "AllUsers" in str(client.get_bucket_acl(Bucket="shared")["Grants"])
    assert client.get_bucket_location(Bucket="shared")["LocationConstraint"] == "eu-west-1"


def test_a_signed_url_needs_no_keys(fs, bucket):
    path = bucket.url("a b/é+.txt")
    upload = urllib.request.Request(fs.url(path, client_method="put_object"), b"x", method="PUT")
    urllib.request.urlopen(upload).close()
    signed = fs.sign(path, expiration=900, ResponseContentType="a/b")
    with urllib.request.urlopen(signed) as reply:
        assert (reply.read(), reply.headers["content-type"]) == (b"x", "a/b")
    assert "X-Amz-Expires=900" in signed
    with pytest.raises(InvalidArgumentError, match="a week"):
        fs.url(path, expires=10**7)
    with pytest.raises(InvalidArgumentError, match="Wrong"):
        fs.url(path, Wrong=1)


def test_unfinished_uploads_are_listed_and_cleared(fs, bucket):
    bucket.server.client.create_multipart_upload(Bucket=bucket.name, Key="key")
    assert [each["Key"] for each in fs.list_multipart_uploads(bucket.name)] == ["key"]
    fs.clear_multipart_uploads(bucket.name)
    assert fs.list_multipart_uploads(bucket.name) == []


def test_the_checksum_switches_are_honoured(scripted, no_stalls):
    def sent(fs):
        scripted.forget()
        fs.pipe("bucket/key", b"x")
        fs.cat("bucket/key")
        put, get = scripted.requests[0], scripted.requests[-1]
        return "x-amz-checksum-crc32" in put.headers, "x-amz-checksum-mode" in get.headers

    for name, expected in [
        ("request_checksum_calculation", (False, True)),
        ("response_checksum_validation", (True, False)),
    ]:
        fs = FileSystem(config_kwargs={name: "when_required"})
        derived = FileSystem(fs.fetcher, key="id", secret="other")
        assert sent(fs) == sent(pickle.loads(pickle.dumps(fs))) == sent(derived) == expected
        assert sent(FileSystem(fs.fetcher, config_kwargs={name: "when_supported"})) == (True, True)
    assert sent(FileSystem()) == (True, True)


def test_blocks_and_open_files_are_read_as_in_s3fs(scripted):
    fs, url = FileSystem(), scripted.put("key", b"ab\ncd--ef")
    assert [fs.read_block(url, 99, 5), fs.read_block(url, 99, None, b"\n")] == [b"", b""]
    assert [fs.read_block(url, 7, 99), fs.read_block(url, 0, 1, b"\n")] == [b"ef", b"ab\n"]
    with fs.open(url, size=9, requester_pays=True) as file:
        assert [file.readuntil(b"--", 2), file.readuntil(b"--")] == [b"ab\ncd--", b"ef"]
    assert scripted.requests[-1].headers["x-amz-request-payer"] == "requester"
    fs.get_file(url, outfile=(target := io.BytesIO()))
    fs.merge("bucket/twice", [url, url])
    assert fs.cat("bucket/twice") == target.getvalue() * 2


def test_a_callback_gets_a_branch_for_each_file(scripted, tmp_path):
    branches = []

    class Branching(fsspec.Callback):
        def branched(self, source, destination, **options):
            branches.append(branch := fsspec.Callback())
            return branch

    (tmp_path / "file").write_bytes(b"123")
    FileSystem().put(tmp_path / "file", "bucket/key", callback=Branching())
    FileSystem().get("bucket/key", tmp_path / "back", callback=Branching())
    assert [(each.size, each.value) for each in branches] == [(3, 3)] * 2


def test_current_and_connect_follow_the_program(scripted, monkeypatch):
    fs = FileSystem(requester_pays=True)
    assert FileSystem.current() is fs
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    fs.connect(refresh=True)
    assert (fs.endpoint_url, fs.get_delegated_s3pars()) == ("http://127.0.0.1:9", {"anon": False})


@pytest.mark.parametrize(
    ("words", "call"),
    [
        ("'ACL' is only for S3", lambda fs: fs.pipe("gs://bucket/key", b"", acl="private")),
        ("acl is only for S3", lambda fs: fs.mkdir("gs://bucket", acl="private")),
        ("signed URL is only for S3", lambda fs: fs.sign("az://container/key")),
        ("get_tags is only for S3", lambda fs: fs.get_tags("gs://bucket/key")),
        ("use copy", lambda fs: fs.setxattr("gs://bucket/key", a="b")),
        ("version_aware", lambda fs: safeclient.fsspec._Gcs(version_aware=True)),
        ("'project'.*variables", lambda fs: safeclient.fsspec._Gcs(project="p")),
        ("SSECustomerKey.*client", lambda fs: fs.pipe("bucket/new", b"", SSECustomerKey="k")),
        ("preserve_etag", lambda fs: fs.copy("bucket/key", "bucket/new", preserve_etag=True)),
        ("'data'.*pipe_file", lambda fs: fs.touch("bucket/new", data=b"x")),
        ("size=5", lambda fs: fs.open("bucket/key", size=5)),
        ("IfMatch", lambda fs: fs.lexists("bucket/key", IfMatch="1")),
        ("IfMatch", lambda fs: fs.expand_path("bucket/key", IfMatch="1")),
        ("new bucket", lambda fs: fs.mkdir("bucket/folder", acl="private")),
        ("'ACL'.*acl=", lambda fs: fs.mkdir("other", ACL="public-read")),
        ("'GrantRead'", lambda fs: fs.chmod("bucket/key", "private", GrantRead="id=1")),
        ("name a bucket", lambda fs: fs.walk("")),
        ("sts", lambda fs: FileSystem(key="id", secret="own").get_delegated_s3pars()),
    ],
)
def test_what_cannot_be_done_is_refused_with_the_way_round(scripted, words, call):
    scripted.put("key", b"x")
    with pytest.raises(InvalidArgumentError, match=words):
        call(FileSystem())
    assert list(scripted.objects) == [("bucket", "key")]


def test_s3fss_client_is_refused_with_the_way_round():
    with pytest.raises(AttributeError, match=r"safeclient\.client"):
        FileSystem().call_s3("list_buckets")


def test_an_option_that_changes_no_result_is_logged_once(scripted, caplog):
    _options.note_unused.cache_clear()
    caplog.set_level(logging.INFO, "safeclient")
    for _ in range(2):
        FileSystem(max_concurrency=2).open(scripted.put("key", b""), cache_type="none").close()
    assert [caplog.text.count(name) for name in ("max_concurrency", "cache_type")] == [1, 1]
