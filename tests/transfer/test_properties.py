import datetime
import urllib.parse
from unittest import mock

import botocore.auth
import botocore.awsrequest
import botocore.credentials
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import safeclient
from safeclient._backends.s3.signing import Signer
from safeclient._boto.credential_chain import Credentials
from testbed import faults
from tests.data import noise
from tests.transfer.test_faults import PASSING, ignore_range, shift_range, shorten_range

secrets = st.text("ABCxyz019+/=", min_size=1, max_size=60)
optional_headers = st.fixed_dictionaries(
    {},
    optional={
        "range": st.just("bytes=5-9"),
        "if-match": st.just('"abc-2"'),
        "x-amz-checksum-mode": st.just("ENABLED"),
        "x-amz-request-payer": st.just("requester"),
    },
)


@settings(max_examples=300)
@given(
    key=st.text(min_size=1) | st.text("/.% +?#~a", min_size=1),
    host=st.sampled_from(["bucket.localhost", "127.0.0.1:9000", "[::1]:9000"]),
    keys=st.builds(Credentials, st.just("AKID"), secrets, st.none() | secrets),
    region=st.sampled_from(["us-east-1", "eu-central-2", "auto"]),
    now=st.integers(10**9, 4 * 10**9),
    headers=optional_headers,
)
def test_the_signature_equals_botocores(key, host, keys, region, now, headers):
    path = "/" + urllib.parse.quote(key)
    request = botocore.awsrequest.AWSRequest("GET", f"https://{host}{path}", dict(headers))
    credentials = botocore.credentials.Credentials(keys.access_key, keys.secret_key, keys.token)
    signer = botocore.auth.S3SigV4Auth(credentials, "s3", region)
    prepare = signer._modify_request_before_signing

    def at_the_same_time(request):
        moment = datetime.datetime.fromtimestamp(now, datetime.timezone.utc)
        request.context["timestamp"] = moment.strftime(botocore.auth.SIGV4_TIMESTAMP)
        prepare(request)

    with mock.patch.object(signer, "_modify_request_before_signing", at_the_same_time):
        signer.add_auth(request)
    ours = Signer(headers | {"host": host}, keys, region, now).authorization(path)
    assert ours == request.headers["Authorization"]


sizes = st.sampled_from([0, 1, 65_536, 400_000, 400_001]) | st.integers(0, 900_000)
bounds = st.none() | st.integers(-1000, 1_000_000)
steps = st.sampled_from(
    ["pass", "replace", "flip", "ignore", "shift", "shorten", "reset", "503", "login-page"]
) | st.integers(0, 150_000)  # a cut after so many bytes


@settings(max_examples=120, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    size=sizes,
    span=st.just((None, None)) | st.tuples(bounds, bounds),
    plan=st.lists(steps, max_size=8),
)
def test_any_faults_give_one_version_or_an_error(
    scripted, new_fetcher, small_parts, monkeypatch, size, span, plan
):
    monkeypatch.setattr("safeclient._request.retry.RetryPolicy.backoff", lambda *_: 0)
    whole = span == (None, None)
    versions = [noise(size)]
    url = scripted.put("key", versions[0])

    def replace(request, reply):
        versions.append(noise(size + len(versions) % 2 * 1000, len(versions)))
        scripted.put("key", versions[-1])

    def flip(request, reply):  # only a whole read has a checksum to catch it by
        if whole and reply.status < 300 and reply.body:
            faults.flip_byte()(request, reply)

    named = PASSING | {"pass": None, "replace": replace, "flip": flip, "shift": shift_range}
    named |= {"ignore": ignore_range(scripted), "shorten": shorten_range}
    if "replace" in plan:
        named["ignore"] = None  # it would pair a newer body with an older ETag
    scripted.forget()
    scripted.then(*(faults.cut(step) if isinstance(step, int) else named[step] for step in plan))
    try:
        got = new_fetcher().get(url, *span)
    except safeclient.TransferError:
        assert sum(step in {"replace", "flip", "shift", "login-page"} for step in plan) >= 3
    else:
        assert got in [version[slice(*span)] for version in versions]
