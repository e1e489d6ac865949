import datetime
import itertools
import urllib.parse
from unittest import mock

import botocore.auth
import botocore.awsrequest
import botocore.credentials
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import safeclient
from safeclient._auth.credentials import Credentials
from safeclient._backends.s3.signing import Signer
from testbed import faults
from testbed.messages import Reply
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
numbers = itertools.count()


class Schedule:
    """A new object, and the faults that the reads of it meet."""

    def __init__(self, server, key, size, is_whole, plan):
        self.versions = [noise(size)]
        self.url = server.put(key, self.versions[0])
        self.may_fail = (
            sum(step in {"replace", "flip", "shift", "login-page"} for step in plan) >= 3
        )

        def replace(request, reply):
            self.versions.append(noise(size + len(self.versions) % 2 * 1000, len(self.versions)))
            server.put(key, self.versions[-1])

        def flip(request, reply):  # only a whole read has a checksum to catch it by
            if is_whole and reply.status < 300 and reply.body:
                faults.flip_byte()(request, reply)

        named = PASSING | {"pass": None, "replace": replace, "flip": flip, "shift": shift_range}
        named |= {"ignore": ignore_range(server), "shorten": shorten_range}
        if "replace" in plan:
            named["ignore"] = None  # it would pair a newer body with an older ETag
        self.faults = [faults.cut(step) if isinstance(step, int) else named[step] for step in plan]


@settings(max_examples=120, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    size=sizes,
    span=st.just((None, None)) | st.tuples(bounds, bounds),
    plan=st.lists(steps, max_size=8),
)
def test_any_faults_give_one_version_or_an_error(
    scripted, new_fetcher, small_parts, no_pauses, size, span, plan
):
    # An earlier example's fault may still be replacing its object, so the key is new.
    scripted.objects.clear()
    schedule = Schedule(scripted, f"key-{next(numbers)}", size, span == (None, None), plan)
    scripted.forget()
    scripted.then(*schedule.faults)
    try:
        got = new_fetcher().get(schedule.url, *span)
    except safeclient.TransferError:
        assert schedule.may_fail
    else:
        assert got in [version[slice(*span)] for version in schedule.versions]


def lose_the_request(request, reply):
    faults.unheard(faults.reset())(request, reply)


def fail_inside_a_200(request, reply):
    if request.operation == "complete":
        vars(reply).update(vars(Reply.xml("Error", "<Code>InternalError</Code>")))


WRITE_FAULTS = {
    "pass": None,
    "lost reply": faults.reset(),
    "lost request": lose_the_request,
    "cut reply": faults.together(faults.header("Connection", "close"), faults.cut(5)),
    "503": faults.error(503, "SlowDown"),
    "500 after all": faults.done_but(faults.error(500, "InternalError")),
    "error in a 200": fail_inside_a_200,
    "damaged": faults.error(400, "BadDigest"),
    "login-page": faults.unheard(PASSING["login-page"]),
    "refused": faults.error(403, "AccessDenied"),
}


@settings(max_examples=120, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    size=st.sampled_from([0, 1000, 1001, 3000]) | st.integers(0, 6000),
    streamed=st.booleans(),
    old=st.sampled_from([None, b"old", "the same"]),
    overwrite=st.booleans(),
    plan=st.lists(st.sampled_from(list(WRITE_FAULTS)), max_size=10),
)
def test_any_faults_store_the_whole_object_or_leave_the_old_one(
    scripted, new_fetcher, small_upload_parts, no_pauses, size, streamed, old, overwrite, plan
):
    data, fetcher, url = noise(size), new_fetcher(), "s3://bucket/key"
    old = data if old == "the same" else old
    scripted.objects.clear()
    scripted.writes.unfinished.clear()
    if old is not None:
        scripted.put("key", old)
    scripted.forget()
    scripted.then(*map(WRITE_FAULTS.get, plan))
    is_taken = old is not None and not overwrite
    may_fail = "refused" in plan or plan.count("damaged") + plan.count("login-page") >= 3
    try:
        if streamed:
            with fetcher.open(url, "wb", overwrite=overwrite) as file:
                file.write(data)
        else:
            fetcher.put(url, data, overwrite=overwrite)
    except safeclient.SafeClientError as error:
        assert may_fail or (is_taken and isinstance(error, safeclient.AlreadyExistsError))
        allowed = [old] if is_taken else [old, data]
    else:
        assert not is_taken
        allowed = [data]
    scripted.forget()
    assert (fetcher.get(url) if fetcher.exists(url) else None) in allowed
    if not may_fail:  # one whose creation's reply was lost has no parts
        assert not any(upload.parts for upload in scripted.writes.unfinished.values())
