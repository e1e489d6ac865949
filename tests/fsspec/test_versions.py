"""Versioned buckets, as s3fs's `version_aware` has them."""

import pickle

import fsspec
import pytest

import safeclient
from safeclient import InvalidArgumentError
from safeclient.fsspec import FileSystem
from tests.data import noise


@pytest.fixture
def fs(bucket):
    aware = FileSystem(version_aware=True)
    assert not aware.is_bucket_versioned(bucket.name)
    aware.make_bucket_versioned(bucket.name)
    assert aware.is_bucket_versioned(bucket.name)
    return aware


def write(fs, path, *values):
    return [fs.pipe_file(path, value)["VersionId"] for value in values]


def test_each_way_to_name_a_version_reads_it(fs, bucket, tmp_path):
    path = f"{bucket.name}/set/key"
    old, new = write(fs, path, b"old", b"newer")
    named = f"{path}?versionId={old}"
    fs.get(path, tmp_path / "a", version_id=old)
    fs.get_file(named, tmp_path / "b")
    with fs.open(path, version_id=old) as file, fsspec.open(f"safeclient://{named}") as other:
        assert (file.read(), other.read(), file.version_id) == (b"old", b"old", old)
    assert [fs.cat(named), fs.cat_file(path, version_id=old), fs.cat([named])[named]] == [
        b"old"
    ] * 3
    assert [(tmp_path / name).read_bytes() for name in "ab"] == [b"old"] * 2
    assert fs.cat_ranges([named, path], 1, 3) == [b"ld", b"ew"]
    assert (fs.glob(named), fs.sizes([named, path])) == ([named], [3, 5])
    assert [fs.info(named)["VersionId"], fs.info(path)["VersionId"]] == [old, new]
    assert fs.split_path(named) == (bucket.name, "set/key", old)
    fs.rm(path)
    assert (fs.exists(path), fs.exists(named)) == (False, True)
    fs.copy(named, path)
    assert fs.cat(path) == b"old"
    fs.copy(path, f"{path}2", version_id=new)
    assert fs.cat(f"{path}2") == b"newer"


@pytest.mark.parametrize("cache_blocks", [False, True])
def test_a_cache_never_mixes_versions(bucket, tmp_path, cache_blocks):
    cache = safeclient.Cache(tmp_path, "10mb", revalidate_after=None)
    fs = FileSystem(safeclient.Fetcher(cache=cache), cache_blocks=cache_blocks, version_aware=True)
    path = f"{bucket.name}/key"

    def read(name):
        with fs.open(name) as file:
            return {fs.cat(name), fs.cat([name])[name], fs.cat_file(name, 0, 9), file.read()}

    for value in b"0", b"1":  # without versioning, each replaces the version "null"
        fs.pipe(path, value)
        assert read(f"{path}?versionId=null") == {value}
    fs.make_bucket_versioned(bucket.name)
    names = [f"{path}?versionId={each}" for each in write(fs, path, b"2", b"3")]
    FileSystem().pipe(names[0], b"a key of that name")
    for _ in range(2):
        assert [read(name) for name in (path, *names)] == [{b"3"}, {b"2"}, {b"3"}]
        assert FileSystem(fs.fetcher).cat(names[0]) == b"a key of that name"


def test_an_open_file_outlasts_a_write_of_its_key(fs, bucket):
    path = f"{bucket.name}/key"
    with fs.open(path, "wb") as written:
        written.write(data := noise(6 * 2**20))
    with fs.open(path) as file:
        file.read(1)
        fs.pipe(path, b"new")
        assert pickle.loads(pickle.dumps(file)).read() == file.read() == data[1:]
        assert file.version_id == written.version_id == file.info()["VersionId"]


def test_versions_are_listed(fs, bucket):
    root = f"{bucket.name}/set"
    ids = write(fs, f"{root}/a b", b"1", b"22")
    [longer], [gone] = write(fs, f"{root}/a bc", b"3"), write(fs, f"{root}/deep/gone", b"4")
    fs.rm(f"{root}/deep/gone")
    own = [f"{root}/a b?versionId={each}" for each in reversed(ids)]
    files = [*own, f"{root}/a bc?versionId={longer}"]
    assert fs.ls(f"{root}/a b", versions=True) == own
    assert fs.ls(root, versions=True) == [*files, f"{root}/deep"]
    assert fs.find(root, versions=True) == [*files, f"{root}/deep/gone?versionId={gone}"]
    assert [each["IsLatest"] for each in fs.ls(f"{root}/a b", True, versions=True)] == [True, False]
    current = {each["name"]: each.get("VersionId") for each in fs.ls(root, detail=True)}
    assert current.items() >= {f"{root}/a b": ids[1], f"{root}/a bc": longer}.items()
    assert fs.ls(root) == FileSystem().ls(root)
    assert [each["VersionId"] for each in fs.object_version_info(f"{root}/a b")] == ids[::-1]
    assert len(fs.object_version_info(root)) == 4


def test_a_version_is_never_changed_or_taken_for_another(fs, bucket):
    path, plain = f"{bucket.name}/key", FileSystem()
    old, new = write(fs, path, b"old", b"new")
    named = f"{path}?versionId={old}"
    for call in fs.rm, fs.rm_file, fs.touch, fs.setxattr, lambda name: fs.mv(name, f"{path}2"):
        with pytest.raises(InvalidArgumentError, match="only read"):
            call(named)
    for call in plain.cat, plain.open, plain.info, plain.exists, plain.rm, plain.url:
        with pytest.raises(InvalidArgumentError, match="version_aware=True"):
            call(named)
    with pytest.raises(InvalidArgumentError, match="contradicts"):
        fs.open(named, version_id=new)
    with pytest.raises(InvalidArgumentError, match="only for S3"):
        fs.cat_file("gs://bucket/key", version_id=old)
    assert len(fs.object_version_info(bucket.name)) == 2


def test_a_server_that_ignores_the_version_is_refused(scripted):
    fs, named = FileSystem(version_aware=True), scripted.put("key", b"newest") + "?versionId=1"
    for call in fs.cat, fs.open, fs.info, lambda name: fs.cp_file(name, "bucket/copy"):
        with pytest.raises(safeclient.TransferError, match="ignores version IDs"):
            call(named)


def test_a_version_goes_into_a_folder_under_its_keys_name(fs, bucket, tmp_path):
    path = f"{bucket.name}/a[1]"
    old, _ = write(fs, path, b"old", b"newer")
    [named] = fs.ls(f"{path}?versionId={old}")
    fs.get(path, f"{tmp_path}/0/", version_id=old)
    fs.get([named], f"{tmp_path}/1/")
    fs.get([named], [f"{tmp_path}/2/"])
    fs.copy(named, f"{bucket.name}/restored/")
    assert [(tmp_path / folder / "a[1]").read_bytes() for folder in "012"] == [b"old"] * 3
    assert fs.cat(named) == fs.cat_file(f"{bucket.name}/restored/a[1]") == b"old"


def test_a_listed_key_is_never_read_as_a_version(fs, bucket, tmp_path):
    folder = f"{bucket.name}/set"
    named = f"{folder}/key?versionId={write(fs, f'{folder}/key', b'old', b'new')[0]}"
    FileSystem().pipe(named, b"a key of that name")
    for call in (
        lambda: fs.mv(folder, f"file://{tmp_path}", recursive=True),
        lambda: fs.get(f"{folder}/*", f"{tmp_path}/"),
        lambda: fs.cat(folder, recursive=True),
    ):
        with pytest.raises(InvalidArgumentError, match="without version_aware"):
            call()
    assert (FileSystem().cat(named), list(tmp_path.iterdir())) == (b"a key of that name", [])
    fs.rm(folder, recursive=True)
    assert not fs.exists(folder)


def test_an_open_files_setxattr_is_only_for_the_current_version(fs, bucket):
    path = f"{bucket.name}/key"
    old, _ = write(fs, path, b"old", b"new")
    with fs.open(path, version_id=old) as file, pytest.raises(InvalidArgumentError, match="old"):
        file.setxattr(a="0")
    with fs.open(path) as file:
        file.setxattr(b="1")
        file.setxattr(c="2")
        assert file.metadata() == fs.metadata(path) == {"b": "1", "c": "2"}
        assert (file.getxattr("c"), file.read()) == ("2", b"new")
