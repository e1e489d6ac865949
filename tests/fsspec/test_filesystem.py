import gzip
import pickle
import threading
from pathlib import Path

import botocore
import fsspec
import pytest

import safeclient
from safeclient.fsspec import FileSystem
from testbed import faults
from tests.data import noise
from tests.pickles import names_in
from tests.processes import DEADLINE, in_child, in_children


@pytest.fixture
def fs(scripted, no_stalls):
    return FileSystem()


def stored(scripted):
    return {key: bytes(each.data) for (_, key), each in scripted.objects.items()}


@pytest.mark.parametrize(
    ("operation", "call"),
    [
        ("get", lambda fs, names, folder: fs.cat(names)),
        ("get", lambda fs, names, folder: fs.cat_ranges(names, 0, 1, on_error="raise")),
        ("get", lambda fs, names, folder: fs.sizes(names)),
        ("get", lambda fs, names, folder: fs.get("bucket/set/*", f"{folder}/back/")),
        ("put", lambda fs, names, folder: fs.put(str(folder), "bucket/new", recursive=True)),
        ("put", lambda fs, names, folder: fs.pipe(dict.fromkeys(names, b"new"))),
        ("copy", lambda fs, names, folder: fs.copy("bucket/set", "bucket/new", recursive=True)),
    ],
)
def test_bulk_calls_run_in_parallel(scripted, fs, tmp_path, operation, call):
    names = [scripted.put(f"set/{number}", b"x").removeprefix("s3://") for number in range(20)]
    for number in range(20):
        (tmp_path / str(number)).write_bytes(b"x")
    together, passed = threading.Barrier(20), []

    def wait_for_all(request, reply):
        if request.operation == operation and request.key[-1].isdigit() and len(passed) < 20:
            passed.append(together.wait(DEADLINE))

    scripted.always(wait_for_all)
    call(fs, names, tmp_path)
    assert len(passed) == 20
    assert len(scripted.requests) <= 20 * (1 + (operation == "copy")) + 4


def test_find_glob_du_and_rm_take_one_flat_listing(scripted, fs):
    for key in "set/", "set/a/b/c", "set/a/d", "set/e", "set/f/", "setting":
        scripted.put(key, b"" if key.endswith("/") else b"x")
    files = ["bucket/set/a/b/c", "bucket/set/a/d", "bucket/set/e"]
    folders = ["bucket/set", "bucket/set/a", "bucket/set/a/b", "bucket/set/f"]
    assert fs.find("s3://bucket/set/") == files
    assert fs.find("bucket/set", withdirs=True) == sorted(files + folders)
    assert fs.glob("bucket/set/a*/**/[cd]") == files[:2]
    assert fs.du("bucket/set") == 3
    assert [each.query.get("prefix") for each in scripted.requests] == ["set/"] * 2 + [
        "set/a",
        "set/",
    ]
    assert fs.find("bucket/set", maxdepth=2) == files[1:]
    assert fs.ls("bucket/set") == ["bucket/set/a", "bucket/set/e", "bucket/set/f"]
    assert (fs.ls("bucket/set/f"), fs.ls("bucket/set/e", True)) == ([], [fs.info("bucket/set/e")])
    assert fs.find("bucket/set", detail=True)[files[2]].items() <= fs.info(files[2]).items()
    scripted.forget()
    fs.rm("bucket/set", recursive=True)
    assert ([each.operation for each in scripted.requests], stored(scripted)) == (
        ["list", "get", "delete"],
        {"setting": b"x"},
    )


def test_an_outage_or_a_refusal_is_never_a_missing_file(scripted):
    fs, impatient = FileSystem(), FileSystem(safeclient.Fetcher(timeout=0.2))
    for each, fault, error in [
        (fs, faults.error(403, "AccessDenied"), PermissionError),
        (impatient, faults.error(503, "SlowDown"), TimeoutError),
    ]:
        scripted.always(fault)
        for call in each.exists, each.isdir, each.isfile, each.find, each.glob:
            with pytest.raises(error):
                call("bucket/key")
        with pytest.raises(error):
            list(each.walk("bucket/key"))
    for fault in faults.error(404, "NoSuchBucket"), faults.error(404, ""):
        scripted.always(fault)
        with pytest.raises(safeclient.TransferError):
            fs.cat_file("bucket/key")
    scripted.always()
    with pytest.raises(FileNotFoundError):
        fs.cat_file("bucket/key")


def test_ranges_and_errors_come_in_their_places(scripted, tmp_path, no_stalls):
    scripted.put("key", data := noise(3_000_000))
    fetcher = safeclient.Fetcher(cache=safeclient.Cache(tmp_path, "10mb"))
    for fs in FileSystem(), FileSystem(fetcher, cache_blocks=True):
        paths = ["bucket/key", "bucket/absent", "bucket/key", "bucket/key"]
        first, missing, *rest = fs.cat_ranges(paths, [-5, 0, 9, 7], [None, 1, 2_500_000, 3])
        assert [first, *rest] == [data[-5:], data[9:2_500_000], b""]
        assert isinstance(missing, FileNotFoundError)
    scripted.forget()
    assert fs.cat_file("bucket/key", 10, 2_000_000) == data[10:2_000_000]
    assert not scripted.requests
    assert fs.cat(paths, on_error="omit") == {"bucket/key": data}


@pytest.mark.parametrize("size", [5, 6 * 2**20])
@pytest.mark.parametrize(
    "opened",
    [
        lambda fs: fs.open("bucket/key", "w"),
        lambda fs: fs.open("bucket/key", "w", compression="gzip"),
        lambda fs: fsspec.open("safeclient://bucket/key", "w", compression="gzip"),
        lambda fs: fs.open("bucket/key", "a"),
    ],
)
def test_a_write_that_fails_stores_nothing(scripted, fs, opened, size):
    scripted.put("key", b"old")
    with pytest.raises(KeyError), opened(fs) as file:
        file.write("x" * size)
        raise KeyError
    assert (stored(scripted), scripted.writes.unfinished) == ({"key": b"old"}, {})
    with opened(fs) as file:
        file.write("new")
    data = stored(scripted)["key"]
    assert (gzip.decompress(data) if data[0] == 31 else data) in {b"new", b"oldnew"}


def write_five(fs, folder):
    (folder / "file").write_bytes(b"put")
    with fs.open("bucket/opened", "wb") as file:
        file.write(b"opened")
    with fs.open("bucket/zipped", "wb", compression="gzip") as file:
        file.write(b"zipped")
    fs.put(folder / "file", "bucket/put")
    fs.copy("bucket/old", "bucket/copied")
    fs.pipe("bucket/old", b"piped")


def test_a_transaction_stores_all_at_its_end(scripted, fs, tmp_path):
    scripted.put("old", b"old")
    with fs.transaction:
        write_five(fs, tmp_path)
        fs.touch("bucket/empty")
        assert stored(scripted) == {"old": b"old"}
    found = stored(scripted)
    assert gzip.decompress(found.pop("zipped")) == b"zipped"
    assert found == {
        "old": b"piped",
        "opened": b"opened",
        "put": b"put",
        "copied": b"old",
        "empty": b"",
    }


@pytest.mark.parametrize("failure", ["raised", "swallowed", "removal"])
def test_a_transaction_that_fails_stores_nothing(scripted, fs, tmp_path, caplog, failure):
    scripted.put("old", b"old")
    scripted.always(faults.on_key("denied", faults.error(403, "AccessDenied")))
    with pytest.raises(safeclient.SafeClientError), fs.transaction:
        write_five(fs, tmp_path)
        try:
            fs.rm("bucket/old") if failure == "removal" else fs.pipe("bucket/denied", b"x")
        except PermissionError:
            if failure == "raised":
                raise
    assert (stored(scripted), scripted.writes.unfinished) == ({"old": b"old"}, {})
    assert caplog.text.count("a write was denied") == (failure != "removal")
    fs.pipe("bucket/after", b"")
    assert "after" in stored(scripted)


def test_a_transaction_takes_in_the_blocks_and_filesystems_inside_it(scripted, fs):
    with pytest.raises(KeyError), fs.transaction:
        fs.pipe("bucket/outer", b"x")
        with fs.transaction, fsspec.open("safeclient://bucket/inner", "w") as file:
            file.write("x")
        in_child(fs.pipe, "bucket/workers own", b"x")
        with pytest.raises(safeclient.InvalidArgumentError, match="already"):
            fs.open("bucket/outer", "ab")
        raise KeyError
    with pytest.raises(safeclient.InvalidArgumentError, match="still open"), fs.transaction:
        (file := fs.open("bucket/workers own", "w")).write("held by the wrapper")
    assert stored(scripted) == {"workers own": b"x"}


def test_folders_are_made_moved_and_removed(scripted, fs):
    fs.makedirs("bucket/made/below")
    assert (FileSystem().isdir("bucket/made"), stored(scripted)) == (True, {})
    fs.rm("bucket/made", recursive=True)
    assert not fs.exists("bucket/made/below")
    for key in "x", "x/", "set/a", "set/empty/", "other/a":
        scripted.put(key, b"")
    fs.rm(("bucket/x/",))
    with pytest.raises(safeclient.InvalidArgumentError, match="same name"):
        fs.mv(["bucket/set/a", "bucket/other/a"], "bucket/both/")
    fs.mv("bucket/set", "bucket/moved", recursive=True)
    assert sorted(stored(scripted)) == ["moved/a", "moved/empty/", "other/a", "x"]


def test_appending_keeps_the_content_type_and_the_metadata(bucket):
    url = bucket.put("key", b"1", ContentType="a/b", Metadata={"run": "7"})
    with FileSystem().open(url, "ab") as file:
        file.write(b"2")
    found = bucket.server.client.get_object(Bucket=bucket.name, Key="key")
    assert (found["Body"].read(), found["ContentType"], found["Metadata"]) == (
        b"12",
        "a/b",
        {"run": "7"},
    )


def test_a_profile_brings_its_own_endpoint(scripted, monkeypatch, tmp_path):
    keys = "aws_access_key_id = id\naws_secret_access_key = dummy"
    (tmp_path / "config").write_text(
        f"[default]\nendpoint_url = http://127.0.0.1:9\n"
        f"[profile other]\nendpoint_url = {scripted.endpoint}\n{keys}"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert scripted.endpoint in repr(FileSystem(profile="other").fetcher)
    chosen = safeclient.Fetcher("http://127.0.0.1:7")
    assert "http://127.0.0.1:7" in repr(FileSystem(chosen, profile="other").fetcher)


def test_mv_removes_only_what_it_has_copied(scripted, fs):
    for key in "set/a", "set/c", "set/deep/b":
        scripted.put(key, b"x")
    fs.mv("bucket/set/a", "s3://bucket/set/a")
    fs.mv("bucket/set/a", "bucket/set/")
    fs.mv("bucket/set", "bucket/moved", recursive=True, maxdepth=1)
    assert sorted(stored(scripted)) == ["moved/a", "moved/c", "set/deep/b"]


def test_a_recursive_copy_does_not_take_a_lost_upload_for_a_missing_source(scripted, fs):
    scripted.put("set/a", b"x")
    scripted.always(faults.on("copy", faults.error(404, "NoSuchUpload")))
    with pytest.raises(safeclient.NotFoundError, match="NoSuchUpload"):
        fs.copy("bucket/set", "bucket/copy", recursive=True)


def test_a_key_cannot_climb_out_of_the_folder(scripted, fs, tmp_path):
    scripted.put("set/../../out", b"x")
    with pytest.raises(safeclient.InvalidArgumentError, match="outside"):
        fs.get("bucket/set", str(tmp_path / "a/b"), recursive=True)
    assert not list(tmp_path.iterdir())


def test_a_filesystem_and_its_open_file_cross_a_fork_and_a_pickle(scripted, fs, monkeypatch):
    scripted.put("key", data := noise(3_000_000))
    with fs.open("bucket/key") as file:
        file.read(5)
        monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
        assert in_children(2, lambda: file.read() + fs.cat("bucket/key")) == [data[5:] + data] * 2
        assert in_child(type(file).read, file, method="spawn") == file.read() == data[5:]
    assert pickle.loads(pickle.dumps(fs)) == fs != FileSystem()


def test_a_stored_pickle_still_loads():
    data = Path(__file__).with_name("filesystems-v1.pickle").read_bytes()
    assert [fs.protocol[0] for fs in pickle.loads(data)] == [
        "safeclient",
        "s3",
        "gs",
        "abfs",
        "hf",
        "https",
    ]
    assert not [
        name for name in names_in(pickle.dumps(pickle.loads(data))) if "safeclient._" in name
    ]


def test_the_whole_url_of_any_store_is_a_path(gs_root, az_root, hub, scripted, tmp_path):
    fs = fsspec.filesystem("safeclient")
    hub.add("datasets/o/n", "data/0.csv", b"hub")
    fs.copy("hf://datasets/o/n/data/*.csv", gs_root)
    fs.mv(gs_root + "0.csv", az_root + "moved/")
    assert fs.glob(az_root + "**/*.csv") == [az_root + "moved/0.csv"]
    with fsspec.open(f"safeclient://{az_root}moved/0.csv") as file:
        assert (file.read(), fs.exists(gs_root + "0.csv")) == (b"hub", False)
    scripted.put("key", b"web")
    fs.get(signed := f"{scripted.endpoint}/bucket/key?sig=1", tmp_path / "file")
    assert fs.cat(signed) == (tmp_path / "file").read_bytes() == b"web"
    fs.copy(signed, gs_root + "copied")
    fs.get([signed], tmp_path / "many")
    assert (fs.ls(gs_root), (tmp_path / "many/key").exists()) == ([gs_root + "copied"], True)
    assert (fs.glob(signed), fs.size(signed)) == ([signed], 3)


def test_s3fss_options_are_honoured(scripted, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    fetcher = safeclient.Fetcher(cache=safeclient.Cache(tmp_path, "1mb"))
    fs = FileSystem(
        fetcher,
        key="own-id",
        secret="own-secret",
        token="own-token",
        use_ssl=False,
        requester_pays=True,
        client_kwargs={"endpoint_url": scripted.endpoint, "region_name": "eu-west-1"},
        config_kwargs={"s3": {"addressing_style": "path"}, "max_pool_connections": 5},
        s3_additional_kwargs={"ServerSideEncryption": "AES256", "Tagging": "a=b"},
        default_block_size=5,
        version_aware=False,
        session=None,
        asynchronous=True,
    )
    with fs.open("bucket/key", "wb", ContentType="a/b", block_size=7) as file:
        file.write(b"value")
    headers = scripted.requests[0].headers
    assert "own-id/" in headers["Authorization"] and "/eu-west-1/" in headers["Authorization"]
    names = "security-token", "request-payer", "server-side-encryption", "tagging"
    assert [headers[f"x-amz-{name}"] for name in names] == [
        "own-token",
        "requester",
        "AES256",
        "a=b",
    ]
    assert (headers["Content-Type"], fs.fetcher.cache) == ("a/b", fetcher.cache)
    for options in {"anon": True}, {"config_kwargs": {"signature_version": botocore.UNSIGNED}}:
        assert FileSystem(fs.fetcher, **options).size("bucket/key") == 5
        assert "Authorization" not in scripted.requests[-1].headers


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"config_kwargs": {"request_checksum_calculation": "no"}}, "request_checksum_calculation"),
        ({"s3_additional_kwargs": {"ACL": "open"}}, "ACL"),
        ({"session": object()}, "session"),
        ({"s3_additional_kwargs": {"SSECustomerKey": "hunter2"}}, "SSECustomerKey"),
        ({"config_kwargs": {"signature_version": "s3"}}, "signature_version"),
        ({"client_kwargs": {"endpoint": "x"}}, "client_kwargs.endpoint"),
        (
            {"endpoint_url": "http://a", "client_kwargs": {"endpoint_url": "http://b"}},
            "endpoint_url",
        ),
        ({"anno": True}, "anno"),
        ({"cache_blocks": True}, "cache_blocks"),
    ],
)
def test_one_that_cannot_be_is_refused_by_name(options, name):
    with pytest.raises(safeclient.InvalidArgumentError, match=name) as raised:
        FileSystem(**options)
    assert "hunter2" not in str(raised.value)
