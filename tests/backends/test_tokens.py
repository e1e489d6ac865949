"""google-auth and azure-identity themselves, asking a scripted service."""

import functools
import logging
import pickle
import sys
import time
import traceback

import pytest

import safeclient
from testbed import faults
from testbed.environment import AZURE_ACCOUNT, azure_connection_string
from testbed.relay import Relay
from testbed.token_service import TokenService
from tests.gates import Gate
from tests.processes import DEADLINE, in_background, in_child, in_children, in_threads

pytest.importorskip("google.auth")
pytest.importorskip("azure.identity")


@pytest.fixture
def service():
    with TokenService() as running:
        yield running


@pytest.fixture(params=["gs", "az"])
def store(request, service, certificates, set_variables, tmp_path):
    """Over TLS, and open to the newest token only. It holds one object, at `url`."""
    url = request.getfixturevalue(f"{request.param}_root") + "key"
    safeclient.Fetcher().put(url, b"value")
    server = request.getfixturevalue("fake_gcs" if request.param == "gs" else "azurite")
    with Relay(server.endpoint, certificates) as relay:
        if request.param == "gs":
            set_variables(server.settings(relay.endpoint) | service.for_google(tmp_path))
        else:
            text = azure_connection_string(relay.endpoint, "")
            set_variables({"AZURE_STORAGE_CONNECTION_STRING": text} | service.for_azure())
        set_variables({"REQUESTS_CA_BUNDLE": certificates.ca})

        def check(request, reply):
            token = request.headers["Authorization"].removeprefix("Bearer ")
            if token in relay.accepted():
                own = {"ETag": '"1"', "x-ms-version": "1", "x-goog-generation": "1"}
                reply.status, reply.body = 200, b"value"
                reply.headers = own | {"Content-Length": 5}
            else:
                reply.become_error(401, "InvalidAuthenticationInfo", Message=f"not {token}")

        relay.always(check)
        relay.url, relay.accepted = url, lambda: service.issued[-1:]
        yield relay


def test_one_lookup_serves_a_process_its_threads_and_its_forks(store, service):
    read = functools.partial(safeclient.Fetcher().get, store.url)
    assert in_children(4, read) == in_threads(4, read) == [b"value"] * 4
    assert in_children(2, lambda: in_child(safeclient.Fetcher().get, store.url)) == [b"value"] * 2
    assert len(service.issued) == 1


def test_each_fork_can_refresh_and_the_others_get_its_token(store, service, monkeypatch):
    read, now = functools.partial(safeclient.Fetcher().get, store.url), time.time
    assert read() == b"value"

    def later(hours):
        monkeypatch.setattr(time, "time", lambda: now() + hours * 3600)
        return read()

    for number in 2, 3:
        service.lifetime = (2 * number - 1) * 3600
        assert in_children(2, later, 2 * number - 2) == [b"value"] * 2
        assert len(service.issued) == number
    assert (later(4), len(service.issued)) == (b"value", 3)


def test_a_revoked_token_is_replaced_and_never_shown(store, service, caplog):
    fetcher = safeclient.Fetcher()
    with caplog.at_level(logging.DEBUG, "safeclient"):
        assert fetcher.get(store.url) == b"value"
        store.accepted = lambda: service.issued[1:]
        assert in_child(fetcher.get, store.url) == fetcher.get(store.url) == b"value"
        store.accepted = list
        with pytest.raises(safeclient.CredentialsError) as raised:
            fetcher.get(store.url)
    shown = f"{caplog.text} {traceback.format_exception(raised.value)} {pickle.dumps(fetcher)}"
    assert len(service.issued) > 2
    assert not [token for token in service.issued if token[-60:] in shown]


def test_a_batch_waits_for_one_token_while_the_loop_serves_others(
    store, service, scripted, urls, on_the_loop, no_stalls
):
    service.always(gate := Gate())
    fetcher = safeclient.Fetcher()
    results = in_background(lambda: list(fetcher.get_many([store.url] * 8)))
    with gate.holding():
        assert list(fetcher.get_many(urls[:2])) == [b"0", b"1"]
    assert (results.result(DEADLINE), len(service.issued)) == ([b"value"] * 8, 1)
    store.accepted = lambda: service.issued[1:]
    assert (list(fetcher.get_many([store.url] * 8)), len(service.issued)) == ([b"value"] * 8, 2)


def test_a_late_refusal_is_held_against_the_token_that_was_sent(
    store, service, monkeypatch, no_stalls
):
    monkeypatch.setattr("safeclient._transfer.shortcut.SLICE", DEADLINE)
    (fetcher := safeclient.Fetcher(timeout=600)).get(store.url)
    store.accepted = lambda: service.issued[1:]
    store.then(lambda request, reply: fetcher.get(store.url))  # which replaces the token
    assert (fetcher.get(store.url), len(service.issued)) == (b"value", 2)


def test_a_spawned_child_looks_its_token_up(store, service):
    assert (fetcher := safeclient.Fetcher()).get(store.url) == b"value"
    assert (in_child(fetcher.get, store.url, method="spawn"), len(service.issued)) == (b"value", 2)


def test_a_service_that_hangs_keeps_to_the_timeout(store, service):
    service.always(faults.silence())
    with pytest.raises(safeclient.NoProgressError, match="no credentials in time"):
        in_child(safeclient.Fetcher(timeout=0.5).get, store.url)


def test_a_missing_library_gets_the_install_command(store, monkeypatch):
    def read():
        sys.modules.update({"google.auth.transport.requests": None, "azure.identity": None})
        safeclient.Fetcher().get(store.url)

    extra = "gcs" if store.url.startswith("gs") else "azure"
    with pytest.raises(safeclient.CredentialsError, match=rf"pip install 'safeclient\[{extra}]'"):
        in_child(read)


def test_google_without_credentials_says_what_to_do(gs_root, fake_gcs, monkeypatch):
    safeclient.Fetcher().put(gs_root + "key", b"public")
    monkeypatch.setenv("API_ENDPOINT_OVERRIDE", fake_gcs.endpoint)
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    with pytest.raises(safeclient.CredentialsError, match="anonymous=True"):
        safeclient.Fetcher().get(gs_root + "key")
    assert safeclient.Fetcher(anonymous=True).get(gs_root + "key") == b"public"


def test_azurite_takes_the_token_and_none_is_sent_unencrypted(
    tls_azurite, service, certificates, set_variables
):
    url, text = tls_azurite.new_root() + "key", azure_connection_string(tls_azurite.endpoint, "")
    set_variables(service.for_azure() | {"AZURE_STORAGE_CONNECTION_STRING": text})
    (fetcher := safeclient.Fetcher(verify=certificates.ca)).put(url, b"value")
    assert (fetcher.get(url), len(service.issued)) == (b"value", 1)
    set_variables({"AZURE_STORAGE_CONNECTION_STRING": text.replace("https:", "http:")})
    with pytest.raises(safeclient.CredentialsError, match=f"{AZURE_ACCOUNT} unencrypted"):
        safeclient.Fetcher().get(url)


@pytest.mark.parametrize("store", ["gs"], indirect=True)
def test_a_key_file_that_was_rewritten_is_read_again(store, tmp_path):
    fetcher = safeclient.Fetcher()
    assert fetcher.get(store.url) == b"value"
    with TokenService() as second:
        second.issued.append("so that its tokens differ from the first service's")
        second.for_google(tmp_path)
        store.accepted = lambda: second.issued
        assert fetcher.get(store.url) == b"value"
        assert second.requests


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_fetcher_keeps_the_google_account_that_it_was_made_with(
    gs_root, service, set_variables, tmp_path
):
    set_variables(service.for_google(tmp_path))
    fetcher = safeclient.Fetcher()
    set_variables({"GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path / "another")})
    assert (fetcher.exists(gs_root + "key"), len(service.issued)) == (False, 1)
