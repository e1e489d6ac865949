import logging
import os
import pickle
import re
import threading
import time

import pytest

import safeclient
from safeclient._auth.credentials import schedule
from testbed import faults
from testbed.credential_sources import write_process_profile
from testbed.environment import ACCESS_KEY, SECRET_KEY
from tests.processes import (
    DEADLINE,
    eventually,
    in_background,
    in_child,
    in_children,
    in_threads,
)

both_paths = pytest.mark.parametrize("direct", [True, False], ids=["direct", "botocore"])


def key_of(request):
    return re.search("Credential=([^/]+)", request.headers["Authorization"])[1]


def refuse(is_refused, status, code):
    return lambda request, reply: is_refused(key_of(request)) and reply.become_error(status, code)


@pytest.fixture(autouse=True)
def patient_lookups(monkeypatch):
    """botocore asks a container's agent again after 2 s, and the late reply counts as a lookup."""
    monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.TIMEOUT_SECONDS", DEADLINE)


@pytest.fixture
def url(scripted):
    return scripted.put("key", b"value")


@pytest.mark.parametrize(
    ("lifetime", "refresh_at", "usable_until"),
    [(3600, 2700, 3570), (600, 300, 570), (10, 5, 9), (-1200, 5, 5)],
)
def test_keys_are_refreshed_well_before_they_expire(lifetime, refresh_at, usable_until):
    assert schedule(0, lifetime) == (refresh_at, usable_until)


def test_one_lookup_serves_all_threads_and_children(bucket, no_keys, tmp_path, monkeypatch):
    # botocore itself would run the process on every request for keys this short-lived.
    config, runs = write_process_profile(tmp_path, ACCESS_KEY, SECRET_KEY, lifetime=600)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    url = bucket.put("key", b"value")
    s3, fetcher = safeclient.client("s3"), safeclient.S3Fetcher()

    def read():
        return s3.get_object(Bucket=bucket.name, Key="key")["Body"].read() + fetcher.get(url)

    assert in_children(4, in_threads, 4, read) == [[b"valuevalue"] * 4] * 4
    assert in_threads(4, read) == [b"valuevalue"] * 4
    assert runs.read_text() == "run\n"


def test_expiring_keys_are_refreshed_in_parent_and_children(scripted, url, credential_server):
    credential_server.lifetime = 1.5
    s3, fetcher = safeclient.client("s3"), safeclient.S3Fetcher()

    def outlive_two_sets_of_keys():
        seen, signed_with = set(), set()
        while len(seen) < 3 or len(signed_with) < 3:
            reply = s3.get_object(Bucket="bucket", Key="key")
            assert fetcher.get(url) == reply["Body"].read()
            signed_with.add(reply["Metadata"]["key"])
            seen.add(safeclient.get_session().get_credentials().access_key)
            time.sleep(0.05)

    scripted.always(lambda *both: faults.header("x-amz-meta-key", key_of(both[0]))(*both))
    started = time.monotonic()
    fetcher.get(url)
    parents = in_background(outlive_two_sets_of_keys)
    in_children(4, outlive_two_sets_of_keys)
    parents.result(DEADLINE)
    assert len({key_of(request) for request in scripted.requests}) >= 3
    assert credential_server.lookups <= (time.monotonic() - started) / 0.75 + 2


def test_a_child_forked_during_a_lookup_works(url, credential_server):
    asked, forked = threading.Event(), threading.Event()
    credential_server.before_reply = lambda: (asked.set(), forked.wait(DEADLINE), None)[2]
    fetcher = safeclient.S3Fetcher()
    parents = in_background(fetcher.get, url)
    assert asked.wait(DEADLINE)
    os.register_at_fork(after_in_parent=forked.set)
    assert in_child(fetcher.get, url) == parents.result(DEADLINE) == b"value"
    assert credential_server.lookups == 1


@pytest.mark.parametrize("source", ["container", "instance"])
def test_a_throttled_source_is_retried(
    scripted, url, credential_server, source, request, monkeypatch
):
    if source == "instance":
        monkeypatch.setenv("AWS_METADATA_SERVICE_TIMEOUT", str(DEADLINE))
        request.getfixturevalue("instance_role")
    refusals = [429] * 4
    credential_server.before_reply = lambda: refusals.pop() if refusals else None
    fetcher = safeclient.S3Fetcher()
    fetcher._endpoint.route("bucket")  # spares each child the building of a client
    assert in_children(8, fetcher.get, url) == [b"value"] * 8
    assert credential_server.lookups == 1
    assert {key_of(each) for each in scripted.requests} == {"key-1"}


def test_a_source_that_hangs_cannot_outlast_the_timeout(url, credential_server):
    released = threading.Event()
    credential_server.before_reply = lambda: (released.wait(DEADLINE), None)[1]
    with pytest.raises(TimeoutError, match="no credentials in time"):
        safeclient.S3Fetcher(timeout=0.3).get(url)
    released.set()
    eventually(lambda: credential_server.lookups)


def test_a_failed_refresh_keeps_keys_that_still_work(url, no_keys, tmp_path, monkeypatch, caplog):
    config, _ = write_process_profile(tmp_path, "key", "secret", lifetime=3600)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    fetcher = safeclient.S3Fetcher()
    fetcher.get(url)
    (tmp_path / "credentials.py").write_text("raise SystemExit('the vault is sealed')")
    real_time = time.time
    monkeypatch.setattr(time, "time", lambda: real_time() + 3000)
    eventually(lambda: fetcher.get(url) and "the vault is sealed" in caplog.text)
    assert fetcher.get(url) == b"value"


@both_paths
@pytest.mark.parametrize(("status", "code"), [(400, "ExpiredToken"), (403, "InvalidAccessKeyId")])
def test_refused_keys_are_looked_up_again(scripted, url, credential_server, direct, status, code):
    scripted.always(refuse(lambda key: key == "key-1", status, code))
    fetcher = safeclient.S3Fetcher(direct=direct)
    assert in_threads(8, lambda: (fetcher.get(url), fetcher.stat(url).size)) == [(b"value", 5)] * 8
    assert credential_server.lookups == 2


@both_paths
def test_a_rewritten_credentials_file_is_read_again(scripted, url, no_keys, tmp_path, direct):
    def write(key):
        text = f"[default]\naws_access_key_id = {key}\naws_secret_access_key = secret\n"
        (tmp_path / "credentials").write_text(text)

    write("old")
    fetcher = safeclient.S3Fetcher(direct=direct)
    fetcher.get(url)
    # The new keys come only after the old ones have been refused twice.
    scripted.always(refuse(lambda key: key == "old", 400, "ExpiredToken"))
    scripted.then(None, lambda request, reply: write("new"))
    assert fetcher.get(url) == b"value"
    assert [key_of(request) for request in scripted.requests] == ["old", "old", "old", "new"]


@both_paths
def test_wrong_keys_fail_at_once_and_never_go_anonymous(scripted, url, direct):
    scripted.always(faults.error(403, "InvalidAccessKeyId"))
    with pytest.raises(safeclient.CredentialsError, match="InvalidAccessKeyId"):
        safeclient.S3Fetcher(direct=direct).get(url)
    assert [key_of(request) for request in scripted.requests] == [ACCESS_KEY]


@both_paths
def test_missing_keys_fail_without_a_request(scripted, url, no_keys, direct):
    with pytest.raises(PermissionError, match=r"s3://bucket/key.*no usable credentials"):
        safeclient.S3Fetcher(direct=direct).get(url)
    assert not scripted.requests
    assert safeclient.S3Fetcher(direct=direct, anonymous=True).get(url) == b"value"
    assert "Authorization" not in scripted.requests[0].headers


def test_each_fetcher_keeps_its_profile_after_spawn(scripted, url, no_keys, tmp_path):
    (tmp_path / "credentials").write_text(
        "".join(f"[{p}]\naws_access_key_id = {p}\naws_secret_access_key = s\n" for p in "ab")
    )
    fetchers = [safeclient.S3Fetcher(profile=profile) for profile in "ab"]
    in_child(_get_with_each, fetchers, url, method="spawn")
    assert [key_of(request) for request in scripted.requests] == ["a", "b"]


def _get_with_each(fetchers, url):
    return [fetcher.get(url) for fetcher in fetchers]


def test_a_fetcher_keeps_the_keys_of_the_environment_it_was_made_in(scripted, url, monkeypatch):
    fetchers = []
    for key in ["first", "second"]:
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", key)
        fetchers.append(safeclient.S3Fetcher())
    _get_with_each(fetchers, url)
    assert [key_of(request) for request in scripted.requests] == ["first", "second"]


@both_paths
def test_no_looked_up_secret_is_in_a_pickle_error_or_log(
    scripted, url, credential_server, direct, caplog
):
    caplog.set_level(logging.DEBUG, "safeclient")
    s3, fetcher = safeclient.client("s3"), safeclient.S3Fetcher(direct=direct)
    s3.get_object(Bucket="bucket", Key="key")
    echo = {"Message": "bad looked-up-token-1", "CanonicalRequest": "looked-up-token-1"}
    scripted.then(faults.error(500, "InternalError", **echo), faults.error(400, "Bad", **echo))
    with pytest.raises(safeclient.TransferError) as raised:
        fetcher.get(url)
    everything = s3, fetcher, raised.value, safeclient.get_session().get_credentials()
    assert b"looked-up" not in pickle.dumps(everything)
    assert "InternalError" in caplog.text
    assert "looked-up" not in repr(everything) + caplog.text


def test_keys_that_were_passed_in_reach_a_spawned_worker(scripted, url, no_keys):
    fetcher = safeclient.S3Fetcher(aws_access_key_id="mine", aws_secret_access_key="my-secret")
    assert in_child(fetcher.get, url, method="spawn") == b"value"
    assert key_of(scripted.requests[0]) == "mine"
    assert "my-secret" not in repr(fetcher) + repr(fetcher._endpoint.settings)


def test_a_client_drops_keys_that_the_server_calls_expired(scripted, url, credential_server):
    scripted.always(refuse(lambda key: key == "key-1", 400, "ExpiredToken"))
    s3 = safeclient.client("s3")
    assert s3.get_object(Bucket="bucket", Key="key")["Body"].read() == b"value"
    assert credential_server.lookups == 2


def test_an_instance_that_refuses_is_not_waited_for(url, instance_role):
    instance_role.before_reply = lambda: 404
    with pytest.raises(safeclient.CredentialsError):
        safeclient.S3Fetcher().get(url)


@pytest.fixture
def instance_role(credential_server, monkeypatch):
    monkeypatch.delenv("AWS_CONTAINER_CREDENTIALS_FULL_URI")
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", credential_server.url)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")  # it is the loopback one above
    return credential_server


def test_a_metadata_service_that_is_late_is_asked_again(url, instance_role):
    asked, asked_again = threading.Event(), threading.Event()

    def miss_the_first():
        if asked.is_set():
            return asked_again.set()
        asked.set()
        asked_again.wait(DEADLINE)

    instance_role.before_reply = miss_the_first
    instance_role.handle_error = lambda *_: None  # nobody waits for the late reply
    assert safeclient.S3Fetcher().get(url) == b"value"


def test_an_instance_role_that_has_worked_is_waited_for(scripted, url, instance_role, monkeypatch):
    monkeypatch.setattr("safeclient._http.retry.RetryPolicy.backoff", lambda *_: 0)
    fetcher = safeclient.S3Fetcher()
    fetcher.get(url)
    refusals = [401] * 6  # what follows a request for a token that timed out
    instance_role.before_reply = lambda: refusals.pop() if refusals else None
    scripted.always(refuse(lambda key: key == "key-1", 400, "ExpiredToken"))
    assert fetcher.get(url) == b"value"
