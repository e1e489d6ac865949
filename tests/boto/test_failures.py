"""Which failures of a credential source are tried again, and where a role is asked for."""

import hashlib
import json
import os
import re

import pytest

import safeclient
from testbed.credential_sources import CredentialServer, in_iso
from tests.boto.test_credentials import patient_lookups  # noqa: F401
from tests.processes import in_child

ALARMING = "throttled: could not connect, timed out, 503 unavailable"
ROLE = "arn:aws:iam::111111111111:role/train"
ONCE, A_FEW, UNTIL_IT_WORKS = 1, 5, 8


@pytest.fixture
def url(scripted, no_keys, monkeypatch, tmp_path):
    monkeypatch.setattr("safeclient._http.retry.RetryPolicy.backoff", lambda *_: 0)
    monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.RETRY_ATTEMPTS", 1)
    monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    return scripted.put("key", b"value")


@pytest.fixture
def source(monkeypatch):
    with CredentialServer() as running:
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", running.url)
        monkeypatch.setenv("AWS_ENDPOINT_URL_SSO", running.url)
        yield running


@pytest.fixture
def web_identity(monkeypatch, tmp_path):
    (tmp_path / "token").write_text("made-up")
    monkeypatch.setenv("AWS_ROLE_ARN", ROLE)
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))


def read_or_give_up(url, tries):
    if tries == UNTIL_IT_WORKS:
        assert safeclient.S3Fetcher().get(url) == b"value"
    else:
        with pytest.raises(safeclient.CredentialsError):
            safeclient.S3Fetcher().get(url)


def count_tries(source, failure, url, tries):
    asked = []
    source.before_reply = lambda: asked.append(1) or (len(asked) < UNTIL_IT_WORKS and failure)
    read_or_give_up(url, tries)
    return len(asked)


@pytest.mark.parametrize(
    ("failure", "tries"),
    [
        ((403, "AccessDenied", ALARMING), ONCE),
        ((400, "InvalidIdentityToken", "No OpenIDConnect provider found"), A_FEW),
        ((400, "IDPCommunicationError", "no"), UNTIL_IT_WORKS),
        ((400, "Throttling", "no"), UNTIL_IT_WORKS),
        ((502, "Unheard", "no"), UNTIL_IT_WORKS),
    ],
)
def test_sts_failures_are_sorted_by_code(url, source, web_identity, failure, tries):
    assert count_tries(source, failure, url, tries) == tries


@pytest.mark.parametrize(
    ("failure", "tries"),
    [
        ((403, "ForbiddenException", ALARMING), ONCE),
        ((401, "UnauthorizedException", ALARMING), ONCE),
        ((429, "Unheard", "no"), UNTIL_IT_WORKS),
    ],
)
def test_sso_failures_are_sorted_by_code(url, source, tmp_path, monkeypatch, failure, tries):
    start = "http://127.0.0.1:9/start"
    (tmp_path / "config").write_text(
        f"[default]\nsso_start_url = {start}\nsso_region = us-east-1\n"
        "sso_account_id = 111111111111\nsso_role_name = train\n"
    )
    token = tmp_path / f"{hashlib.sha1(start.encode()).hexdigest()}.json"
    token.write_text(json.dumps({"accessToken": "made-up", "expiresAt": in_iso(3600)}))
    monkeypatch.setattr("botocore.credentials.SSOProvider._SSO_TOKEN_CACHE_DIR", str(tmp_path))
    assert count_tries(source, failure, url, tries) == tries


@pytest.mark.parametrize(("status", "tries"), [(403, ONCE), (507, UNTIL_IT_WORKS)])
def test_a_containers_failures_are_sorted_by_status(url, source, monkeypatch, status, tries):
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", source.url)
    assert count_tries(source, status, url, tries) == tries


@pytest.mark.parametrize("variable", ["AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_ENDPOINT_URL_STS"])
def test_a_source_that_does_not_listen_is_waited_for(url, monkeypatch, request, variable):
    if variable.endswith("STS"):
        request.getfixturevalue("web_identity")
    monkeypatch.setenv(variable, "http://127.0.0.1:9")
    with pytest.raises(safeclient.NoProgressError):
        safeclient.S3Fetcher(timeout=0.5).get(url)


@pytest.mark.parametrize("for_a_role", [False, True])
@pytest.mark.parametrize(
    ("status", "words", "tries"),
    [(1, ALARMING, A_FEW), (os.EX_NOPERM, ALARMING, ONCE), (os.EX_TEMPFAIL, "no", UNTIL_IT_WORKS)],
)
def test_a_helpers_failures_are_sorted_by_exit_status(
    url, source, tmp_path, status, words, tries, for_a_role
):
    runs, helper = tmp_path / "runs", tmp_path / "helper"
    keys = json.dumps({"Version": 1, "AccessKeyId": "key", "SecretAccessKey": "secret"})
    helper.write_text(
        f"echo >> {runs}\n[ $(wc -l < {runs}) = {UNTIL_IT_WORKS} ] && echo '{keys}' && exit\n"
        f"echo {words} >&2\nexit {status}\n"
    )
    role = f"role_arn = {ROLE}\nsource_profile = base\n[profile base]\n" if for_a_role else ""
    (tmp_path / "config").write_text(f"[default]\n{role}credential_process = sh {helper}\n")
    read_or_give_up(url, tries)
    assert len(runs.read_text()) == tries


def test_a_missing_helper_fails_at_once_whatever_its_name(url, tmp_path):
    (tmp_path / "config").write_text(f"[default]\ncredential_process = {tmp_path}/connect\n")
    with pytest.raises(safeclient.CredentialsError, match="connect"):
        safeclient.S3Fetcher().get(url)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("region", "asked_in"), [(None, "us-west-2"), ("auto", "us-west-2"), ("eu-west-1", "eu-west-1")]
)
@pytest.mark.parametrize("user", ["fetcher", "client"])
def test_a_role_is_asked_for_in_its_own_region(
    url, source, tmp_path, monkeypatch, user, region, asked_in
):
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    (tmp_path / "config").write_text(
        f"[default]\nregion = us-west-2\nrole_arn = {ROLE}\nsource_profile = base\n"
        "[profile base]\naws_access_key_id = base\naws_secret_access_key = secret\n"
    )
    keys = {"aws_access_key_id": "other", "aws_secret_access_key": "secret"}
    for other in ["auto", "ap-south-1"]:
        safeclient.S3Fetcher(region=other, **keys).get(url)
        safeclient.S3Fetcher(region=other, anonymous=True, direct=False).get(url)
        safeclient.client("s3", other, **keys).head_object(Bucket="bucket", Key="key")
        safeclient.client("s3", other)
    if user == "fetcher":
        safeclient.S3Fetcher(region=region).get(url)
    else:
        safeclient.client("s3", region).head_object(Bucket="bucket", Key="key")
    (request,) = source.sts_requests
    assert re.search("/([^/]+)/sts/", request["Authorization"])[1] == asked_in


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_role_and_its_sts_are_those_of_when_the_fetcher_was_made(
    url, source, web_identity, monkeypatch, method
):
    fetcher = safeclient.S3Fetcher(timeout=20)
    monkeypatch.setenv("AWS_ROLE_ARN", f"{ROLE}-other")
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", "http://127.0.0.1:9")
    assert in_child(fetcher.get, url, method=method) == b"value"
    assert [request["RoleArn"] for request in source.sts_requests] == [ROLE]
