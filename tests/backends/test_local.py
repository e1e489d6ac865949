import os

import pytest

import safeclient
from safeclient._concurrency.wait import block_on
from safeclient._fetcher.base import requests_of
from safeclient._fetcher.s3 import local_files
from safeclient._transfer.range_reader import RangeReader


def test_a_file_that_is_written_to_meanwhile_is_never_mixed(tmp_path):
    (path := tmp_path / "file").write_bytes(bytes(3 * 2**20))
    with RangeReader(requests_of(local_files).context_for(str(path))) as reader:
        block_on(reader.open())
        block_on(reader.read())
        os.truncate(path, 2**21)
        with pytest.raises(safeclient.ObjectChangedError):
            block_on(reader.read_all())


def test_a_file_that_the_kernel_makes_up_is_copied(tmp_path):
    safeclient.download_file("/proc/self/cmdline", tmp_path / "copy")
    assert b"\0" in (tmp_path / "copy").read_bytes()


def test_a_pipe_or_a_folder_is_refused_at_once(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for source in tmp_path / "pipe", tmp_path:
        with pytest.raises(safeclient.SafeClientError, match=r"regular file|directory"):
            safeclient.download_file(source, tmp_path / "copy")


def test_a_log_that_grows_is_copied_as_it_was(tmp_path):
    (path := tmp_path / "log").write_bytes(b"1" * 2**21)
    with RangeReader(requests_of(local_files).context_for(str(path))) as reader:
        block_on(reader.open())
        with open(path, "ab") as log:
            log.write(b"more")
        assert block_on(reader.read_all()) == b"1" * 2**21


def test_a_path_below_a_file_is_missing_for_delete_too(tmp_path):
    (tmp_path / "file").write_bytes(b"")
    assert not safeclient.Fetcher().exists(tmp_path / "file/below")
    safeclient.Fetcher().delete(tmp_path / "file/below")


@pytest.mark.parametrize("recursive", [True, False])
def test_a_listing_names_a_link_that_it_cannot_follow(tmp_path, recursive):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(safeclient.SafeClientError, match="cannot list"):
        list(safeclient.Fetcher().list(tmp_path, recursive=recursive))
