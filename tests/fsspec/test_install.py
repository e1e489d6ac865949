import json
import os
import subprocess
import sys

import fsspec
import pytest

import safeclient
import safeclient.fsspec
from safeclient._cache.cache import store_of
from safeclient._installers.fsspec_schemes import install_from_the_variable
from tests.processes import DEADLINE, in_child

JOB = """
import multiprocessing, os, subprocess, sys

def read():
    import fsspec
    with fsspec.open("s3://bucket/key", "r") as file:
        print(file.read(), "torch" in sys.modules, flush=True)

if __name__ == "__main__":
    if sys.argv[1] == "read":
        sys.exit(read())
    import safeclient.fsspec

    def start(method, job):
        (child := multiprocessing.get_context(method).Process(target=job)).start()
        child.join()

    start("forkserver", int)  # it is running before the install
    keys = {"aws_access_key_id": "id", "aws_secret_access_key": "hunter2"}
    fetcher = safeclient.Fetcher(sys.argv[1], **(keys if sys.argv[2:] else {}))
    safeclient.fsspec.install(fetcher)
    for method in "fork", "spawn", "forkserver":
        start(method, read)
    subprocess.run([sys.executable, __file__, "read"], stderr=subprocess.STDOUT)
    print(os.environ["SAFECLIENT_FSSPEC"] if sys.argv[2:] else "")
"""


def python(*arguments, **variables):
    command, environment = [sys.executable, *arguments], os.environ | variables
    return subprocess.check_output(command, text=True, timeout=DEADLINE, env=environment)


@pytest.mark.parametrize("keys", [[], ["with keys"]])
def test_it_reaches_workers_however_they_are_started(scripted, tmp_path, keys):
    scripted.put("key", b"value")
    (tmp_path / "job.py").write_text(JOB)
    dead = {"AWS_ENDPOINT_URL": "http://127.0.0.1:9"}  # only that fetcher can read
    output = python(tmp_path / "job.py", scripted.endpoint, *keys, **dead)
    assert output.count("value False\n") == 4 - len(keys)
    if keys:
        assert "call install in this process too" in output
        assert json.loads(output.splitlines()[-1]) == {
            "schemes": ["s3", "s3a"],
            "fetcher": "withheld",
        }


def test_the_package_takes_nobodys_scheme_and_a_variable_does():
    code = (
        "import sys; print('safeclient' in sys.modules, 'boto3' in sys.modules); import fsspec;"
        "known = sys.modules['fsspec.registry'].known_implementations;"
        "print([name for name in known if 'safeclient' in known[name]['class']])"
    )
    assert python("-c", code) == "False False\n['safeclient']\n"
    loaded, names = python("-c", code, SAFECLIENT_FSSPEC=" S3, gs://").splitlines()
    assert (loaded, sorted(eval(names))) == (
        "False False",
        ["gcs", "gs", "s3", "s3a", "safeclient"],
    )


def test_without_a_fetcher_it_follows_the_environment(scripted, monkeypatch):
    def job():
        monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
        safeclient.fsspec.install()
        monkeypatch.setenv("AWS_ENDPOINT_URL", scripted.endpoint)
        return repr(fsspec.filesystem("s3").fetcher), os.environ["SAFECLIENT_FSSPEC"]

    fetcher, variable = in_child(job)
    assert scripted.endpoint in fetcher
    assert json.loads(variable) == {"schemes": ["s3", "s3a"], "fetcher": None}


@pytest.mark.parametrize("value", ["1", '{"schemes": 1}', "{"])
def test_a_mistake_in_the_variable_is_one_line_when_fsspec_is_imported(value):
    code = "import sys; print('started', file=sys.stderr); import fsspec; fsspec.open('memory://a')"
    environment = os.environ | {"SAFECLIENT_FSSPEC": value}
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, env=environment, capture_output=True, timeout=DEADLINE)
    first, second = done.stderr.decode().splitlines()
    assert (done.returncode, first) == (0, "started")
    assert second.startswith("SAFECLIENT_FSSPEC is ignored: ")


class WithoutAttributes(safeclient.Fetcher):
    pass


def through_the_variable(fetcher):
    safeclient.fsspec.install(fetcher)
    install_from_the_variable(fsspec)
    return fsspec.filesystem("s3").fetcher


@pytest.mark.parametrize("kind", [safeclient.S3Fetcher, safeclient.Fetcher, WithoutAttributes])
def test_the_variable_has_every_setting_and_the_jobs_start(scripted, tmp_path, monkeypatch, kind):
    monkeypatch.setenv("MOSAICML_STREAMING_AWS_REQUESTER_PAYS", "a,b")
    monkeypatch.setenv("AWS_USE_DUALSTACK_ENDPOINT", "false")
    named = {} if kind is safeclient.S3Fetcher else {"ignore_signatures": ["token"]}

    def whole(fetcher):
        cache, store = fetcher.cache, store_of(fetcher.cache)
        state = fetcher.__getstate__() | {"cache": (repr(cache), store.arguments, store.began)}
        return type(fetcher), state

    def job():
        cache = safeclient.Cache(tmp_path, "1mb", "lru", revalidate_after=5)
        given = kind(timeout=7, cache=cache, tags={"a": "b"}, cache_namespace="team", **named)
        found = through_the_variable(given)
        assert found is not given
        assert whole(found) == whole(given)

    in_child(job)


def test_a_subclasss_attributes_stay_out_of_the_variable(scripted):
    def job():
        fetcher = WithoutAttributes()
        fetcher.password = "hunter2"
        with pytest.raises(safeclient.InvalidArgumentError, match="call install in this process"):
            through_the_variable(fetcher)
        assert "hunter2" not in os.environ["SAFECLIENT_FSSPEC"]

    in_child(job)


def test_other_stores_are_taken_on_request(gs_root, az_root):
    def job():
        fsspec.register_implementation("gs", fsspec.get_filesystem_class("memory"), clobber=True)
        safeclient.fsspec.install(protocols="gs")
        safeclient.fsspec.install(protocols=["abfs"])
        for root in gs_root, az_root:
            with fsspec.open(root + "a/key", "w") as file:
                file.write("value")
            fs, path = fsspec.url_to_fs(root)
            assert fs.cat(f"{path}/*/*") == {f"{root[5:]}a/key": b"value"}
        assert fsspec.filesystem("gcs", token="anon").exists(gs_root + "a")
        with pytest.raises(safeclient.InvalidArgumentError, match="account_key"):
            fsspec.filesystem("az", account_key="x")
        with pytest.raises(safeclient.InvalidArgumentError, match="ftp"):
            safeclient.fsspec.install(protocols="ftp")

    in_child(job)
