"""Which host, path, region and headers a request gets."""

import pickle
import socket

import pytest

import safeclient
from safeclient._backends.s3.url import parse_url
from testbed import faults
from testbed.environment import DEAD_ENDPOINT
from testbed.messages import Reply
from testbed.scripted import ScriptedS3
from testbed.tls import Certificates

pytestmark = pytest.mark.usefixtures("no_stalls")


def region_of(request):
    return request.headers["Authorization"].split("/")[2]


@pytest.mark.parametrize("size", [0, 1, 8 * 2**20])
def test_an_object_of_up_to_8_mib_costs_one_request(scripted, new_fetcher, tmp_path, size):
    url = scripted.put("key", bytes(size))
    new_fetcher().get(url)
    new_fetcher().download_file(url, tmp_path / "file")
    assert [request.method for request in scripted.requests] == ["GET", "GET"]
    assert scripted.requests[0].connection == scripted.requests[1].connection


def test_a_large_object_comes_in_parts_with_no_head(scripted, new_fetcher):
    assert new_fetcher().get(scripted.put("key", bytes(9 * 2**20))) == bytes(9 * 2**20)
    assert [request.method for request in scripted.requests] == ["GET"] * 5


@pytest.mark.parametrize("key", ["/a", "a//b", "./a", "a/../b", "a/", "..", "k" * 1024, "a\nb"])
def test_keys_that_only_aws_accepts_are_sent_as_typed(scripted, new_fetcher, key):
    assert new_fetcher().get(scripted.put(key, key.encode())) == key.encode()


def test_streamings_endpoint_variable_wins(scripted, new_fetcher, monkeypatch):
    url = scripted.put("key", b"first")
    first = new_fetcher()
    with ScriptedS3() as other:
        other.put("key", b"second")
        monkeypatch.setenv("S3_ENDPOINT_URL", other.endpoint)
        assert new_fetcher().get(url) == b"second"
        assert new_fetcher(endpoint_url=f" {scripted.endpoint}/ ").get(url) == b"first"
        assert first.get(url) == pickle.loads(pickle.dumps(first)).get(url) == b"first"


def test_a_profiles_endpoint_and_addressing_style_are_used(
    scripted, new_fetcher, tmp_path, monkeypatch
):
    url, host = scripted.put("key", b"value"), f"localhost:{scripted.server_port}"
    (tmp_path / "config").write_text(
        f"[default]\nendpoint_url = http://{host}\ns3 =\n  addressing_style = virtual\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    resolve = socket.getaddrinfo
    monkeypatch.setattr("socket.getaddrinfo", lambda _, *rest: resolve("127.0.0.1", *rest))
    assert new_fetcher().get(url) == b"value"
    (request,) = scripted.requests
    assert (request.headers["Host"], request.target) == (f"bucket.{host}", "/key")


@pytest.mark.parametrize(
    ("bucket", "host", "prefix"),
    [
        ("plain", "plain.s3.eu-west-1.amazonaws.com", "/"),
        ("a.b", "s3.eu-west-1.amazonaws.com", "/a.b/"),
    ],
)
def test_routes_on_aws_are_worked_out_without_a_request(monkeypatch, bucket, host, prefix):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setattr("socket.getaddrinfo", lambda *_: pytest.fail("reached for the network"))
    endpoint = safeclient.S3Fetcher(region="eu-west-1")._endpoint
    route = endpoint.route(bucket)
    assert (*route.address[:3], *route[1:4]) == (host, 443, True, host, prefix, "eu-west-1")
    access_point = parse_url("s3://arn:aws:s3:eu-west-1:123456789012:accesspoint/ap/a/b")
    assert access_point.key == "a/b"
    assert endpoint.route(access_point.bucket) is endpoint.route("b--euw1-az1--x-s3") is None


@pytest.mark.parametrize(
    "redirect",
    [
        faults.error(301, "PermanentRedirect", {"x-amz-bucket-region": "eu-west-1"}),
        faults.error(400, "AuthorizationHeaderMalformed", Region="eu-west-1"),
    ],
    ids=["301", "400"],
)
def test_another_regions_bucket_is_followed_once(scripted, new_fetcher, redirect):
    url, fetcher = scripted.put("key", b"value"), new_fetcher()
    scripted.always(lambda *both: region_of(both[0]) != "eu-west-1" and redirect(*both))
    assert fetcher.get(url) == fetcher.get(url) == b"value"
    assert [region_of(each) for each in scripted.requests] == ["us-east-1"] + ["eu-west-1"] * 2


def test_a_region_that_the_refusal_omits_is_asked_for(scripted, new_fetcher):
    url = scripted.put("key", b"value")
    told = faults.error(400, "", {"x-amz-bucket-region": "af-south-1"})
    scripted.then(faults.error(400, "IllegalLocationConstraintException"), told)
    assert new_fetcher().get(url) == b"value"
    assert region_of(scripted.requests[-1]) == "af-south-1"


def test_an_endless_redirect_raises(scripted, new_fetcher):
    scripted.always(faults.error(307, "TemporaryRedirect", {"Location": DEAD_ENDPOINT}))
    with pytest.raises(safeclient.TransferError, match="307"):
        new_fetcher().get("s3://bucket/key")


def test_requester_pays_is_signed(scripted, new_fetcher, monkeypatch):
    url = scripted.put("key", b"value")
    new_fetcher().get(url)
    new_fetcher(requester_pays=True).get(url)
    monkeypatch.setenv("MOSAICML_STREAMING_AWS_REQUESTER_PAYS", "other, bucket")
    new_fetcher().get(url)
    signed = ["x-amz-request-payer" in each.headers["Authorization"] for each in scripted.requests]
    assert signed == [False, True, True]


def test_every_kind_of_request_shares_one_connection(scripted, new_fetcher):
    fetcher, url = new_fetcher(), "s3://bucket/key"
    fetcher.put(url, b"value")
    assert fetcher.get(url) == b"value"
    fetcher.copy(url, "s3://bucket/copy")  # which begins with a HEAD
    fetcher.delete(each.url for each in fetcher.list("s3://bucket/"))
    assert "HEAD" in {request.method for request in scripted.requests}
    assert len({request.connection for request in scripted.requests}) == 1
    assert fetcher.stats().retries == 0


@pytest.mark.parametrize("checksums", ["when_supported", "when_required"])
def test_a_directory_bucket_is_used_in_a_session(tls_scripted, monkeypatch, checksums):
    def create_session(request, reply):
        if request.target.endswith("?session"):
            keys = (
                "<AccessKeyId>id</AccessKeyId><SecretAccessKey>dummy</SecretAccessKey>"
                "<SessionToken>token</SessionToken><Expiration>2099-01-01T00:00:00Z</Expiration>"
            )
            session = Reply.xml("CreateSessionResult", f"<Credentials>{keys}</Credentials>")
            vars(reply).update(vars(session))

    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", checksums)
    tls_scripted.always(create_session)
    fetcher, url = safeclient.S3Fetcher(), "s3://b--use1-az4--x-s3/key"
    with pytest.raises(safeclient.NotFoundError):
        fetcher.get(url)
    fetcher.put(url, b"value")
    assert fetcher.get(url) == b"value"
    tokens = [request.headers.get("x-amz-s3session-token") for request in tls_scripted.requests]
    assert tokens == [None, "token", "token", "token"]


def test_proxy_settings_are_obeyed(scripted, monkeypatch):
    url = scripted.put("key", b"value")
    monkeypatch.setenv("HTTP_PROXY", scripted.endpoint)
    assert safeclient.S3Fetcher(DEAD_ENDPOINT).get(url) == b"value"
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert safeclient.S3Fetcher().get(url) == b"value"
    targets = [request.target for request in scripted.requests]
    assert targets == [f"{DEAD_ENDPOINT}/bucket/key", "/bucket/key"]


def test_the_variable_turns_the_direct_path_off(scripted, monkeypatch):
    url = scripted.put("key", b"value")
    safeclient.S3Fetcher().get(url)
    monkeypatch.setenv("SAFECLIENT_DIRECT", "0")
    safeclient.S3Fetcher().get(url)
    assert ["Botocore" in each.headers["User-Agent"] for each in scripted.requests] == [False, True]


@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
def test_a_certificate_for_another_name_is_refused(new_fetcher, tmp_path):
    certificates = Certificates(tmp_path, names=["other.localhost"])
    with ScriptedS3(certificates) as server:
        url = server.put("key", b"value")
        with pytest.raises(safeclient.TransferError, match="mismatch"):
            new_fetcher(server.endpoint, verify=certificates.ca).get(url)
        assert not server.requests
        assert new_fetcher(server.endpoint, verify=False).get(url) == b"value"


def test_https_to_a_plain_port_fails_at_once(scripted, new_fetcher):
    fetcher = new_fetcher(scripted.endpoint.replace("http", "https"))
    with pytest.raises(safeclient.SafeClientError, match="TLS failed"):
        fetcher.get("s3://bucket/key")
    assert fetcher.stats().retries == 0


@pytest.fixture
def dead_address():
    """A port whose queue is full, so that connecting to it gets no answer."""
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as listener,
        socket.create_connection(listener.getsockname()),
    ):
        yield listener.getsockname()


def resolve_to(monkeypatch, addresses):
    found = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", address) for address in addresses]
    monkeypatch.setattr("socket.getaddrinfo", lambda *_: found)


def test_a_hosts_dead_address_is_passed_over(tls_scripted, new_fetcher, dead_address, monkeypatch):
    monkeypatch.setattr("safeclient._transfer.range_reader._FIRST_STALL_TIMEOUT", 2)
    url, fetcher = tls_scripted.put("key", b"value"), new_fetcher()
    resolve_to(monkeypatch, [dead_address] + [tls_scripted.server_address] * 7)
    assert fetcher.get(url) == b"value"


def test_a_hosts_addresses_share_the_timeout(scripted, new_fetcher, dead_address, monkeypatch):
    url, fetcher = scripted.put("key", b"value"), new_fetcher(timeout=0.3)
    resolve_to(monkeypatch, [dead_address] * 8 + [scripted.server_address])
    with pytest.raises(safeclient.NoProgressError, match="timed out"):
        fetcher.get(url)
    assert not scripted.requests


def test_an_empty_ca_variable_leaves_the_checks_on(tls_scripted, new_fetcher, monkeypatch):
    monkeypatch.setenv("AWS_CA_BUNDLE", "")
    with pytest.raises(safeclient.TransferError, match="CERTIFICATE_VERIFY_FAILED"):
        new_fetcher().get(tls_scripted.put("key", b"value"))
