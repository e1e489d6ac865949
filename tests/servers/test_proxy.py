"""A real forward proxy with a password: plain requests, and tunnels to a server with TLS."""

import logging

import pytest

import safeclient
from tests.data import noise
from tests.processes import in_child

pytestmark = pytest.mark.long
DATA = noise(5 * 2**20 + 1)


def use_every_kind_of_request(fetcher, root):
    small, large, copy = (root + name for name in ("a b+é", "large", "copy"))
    fetcher.put(small, b"value", overwrite=False)
    with fetcher.open(large, "wb") as file:
        file.write(DATA)
    fetcher.copy(small, copy)
    assert list(fetcher.get_many([small, copy] * 10)) == [b"value"] * 20
    assert in_child(fetcher.get, large, 5, 9) == DATA[5:9]
    assert fetcher.get(large) == DATA
    fetcher.delete([small, copy])
    assert [info.url for info in fetcher.list(root)] == [large]


@pytest.mark.minio
@pytest.mark.parametrize("direct", [True, False], ids=["direct", "botocore"])
@pytest.mark.parametrize("kind", ["bucket", "tls_bucket"])
def test_s3_is_reached_through_it(request, kind, direct, tinyproxy, set_variables):
    bucket = request.getfixturevalue(kind)
    set_variables(tinyproxy.settings())
    use_every_kind_of_request(safeclient.Fetcher(direct=direct), bucket.url())
    methods = {method for method, _ in tinyproxy.requests()}
    assert methods == {"CONNECT"} if kind == "tls_bucket" else methods >= {"GET", "PUT", "POST"}


@pytest.mark.parametrize("kind", ["gs", "az"])
def test_the_other_stores_are_reached_through_it(request, kind, tinyproxy, set_variables):
    root = request.getfixturevalue(f"{kind}_root")
    set_variables(tinyproxy.settings())
    use_every_kind_of_request(safeclient.Fetcher(), root)
    assert {method for method, _ in tinyproxy.requests()} >= {"GET", "PUT", "DELETE"}


def test_an_exempt_host_is_reached_without_it(bucket, tinyproxy, set_variables):
    set_variables(tinyproxy.settings() | {"NO_PROXY": "127.0.0.1"})
    assert safeclient.Fetcher().get(bucket.put("key", b"value")) == b"value"
    assert not tinyproxy.requests()


@pytest.mark.parametrize("kind", ["bucket", "tls_bucket"])
def test_a_refused_password_is_an_error_that_does_not_show_it(
    request, kind, tinyproxy, set_variables, caplog
):
    url = request.getfixturevalue(kind).put("key", b"value")
    settings = tinyproxy.settings().items()
    set_variables({name: text.replace(tinyproxy.password, "mistyped") for name, text in settings})
    with (
        caplog.at_level(logging.DEBUG, "safeclient"),
        pytest.raises(safeclient.SafeClientError) as raised,
    ):
        safeclient.Fetcher(timeout=20).get(url)
    assert not isinstance(raised.value, safeclient.NoProgressError)
    assert "mistyped" not in f"{raised.value} {caplog.text}"
