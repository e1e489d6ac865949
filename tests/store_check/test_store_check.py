"""`make test-store`, only ever on the servers that these tests start."""

import re
import signal
import subprocess
import sys
import threading
import uuid
from pathlib import Path

import pytest

import safeclient
from testbed.relay import GcsRelay, Relay
from testbed.servers import Moto
from tests.processes import DEADLINE
from tests.servers.page import rights_by_task, table_under
from tests.store_check import features
from tests.store_check.__main__ import new_place

pytestmark = [pytest.mark.long, pytest.mark.minio, pytest.mark.timeout(600)]
ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "tests.store_check"]
REMOVED = "Removed all that it wrote."
# A column of the docs' table, with the fixtures of its server and of an empty bucket there.
TRIED = {
    "MinIO": ("server", "s3_root"),
    "Versioned MinIO": ("server", "versioned_root"),
    "Ceph": ("ceph", "ceph_root"),
    "SeaweedFS": ("seaweedfs", "seaweedfs_root"),
    "moto": ("moto", "moto_root"),
    "fake-gcs-server": ("fake_gcs", "gs_root"),
    "Azurite": ("azurite", "az_root"),
}


@pytest.fixture
def moto(tmp_path):
    with Moto(tmp_path / "moto") as running:
        yield running


@pytest.fixture
def moto_root(moto, set_variables):
    set_variables(moto.settings())
    return moto.new_root()


def check(url):
    result = subprocess.run([*COMMAND, url], cwd=ROOT, capture_output=True, text=True)
    print(result.stdout, result.stderr)
    assert not result.stderr
    return result.returncode, result.stdout.splitlines()


def new_folder(root):
    """MinIO lists the unfinished uploads of all its buckets in each."""
    return f"{root}{uuid.uuid4().hex}/"


def everything_in(folder):
    """As the check lists it. One test compares that with what a plain client says."""
    place = new_place(folder)
    return sorted(each.key for each in type(place)(place.fetcher, folder)._own_leftovers())


def columns():
    header, *rows = table_under("What was tried")
    for number, title in enumerate(header[1:], 1):
        name, _, version = title.rpartition(" ")
        yield pytest.param(name, version, {row[0]: row[number] for row in rows}, id=name)


@pytest.mark.parametrize("name, version, column", list(columns()))
def test_the_docs_table_is_what_it_prints(request, name, version, column):
    """Another version of a server may do more than the table says, but not less."""
    server, root = map(request.getfixturevalue, TRIED[name])
    root = new_folder(root)
    neighbours = [f"{root}scratch-x", f"{root}scratch/safeclient-check-of-another/key"]
    for url in neighbours:
        safeclient.Fetcher().put(url, b"theirs")
    before = everything_in(root)
    status, lines = check(f"{root}scratch")
    assert lines[-1] == REMOVED
    assert everything_in(root) == before
    assert list(safeclient.Fetcher().get_many(neighbours)) == [b"theirs"] * 2

    pairs = (line.partition(" (")[0].split(": ") for line in lines[1:-1] if line[0] != " ")
    measured = dict(pairs)
    assert list(measured) == list(column)
    assert (status == 0) == (measured[features.CONTRACT] == "yes")
    if column[features.CONTRACT] == "no":  # a race that it does not guard can end well
        measured[features.CONTRACT] = "no"
    if version in server.version():
        assert measured == column
    for feature, answer in column.items():
        assert set(answer.split(", ")) - {"no"} <= set(measured[feature].split(", ")), feature


@pytest.mark.parametrize("kind, number", [("versioned", signal.SIGINT), ("gs", signal.SIGTERM)])
def test_a_signal_in_mid_upload_leaves_nothing(request, kind, number, set_variables):
    def hold_an_upload_of_the_suite(request, reply):
        if request.operation == "part" and request.key.endswith("/key"):
            held.append(request.key)
            under_way.set()
            may_go_on.wait(DEADLINE)
            reply.become_error(400, "IncompleteBody")
        elif "versions" in request.query and held:  # only the removal lists those from now on
            may_go_on.set()
        elif request.operation == "abort" and not may_go_on.is_set():
            reply.become_error(403, "AccessDenied")  # so the upload is the check's to remove

    root = new_folder(request.getfixturevalue(f"{kind}_root"))
    server = request.getfixturevalue("fake_gcs" if kind == "gs" else "server")
    under_way, may_go_on, held = threading.Event(), threading.Event(), []
    with (GcsRelay if kind == "gs" else Relay)(server.endpoint) as relay:
        set_variables(server.settings(relay.endpoint))
        relay.always(hold_an_upload_of_the_suite)
        with subprocess.Popen([*COMMAND, root], cwd=ROOT, stdout=subprocess.PIPE, text=True) as run:
            assert under_way.wait(DEADLINE * 3)
            run.send_signal(number)
            assert "Interrupted.\n" in iter(run.stdout.readline, "")
            run.send_signal(number)  # an impatient second one
            assert (run.stdout.read(), run.wait()) == (f"{REMOVED}\n", 130)
        assert everything_in(root) == []
        if kind == "gs":
            assert not relay.uploads
            return
    bucket = {"Bucket": root.split("/")[2]}
    assert not server.client.list_object_versions(**bucket).keys() & {"Versions", "DeleteMarkers"}
    assert "Uploads" not in server.client.list_multipart_uploads(**bucket, Prefix=held[0])


@pytest.mark.parametrize("kind", ["s3", "tenant", "seaweedfs", "az"])
def test_unfinished_uploads_are_removed_but_not_those_of_others(request, kind):
    root = new_folder(request.getfixturevalue(f"{kind}_root"))
    ours, theirs = new_place(root), new_place(root)
    for place in ours, theirs:
        if kind == "az":
            url = place._blob(f"{place.prefix}a/key", comp="block", blockid="AAAA")
            place.send("PUT", url, (), b"block")
        else:
            place.begin_in_parts("a/key", b"part")
    assert ours.remove_all() == []
    assert everything_in(root) == [f"{theirs.prefix}a/key"]


def test_a_server_that_ignores_the_prefix_loses_nothing_else(scripted):
    place, other = new_place("s3://bucket"), scripted.put("other", b"theirs")
    scripted.put(f"{place.folder}-other", b"theirs")
    place.put("key", b"ours")
    scripted.on_head = lambda request: request.query.update(prefix="")
    assert place.remove_all() == []
    assert [info.url for info in place.fetcher.list("s3://bucket/")] == [
        other,
        f"{place.root[:-1]}-other",
    ]


@pytest.mark.parametrize("versioned", [False, True])
def test_a_role_that_cannot_remove_its_trial_writes_no_more(server, versioned, set_variables):
    bucket = server.new_bucket(versioned=versioned)
    rights = {"s3:GetObject", "s3:PutObject", "s3:ListBucket"}
    set_variables(server.settings() | server.new_user(rights, bucket))
    status, lines = check(bucket.url())
    assert status == 1
    assert any(line.startswith("NOT removed: 1 under s3://") for line in lines)
    assert len(server.client.list_object_versions(Bucket=bucket.name)["Versions"]) == 1


def test_the_rights_that_the_docs_list_are_enough(bucket, set_variables):
    set_variables(bucket.server.new_user(set().union(*rights_by_task().values()), bucket))
    status, lines = check(bucket.url())
    assert (status, lines[-1]) == (0, REMOVED)


@pytest.mark.parametrize("spoiled, source", [("/trial", "variables"), ("/absent", "profile")])
def test_secrets_that_a_server_echoes_are_not_shown(
    scripted, spoiled, source, request, monkeypatch, tmp_path
):
    def echo(request, reply):
        if request.key.endswith(spoiled):
            said = f"{request.headers['Authorization']} {' '.join(keys.values())}"
            reply.become_error(403, "AccessDenied", Message=f"echoed {said}")

    keys = {"aws_access_key_id": "the-id", "aws_secret_access_key": "the/secret+key"}
    keys["aws_session_token"] = "the-session-token"
    if source == "profile":
        request.getfixturevalue("no_keys")
        lines = (f"{name} = {value}\n" for name, value in keys.items())
        (tmp_path / "credentials").write_text("[default]\n" + "".join(lines))
    for name, value in keys.items() if source == "variables" else ():
        monkeypatch.setenv(name.upper(), value)
    scripted.always(echo)
    output = "\n".join(check("s3://bucket")[1])
    assert "echoed" in output
    assert not [value for value in keys.values() if value in output]
    assert not re.search(r"Signature=\w", output)


@pytest.mark.parametrize(
    "url",
    [
        "folder",
        "http://127.0.0.1:9/x?sig=secret",
        "az://container/x?sig=secret",
        "s3://id:secret@bucket",
    ],
)
def test_what_is_no_bucket_is_refused_at_once(url, scripted):
    status, [line] = check(url)
    assert (status, scripted.requests) == (1, [])
    assert "InvalidArgumentError" in line and "secret" not in line
