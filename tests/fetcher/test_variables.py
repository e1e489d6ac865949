"""What an operator can set without touching code."""

import pickle

import pytest

import safeclient
from safeclient._cli.main import main
from safeclient._fetcher.base import requests_of
from testbed import faults


def test_the_cache_follows_its_variables_unless_the_code_chooses(tmp_path, set_variables):
    set_variables(
        {
            "HOME": str(tmp_path),
            "SAFECLIENT_CACHE_DIR": " ~/a/b ",
            "SAFECLIENT_CACHE_LIMIT": "2 MiB\r",
        }
    )
    found = [safeclient.Cache(), safeclient.Cache(None, "1mb"), safeclient.Cache(tmp_path / "own")]
    expected = [(tmp_path / "a/b", 2**21), (tmp_path / "a/b", 2**20), (tmp_path / "own", 2**21)]
    assert [(each.directory, each.limit) for each in found] == expected
    assert safeclient.S3Fetcher().cache is None


def test_warming_takes_the_limit(scripted, tmp_path, monkeypatch):
    monkeypatch.setenv("SAFECLIENT_CACHE_LIMIT", "3mb")
    assert main(["cache", "warm", str(tmp_path), scripted.put("a", b"x")]) == 0
    assert safeclient._cache.cache.open_keeping_limit(tmp_path).stats().limit == 3 * 2**20


def test_the_timeout_replaces_only_the_default(scripted, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SAFECLIENT_TIMEOUT", " 0.3s")
    scripted.always(faults.silence())
    url, fetcher = scripted.put("a", b"x"), safeclient.Fetcher()
    for read in fetcher.get, lambda url: safeclient.download_file(url, tmp_path / "a"):
        with pytest.raises(safeclient.NoProgressError, match=r"0\.3 s"):
            read(url)
    assert main(["get", url, str(tmp_path / "a")]) == 1 and "0.3 s" in capsys.readouterr().err
    assert requests_of(safeclient.S3Fetcher(timeout=60)).timeout == 60
    monkeypatch.setenv("SAFECLIENT_TIMEOUT", "")
    assert requests_of(pickle.loads(pickle.dumps(fetcher))).timeout == 0.3
    assert requests_of(safeclient.S3Fetcher()).timeout == 60


@pytest.mark.parametrize(
    "name, value",
    [
        *[("SAFECLIENT_TIMEOUT", each) for each in ("soon", "0", "nan", "5ms")],
        *[("SAFECLIENT_CACHE_LIMIT", each) for each in ("", "lots", "50")],
        ("SAFECLIENT_CACHE_DIR", "s3://bucket"),
    ],
)
def test_a_bad_value_is_named(tmp_path, set_variables, name, value):
    set_variables(
        {"SAFECLIENT_CACHE_DIR": str(tmp_path), "SAFECLIENT_CACHE_LIMIT": "1mb", name: value}
    )
    with pytest.raises(safeclient.InvalidArgumentError, match=name):
        safeclient.S3Fetcher(cache=safeclient.Cache())
