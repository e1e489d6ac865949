"""Variables that change after a client or fetcher is made, and pickles on other machines."""

import multiprocessing.forkserver
import os
import pickle
import shutil
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import botocore.config
import botocore.exceptions
import pytest

import safeclient
from safeclient._concurrency.wait import Deadline
from testbed.environment import ACCESS_KEY, DEAD_ENDPOINT
from tests.boto.test_credentials import both_paths, key_of
from tests.pickles import names_in
from tests.processes import START_METHODS, in_child

URL = "s3://bucket/key"


def write_profiles(path, *names, suffix=""):
    path.write_text(
        "".join(
            f"[{n}]\naws_access_key_id = {n}{suffix}\naws_secret_access_key = s\n" for n in names
        )
    )
    return str(path)


@pytest.fixture(autouse=True, scope="module")
def forkserver():
    """Started now, since it keeps its variables for all later tests."""
    multiprocessing.forkserver.ensure_running()


@pytest.fixture
def profiles(scripted, no_keys, tmp_path):
    scripted.put("key", b"value")
    write_profiles(tmp_path / "credentials", "default", "data", "other")


def make_readers():
    return [safeclient.S3Fetcher(), safeclient.S3Fetcher(direct=False), safeclient.client("s3")]


def read(readers):
    for reader in readers:
        if isinstance(reader, safeclient.S3Fetcher):
            reader.get(URL)
        else:
            reader.head_object(Bucket="bucket", Key="key")


def signers(scripted):
    return [key_of(request) for request in scripted.requests]


@pytest.mark.parametrize("method", [*START_METHODS, "pickle"])
def test_a_worker_signs_as_the_account_of_when_its_reader_was_made(
    scripted, profiles, tmp_path, monkeypatch, method
):
    readers = make_readers()
    monkeypatch.setenv("AWS_PROFILE", "data")
    readers += make_readers()
    monkeypatch.setenv("AWS_PROFILE", "other")
    monkeypatch.setenv("AWS_DEFAULT_PROFILE", "absent")
    elsewhere = write_profiles(tmp_path / "elsewhere", "default", "data", "other", suffix="-wrong")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", elsewhere)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "later")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    monkeypatch.setenv("AWS_USE_FIPS_ENDPOINT", "true")  # which refuses a custom endpoint
    if method == "pickle":
        read(pickle.loads(pickle.dumps(readers)))
    else:
        in_child(read, readers, method=method)
    assert signers(scripted) == ["default"] * 3 + ["data"] * 3


def test_a_worker_with_an_older_environment_follows_its_parent(scripted, profiles, monkeypatch):
    sent = ForkingPickler.dumps(make_readers())
    monkeypatch.setenv("AWS_PROFILE", "other")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    read(pickle.loads(sent))
    assert signers(scripted) == ["default"] * 3


def test_keys_that_are_set_later_serve_where_there_were_none(scripted, no_keys, monkeypatch):
    scripted.put("key", b"value")
    readers = make_readers()
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "later")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    read(readers)
    assert signers(scripted) == ["later"] * 3


def test_secrets_in_variables_do_not_travel(monkeypatch, caplog):
    for name in ["ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN"]:
        monkeypatch.setenv(f"AWS_{name}", "hidden")
    monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN", "hidden")
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{DEAD_ENDPOINT}/?token=hidden")
    readers = make_readers()
    sent = bytes(ForkingPickler.dumps(readers))
    pickle.loads(sent)
    assert not caplog.records
    monkeypatch.undo()
    assert b"hidden" not in sent + pickle.dumps(readers) + ForkingPickler.dumps(readers)
    assert in_child(lambda: pickle.loads(sent) and caplog.text).count("as another account") == 1


def test_a_worker_with_other_keys_in_its_variables_signs_only_with_renewed_ones(
    scripted, profiles, monkeypatch
):
    def read_in_a_worker(made_with, **worker_has):
        with monkeypatch.context() as patch:
            for name, value in {"AWS_SECRET_ACCESS_KEY": "secret", **made_with}.items():
                patch.setenv(name, value)
            readers = make_readers()
            unconcerned = [safeclient.S3Fetcher(profile="data")]
            for name, value in worker_has.items():
                patch.setenv(name, value)
            sent = ForkingPickler.dumps((readers, unconcerned))
            readers, unconcerned = pickle.loads(sent)
            read(unconcerned)
            return [in_child(refusal_of, reader) for reader in readers]

    def refusal_of(reader):
        try:
            read([reader])
        except safeclient.CredentialsError as error:
            return "aws_access_key_id=" in str(error)
        return None

    monkeypatch.setattr("safeclient._boto.environment._warn_of_other_keys", lambda: None)
    first = {"AWS_ACCESS_KEY_ID": "first"}
    assert read_in_a_worker(first, AWS_ACCESS_KEY_ID="second") == [True] * 3
    assert read_in_a_worker(first, AWS_ACCESS_KEY_ID="") == [True] * 3
    assert signers(scripted) == ["data"] * 2
    temporary = first | {"AWS_SESSION_TOKEN": "token"}
    assert read_in_a_worker(temporary, AWS_ACCESS_KEY_ID="renewed") == [None] * 3
    assert signers(scripted)[3:] == ["renewed"] * 3


def test_a_checkpoint_uses_the_other_machines_own_files(scripted, profiles, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "data")
    checkpoint = pickle.dumps(make_readers())
    monkeypatch.delenv("AWS_PROFILE")
    theirs = write_profiles(tmp_path / "theirs", "default", "data", suffix="-there")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", theirs)
    read(pickle.loads(checkpoint))
    assert signers(scripted) == ["data-there"] * 3


def test_a_checkpoint_loads_where_its_profile_is_missing(profiles, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "data")
    checkpoint = pickle.dumps([*make_readers(), safeclient.S3Fetcher(anonymous=True)])
    monkeypatch.delenv("AWS_PROFILE")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    *fetchers, s3, anonymous = pickle.loads(checkpoint)
    for fetcher in fetchers:
        with pytest.raises(safeclient.SafeClientError, match=r"profile \(data\) could not be"):
            fetcher.get(URL)
    with pytest.raises(botocore.exceptions.ProfileNotFound):
        read([s3])
    assert anonymous.get(URL) == b"value"


@both_paths
def test_a_checkpoint_loads_where_its_ca_file_is_missing(
    tls_scripted, certificates, tmp_path, monkeypatch, direct
):
    bundle = shutil.copy(certificates.ca, tmp_path / "ca.pem")
    monkeypatch.setenv("AWS_CA_BUNDLE", str(bundle))
    checkpoint = pickle.dumps(safeclient.S3Fetcher(direct=direct, timeout=5))
    monkeypatch.delenv("AWS_CA_BUNDLE")
    os.unlink(bundle)
    fetcher = pickle.loads(checkpoint)
    with pytest.raises(safeclient.InvalidArgumentError, match=r"CA bundle .*ca\.pem"):
        fetcher.get(URL)


def test_a_clients_pickle_is_one_class_and_plain_data():
    assert names_in(pickle.dumps(safeclient.client("s3"), 4)) == {
        "safeclient._boto.client_proxy._ClientProxy",
        "builtins.dict",
    }
    unsigned = botocore.config.Config(signature_version=botocore.UNSIGNED)
    assert pickle.dumps(safeclient.client("s3", config=unsigned)).count(b"safeclient") == 1


def test_pickles_of_the_second_form_load():
    frozen = Path(__file__).with_name("version-2.pickle").read_bytes()
    s3, paginator, method, credentials = pickle.loads(frozen)
    assert (s3.meta.endpoint_url, s3.meta.region_name) == (DEAD_ENDPOINT, "eu-west-1")
    assert paginator.result_keys
    assert method.__name__ == "head_object"
    assert credentials.access_key == ACCESS_KEY


def test_the_first_releases_methods_and_unsigned_clients_load(scripted):
    scripted.put("key", b"value")
    head, client, get_session = pickle.loads(
        Path(__file__).with_name("version-1-method.pickle").read_bytes()
    )
    assert (client, get_session) == (safeclient.client, safeclient.get_session)
    head._owner.resolved["endpoint_url"] = scripted.endpoint
    assert head(Bucket="bucket", Key="key")["ContentLength"] == 5
    assert pickle.loads(b"csafeclient._sessions.stand_in\n_unsigned\n)R.") is botocore.UNSIGNED


def test_pickles_of_the_first_release_load():
    frozen = Path(__file__).with_name("version-1.pickle").read_bytes()
    fetcher, s3, paginator, credentials = pickle.loads(pickle.dumps(pickle.loads(frozen)))
    assert (s3.meta.endpoint_url, s3.meta.region_name) == (DEAD_ENDPOINT, "eu-west-1")
    assert paginator.result_keys
    assert (
        credentials.access_key
        == fetcher._endpoint.credentials(Deadline(1)).access_key
        == ACCESS_KEY
    )
    assert fetcher._request_factory.origin(URL).name == f"{DEAD_ENDPOINT}\0bucket\0key"
    assert fetcher._endpoint.settings.checksums
