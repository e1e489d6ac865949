"""No promise rests on a header that a server may ignore, or on a call that it may lack."""

import hashlib
import hmac
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import safeclient
from safeclient._auth.credentials import Credentials
from safeclient._backends.s3 import providers, signing
from safeclient._backends.s3.providers import Feature
from safeclient._fetcher.base import list_whole
from safeclient._fetcher.selection import Selection
from safeclient._transfer import listing
from testbed import faults
from testbed.messages import Reply
from tests.backends.s3 import habits
from tests.data import noise
from tests.processes import DEADLINE

pytestmark = pytest.mark.usefixtures("no_stalls", "no_pauses", "small_upload_parts")
URL, SOURCE, DATA = "s3://bucket/run/key", "s3://bucket/run/source", noise(4500)


def streamed(fetcher, data, **options):
    with fetcher.open(URL, "wb", **options) as file:
        file.write(data)


def copied(fetcher, data, **options):
    fetcher.put(source := f"{SOURCE}-{data[:4].hex()}", data)
    try:
        fetcher.copy(source, URL, **options)
    finally:
        fetcher.delete(source)


WRITES = {
    "put": lambda fetcher, data, **options: fetcher.put(URL, data[:100], **options),
    "parts": lambda fetcher, data, **options: fetcher.put(URL, data, **options),
    "stream": streamed,
    "copy": copied,
}
every_write = pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)


def stored(server):
    return {key: bytes(each.data) for (_, key), each in server.objects.items()}


def holds_only(server, data):
    return stored(server) in ({"run/key": data}, {"run/key": data[:100]})


@pytest.fixture
def copies_in_parts(monkeypatch):
    monkeypatch.setattr("safeclient._backends.s3.copy._PART_SIZE", 1000)


@pytest.mark.parametrize(
    ("endpoint", "bucket", "name"),
    [
        (None, "b", "AWS S3"),
        (None, "b--use1-az4--x-s3", "S3 Express"),
        ("https://s3.dualstack.eu-west-1.amazonaws.com", "b", "AWS S3"),
        ("https://bucket.vpce-1a.s3.us-east-1.vpce.amazonaws.com", "b", "AWS S3"),
        ("https://minio-1.us-east-1.elb.amazonaws.com", "b", "unknown"),
        ("https://s3-gateway-1.us-east-1.elb.amazonaws.com", "b", "unknown"),
        ("https://s3-gateway-1.elb.amazonaws.com", "b", "unknown"),
        ("https://s3.amazonaws.com.example.org", "b", "unknown"),
        ("https://storage.googleapis.com", "b", "Google Cloud Storage"),
        ("https://1f.eu.r2.cloudflarestorage.com", "b", "Cloudflare R2"),
    ],
)
def test_a_provider_is_known_by_its_own_names_only(endpoint, bucket, name):
    assert providers.by_address(endpoint, bucket).name == name


def test_a_mark_in_a_reply_earns_no_trust(scripted):
    habits.ignore(scripted, "If-None-Match")
    habits.mark(scripted, {"x-guploader-uploadid": "1"})
    with pytest.raises(safeclient.InvalidArgumentError):
        safeclient.S3Fetcher().put(URL, DATA, overwrite=False)


def test_googles_signature_follows_its_recipe():
    keys = Credentials("id", "secret")
    signer = signing.Signer({"host": "h"}, keys, "auto", 0, "UNSIGNED-PAYLOAD", signing.GOOGLE)
    names, scope = "host;x-goog-content-sha256;x-goog-date", "19700101/auto/storage/goog4_request"
    lines = "host:h\nx-goog-content-sha256:UNSIGNED-PAYLOAD\nx-goog-date:19700101T000000Z\n"
    request = hashlib.sha256(f"PUT\n/b/k\n\n{lines}\n{names}\nUNSIGNED-PAYLOAD".encode())
    key = b"GOOG4secret"
    text = f"GOOG4-HMAC-SHA256\n19700101T000000Z\n{scope}\n{request.hexdigest()}"
    for part in *scope.split("/"), text:
        key = hmac.digest(key, part.encode(), "sha256")
    assert signer.authorization("/b/k", "PUT") == (
        f"GOOG4-HMAC-SHA256 Credential=id/{scope}, SignedHeaders={names}, Signature={key.hex()}"
    )


# Create-only writes


@every_write
@pytest.mark.parametrize("habit", ["ignores", "refuses"])
def test_a_server_that_cannot_keep_an_object_is_sent_no_create_only_write(scripted, write, habit):
    if habit == "ignores":
        habits.ignore(scripted, "If-None-Match")
    else:
        habits.refuse(scripted, lambda request: "If-None-Match" in request.headers)
    with pytest.raises(safeclient.InvalidArgumentError, match="overwrite=False is not safe"):
        write(safeclient.S3Fetcher(), DATA, overwrite=False)
    assert not scripted.objects and not scripted.writes.unfinished
    scripted.put("run/key", b"precious")
    with pytest.raises(safeclient.AlreadyExistsError):
        write(safeclient.S3Fetcher(), DATA, overwrite=False)
    assert stored(scripted) == {"run/key": b"precious"}


SAFE_SERVERS = {
    "gcs": habits.be_gcs,
    "ceph": lambda server: habits.ignore(server, "If-None-Match", on=["complete"]),
    "r2": habits.be_r2,
}


@every_write
@pytest.mark.parametrize("habit", SAFE_SERVERS.values(), ids=SAFE_SERVERS)
def test_one_racer_wins_where_only_some_conditions_count(scripted, new_fetcher, write, habit):
    def meet(request):  # both have found the key free
        if request.key == "run/key" and request.operation in {"put", "complete"}:
            arrivals.append(request)
            if len(arrivals) >= 2:
                both.set()
            both.wait(DEADLINE)

    def race(data):
        try:
            write(fetcher, data, overwrite=False)
        except safeclient.AlreadyExistsError:
            return None
        return data

    arrivals, both, fetcher = [], threading.Event(), new_fetcher(timeout=600)
    habits.receiving(scripted, meet)
    habit(scripted)
    with ThreadPoolExecutor(2) as pool:
        [winner] = filter(None, pool.map(race, [DATA, DATA[::-1]]))
    assert holds_only(scripted, winner) and not scripted.writes.unfinished


def test_gcs_takes_a_create_only_write_with_checksums_off_and_a_lost_reply(scripted, monkeypatch):
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
    habits.be_gcs(scripted)
    scripted.always(faults.on("put", faults.reset()))
    safeclient.S3Fetcher().put(URL, DATA, overwrite=False, metadata={"step": "1"})
    assert safeclient.S3Fetcher().stat(URL).metadata == {"step": "1"}


@pytest.mark.parametrize("write", [WRITES["parts"], streamed], ids=["parts", "stream"])
def test_a_create_only_write_that_fits_in_no_put_is_refused(scripted, monkeypatch, write):
    monkeypatch.setattr(providers, "UNKNOWN", providers.UNKNOWN._replace(largest_put=4000))
    SAFE_SERVERS["ceph"](scripted)
    with pytest.raises(safeclient.InvalidArgumentError, match="only in one request"):
        write(safeclient.S3Fetcher(), DATA, overwrite=False)
    assert not scripted.objects


def test_a_server_is_probed_once_and_a_known_one_never(scripted, monkeypatch):
    def write(bucket, key):
        scripted.probes.clear()
        safeclient.S3Fetcher().put(f"s3://{bucket}/{key}", DATA, overwrite=False, kms_key_id="k")
        return len(scripted.probes)

    assert write("bucket", "a") and not write("bucket", "b")
    habits.take_for(monkeypatch, "s3.amazonaws.com")
    assert not write("other", "c")
    assert set(stored(scripted)) == set("abc") and not scripted.writes.unfinished


def test_a_role_that_may_only_put_leaves_one_scratch_object(scripted):
    habits.refuse(scripted, lambda request: request.method != "PUT", 403, "AccessDenied")
    for name in "abc":  # each has an endpoint of its own
        fetcher = safeclient.S3Fetcher(cache_namespace=name)
        fetcher.put(f"s3://bucket/run/{name}", b"1", overwrite=False)
    with pytest.raises(safeclient.AlreadyExistsError):
        fetcher.put("s3://bucket/run/a", b"2", overwrite=False)
    assert set(stored(scripted)) == {"run/a", "run/b", "run/c", "run/.safeclient-probe"}


def test_a_scratch_object_that_another_process_deletes_proves_nothing(scripted):
    def delete(request):
        if request.operation == "put":
            scripted.objects.pop(("bucket", "run/.safeclient-probe"), None)

    habits.receiving(scripted, delete)
    safeclient.S3Fetcher().put(URL, b"1", overwrite=False)
    assert stored(scripted) == {"run/key": b"1"}


def test_a_probes_failure_names_the_write_and_teaches_nothing(scripted):
    scripted.spoils_probes = True
    scripted.always(faults.on("put", *[faults.error(403, "AccessDenied")] * 2))  # for both names
    with pytest.raises(safeclient.AccessDeniedError, match="in a trial") as raised:
        safeclient.S3Fetcher().put(URL, b"1", overwrite=False)
    assert (raised.value.url, raised.value.status) == (URL, 403)
    safeclient.S3Fetcher().put(URL, b"1", overwrite=False)


# Checksums


def ignore_every_checksum(server):
    server.writes.has_md5_etags = True
    habits.ignore(server, "Content-MD5")
    habits.ignore_crcs(server)


def refuse_crcs(server):
    habits.refuse(server, lambda r: "x-amz-checksum-" in str(r.headers), 400, "InvalidArgument")


CHECKERS = {
    "md5": habits.ignore_crcs,
    "etag": ignore_every_checksum,
    "refuses": refuse_crcs,
    "gcs": habits.be_gcs,
    "r2": habits.be_r2,
}


@pytest.mark.parametrize("overwrite", [True, False])
@pytest.mark.parametrize("size", [100, 4500], ids=["put", "parts"])
@pytest.mark.parametrize("habit", CHECKERS.values(), ids=CHECKERS)
def test_a_bit_that_flips_is_caught_from_the_first_upload_on(
    scripted, new_fetcher, habit, size, overwrite
):
    habit(scripted)
    habits.damage(scripted)
    for key in "ab":
        new_fetcher().put(f"s3://bucket/{key}", DATA[:size], overwrite=overwrite)
    assert stored(scripted) == dict.fromkeys("ab", DATA[:size])


@pytest.mark.parametrize("size", [100, 4500], ids=["put", "parts"])
@pytest.mark.parametrize("switch", ["when_supported", "when_required"])
def test_bytes_that_are_always_damaged_never_appear(scripted, monkeypatch, size, switch):
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", switch)
    habits.ignore_crcs(scripted)
    habits.damage(scripted, times=100)
    with pytest.raises(safeclient.IntegrityError):
        safeclient.S3Fetcher().put(URL, DATA[:size])
    assert not scripted.objects


def test_a_server_that_checks_crcs_costs_one_md5(scripted, new_fetcher):
    for data in DATA, b"first", b"second", DATA:
        new_fetcher().put(URL, data)
    assert [r.body for r in scripted.requests if "Content-MD5" in r.headers] == [b"first"]


def test_a_server_that_stops_checking_crcs_is_noticed(scripted):
    safeclient.S3Fetcher().put(URL, b"first")
    habits.ignore_crcs(scripted)
    habits.damage(scripted)
    safeclient.S3Fetcher().put(URL, b"second")
    assert stored(scripted) == {"run/key": b"second"}


def test_a_refusal_with_another_cause_teaches_nothing(scripted):
    habits.refuse(
        scripted, lambda r: "x-amz-storage-class" in r.headers, 400, "InvalidStorageClass"
    )
    with pytest.raises(safeclient.TransferError, match="InvalidStorageClass"):
        safeclient.S3Fetcher().put(URL, b"1", storage_class="odd")
    assert not habits.support_of(safeclient.S3Fetcher()).found


def test_a_read_goes_on_without_a_checksum_header_that_is_refused(scripted, new_fetcher):
    def refuse(request, reply):
        if "x-amz-checksum-mode" in request.headers:
            reply.become_error(400, "InvalidArgument", Message="Unsupported x-amz-checksum-mode")

    scripted.always(refuse)
    assert new_fetcher().get(scripted.put("key", b"1")) == b"1"


def test_a_mistyped_switch_for_uploads_is_refused(monkeypatch):
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "never")
    with pytest.raises(safeclient.InvalidArgumentError, match=r"CALCULATION.*'never'"):
        safeclient.S3Fetcher()


def test_the_profile_can_switch_crcs_off(scripted, monkeypatch, tmp_path):
    (tmp_path / "config").write_text("[default]\nrequest_checksum_calculation = WHEN_REQUIRED")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    copied(safeclient.S3Fetcher(), DATA)
    assert not any("x-amz-checksum" in str(request.headers) for request in scripted.requests)


# Encryption


@every_write
@pytest.mark.parametrize(
    ("ignored", "option"),
    [("", {"encryption": "AES256"}), ("-aws-kms-key-id", {"kms_key_id": "key"})],
    ids=["kind", "key"],
)
def test_nothing_is_stored_where_encryption_is_ignored(scripted, write, ignored, option):
    habits.ignore(scripted, f"x-amz-server-side-encryption{ignored}")
    with pytest.raises(safeclient.InvalidArgumentError, match="ignores encryption"):
        write(safeclient.S3Fetcher(), DATA, **option)
    assert not scripted.objects
    assert not any(request.key == "run/key" for request in scripted.requests)


def test_encryption_is_learned_for_each_kind_of_write(scripted):
    habits.ignore(scripted, "x-amz-server-side-encryption", on=["create", "copy"])
    fetcher = safeclient.S3Fetcher(encryption="AES256")
    with pytest.raises(safeclient.InvalidArgumentError, match="ignores encryption"):
        fetcher.put(URL, DATA)
    assert not scripted.objects
    fetcher.copy(scripted.put("source", b"1"), URL)
    assert "AES256" in scripted.objects["bucket", "run/key"].headers.values()


def test_a_provider_that_always_encrypts_needs_no_header(scripted, monkeypatch):
    habits.take_for(monkeypatch, "a.r2.cloudflarestorage.com")
    habits.refuse(scripted, lambda request: "x-amz-server-side-encryption" in request.headers)
    copied(safeclient.S3Fetcher(encryption="AES256"), DATA)
    assert holds_only(scripted, DATA)


# HEAD


@pytest.mark.parametrize("overwrite", [True, False])
@pytest.mark.parametrize("tells", [True, False], ids=["in the body", "for the bucket"])
def test_a_heads_bare_400_is_followed_to_the_region(scripted, new_fetcher, overwrite, tells):
    def redirect(request):
        if "/eu-central-1/" in request.headers["Authorization"]:
            return None
        if not request.key:
            return Reply(400, {"x-amz-bucket-region": "eu-central-1", "Content-Length": 0})
        reply = Reply(400, {"Content-Length": 0})
        if tells and request.method != "HEAD":
            reply.become_error(400, "AuthorizationHeaderMalformed", Region="eu-central-1")
        return reply

    habits.receiving(scripted, redirect)
    new_fetcher().copy(scripted.put("source", DATA), URL, overwrite=overwrite)
    assert stored(scripted)["run/key"] == DATA


@pytest.mark.parametrize(
    ("status", "code", "error"),
    [
        (400, "ExpiredToken", safeclient.CredentialsError),
        (403, "InvalidAccessKeyId", safeclient.CredentialsError),
        (403, "AccessDenied", safeclient.AccessDeniedError),
    ],
)
def test_a_heads_error_has_the_cause_that_a_get_tells(scripted, new_fetcher, status, code, error):
    scripted.always(faults.error(status, code))
    with pytest.raises(error, match=code):
        new_fetcher().copy(SOURCE, URL)


def test_a_head_corrects_the_clock(scripted):
    def refuse(request, reply):
        if not request.headers["x-amz-date"].startswith("2040"):
            date = {"Date": "Tue, 03 Jul 2040 00:00:00 GMT"}
            reply.become_error(403, "RequestTimeTooSkewed", date)

    scripted.always(refuse)
    safeclient.S3Fetcher().copy(scripted.put("source", DATA), URL)
    assert stored(scripted)["run/key"] == DATA


def test_a_get_stands_in_for_a_head_that_is_not_allowed(scripted, new_fetcher):
    habits.refuse(scripted, lambda request: request.method == "HEAD", 405)
    copied(new_fetcher(), DATA)
    assert holds_only(scripted, DATA)


# Parts of one size


@pytest.fixture
def few_parts(monkeypatch):
    monkeypatch.setattr("safeclient._transfer.stream.MOST_PARTS", 20)
    monkeypatch.setattr("safeclient._transfer.stream._EQUAL_PART_SIZE", 1000)
    stages = [(size, 2) for size in (100, 200, 400, 800, 1600)]
    monkeypatch.setattr("safeclient._transfer.stream._STAGES", stages)
    monkeypatch.setattr("safeclient._backends.s3.probes.PART_SIZES", (100, 0))


def test_a_streams_parts_grow_only_where_the_server_joins_them(scripted, few_parts):
    streamed(safeclient.S3Fetcher(cache_namespace="joins"), DATA)
    assert {100, 200, 400} < {len(request.body) for request in scripted.requests}
    habits.want_equal_parts(scripted)
    for size in 1500, 4500:  # the first learns it on the way, and the second starts larger
        streamed(safeclient.S3Fetcher(), DATA[:size])
        assert stored(scripted) == {"run/key": DATA[:size]} and not scripted.writes.unfinished


def test_a_stream_that_outgrows_equal_parts_says_what_to_pass(scripted, few_parts):
    habits.want_equal_parts(scripted)
    with pytest.raises(safeclient.InvalidArgumentError, match="part_size"):
        streamed(safeclient.S3Fetcher(), DATA)


def test_a_checkpoint_of_any_size_has_equal_parts(scripted, few_parts, monkeypatch):
    torch = pytest.importorskip("torch")
    import torch.distributed.checkpoint as dcp

    from safeclient.torch import CheckpointReader, CheckpointWriter

    monkeypatch.setattr("safeclient._transfer.stream._STAGES", [(n * 1000, 2) for n in range(1, 6)])
    habits.be_r2(scripted)
    state, loaded = {"w": torch.rand(500_000)}, {"w": torch.zeros(500_000)}
    dcp.save(state, storage_writer=CheckpointWriter("s3://bucket/step"), no_dist=True)
    dcp.load(loaded, storage_reader=CheckpointReader("s3://bucket/step"), no_dist=True)
    assert torch.equal(state["w"], loaded["w"])


@pytest.mark.parametrize("is_safe", [True, False], ids=["gcs", "ignores"])
def test_a_create_only_checkpoint_is_saved_where_that_is_safe(scripted, is_safe):
    torch = pytest.importorskip("torch")
    import torch.distributed.checkpoint as dcp

    from safeclient.torch import CheckpointWriter

    def save():
        writer = CheckpointWriter("s3://bucket/step", overwrite=False)
        dcp.save({"w": torch.ones(1000)}, storage_writer=writer, no_dist=True)

    if is_safe:
        habits.be_gcs(scripted)
        save()
    else:
        habits.ignore(scripted, "If-None-Match")
    before = stored(scripted)
    with pytest.raises(dcp.CheckpointException, match="overwrite"):
        save()
    assert stored(scripted) == before and ("step/.metadata" in before) == is_safe


# Copies


@pytest.mark.parametrize("habit", [habits.be_r2, habits.be_gcs], ids=["r2", "gcs"])
def test_the_filesystem_moves_a_folder(scripted, copies_in_parts, habit):
    pytest.importorskip("fsspec")
    from safeclient.fsspec import FileSystem

    habit(scripted)
    scripted.put("old/small", b"1")
    scripted.put("old/large", DATA)
    FileSystem().mv("bucket/old", "bucket/new", recursive=True)
    assert stored(scripted) == {"new/small": b"1", "new/large": DATA}


COPIERS = {
    "r2": habits.be_r2,
    "gcs": habits.be_gcs,
    "no parts": lambda server: habits.refuse(server, habits.is_part_copy),
    "no ranges": lambda server: habits.ignore(server, "x-amz-copy-source-range"),
    "no copies": lambda server: habits.refuse(server, lambda r: "x-amz-copy-source" in r.headers),
}


@pytest.mark.parametrize("overwrite", [True, False])
@pytest.mark.parametrize("size", [100, 4500], ids=["small", "large"])
@pytest.mark.parametrize("name", COPIERS)
def test_a_copy_takes_the_way_that_the_server_has(scripted, copies_in_parts, name, size, overwrite):
    COPIERS[name](scripted)
    fetcher = safeclient.S3Fetcher()
    fetcher.put(SOURCE, DATA[:size], content_type="a/b", metadata={"step": "1"})
    fetcher.copy(SOURCE, URL, overwrite=overwrite)
    if overwrite and name != "no copies":
        assert fetcher.stats().bytes == 0
    assert stored(scripted)["run/key"] == DATA[:size] and not scripted.writes.unfinished
    assert (fetcher.stat(URL).content_type, fetcher.stat(URL).metadata) == ("a/b", {"step": "1"})


def test_an_ignored_range_is_noticed_where_like_parts_have_unlike_etags(scripted, copies_in_parts):
    habits.ignore(scripted, "x-amz-copy-source-range")
    digests, numbers = scripted.writes._digests, itertools.count()
    scripted.writes._digests = lambda body: (digests(body)[0], f'"{next(numbers):032x}"')
    safeclient.S3Fetcher().copy(scripted.put("source", DATA), URL)
    assert stored(scripted)["run/key"] == DATA and not scripted.writes.unfinished


def test_an_ignored_range_is_noticed_where_parts_may_not_be_listed(scripted, copies_in_parts):
    habits.ignore(scripted, "x-amz-copy-source-range")
    habits.refuse(scripted, lambda request: "max-parts" in request.query, 403, "AccessDenied")
    safeclient.S3Fetcher().copy(scripted.put("source", DATA), URL)
    assert stored(scripted)["run/key"] == DATA


def test_a_refused_header_is_not_sent_again(scripted, copies_in_parts):
    habits.be_r2(scripted)
    fetcher = safeclient.S3Fetcher()
    for is_first in True, False:
        statuses = []
        scripted.always(lambda request, reply, seen=statuses: seen.append(reply.status))
        copied(fetcher, DATA)
        copied(fetcher, DATA[:10])
        assert bool({400, 501} & set(statuses)) == is_first


@pytest.mark.parametrize("is_large", [True, False])
def test_a_copy_is_of_one_version_where_its_condition_is_ignored(scripted, monkeypatch, is_large):
    def replace(request):
        is_due = request.query.get("partNumber") == "3" or request.operation == "copy"
        if is_due and "old" in str(scripted.objects["bucket", "source"].headers):
            scripted.put("source", DATA[::-1])

    monkeypatch.setattr("safeclient._backends.s3.copy._PART_SIZE", 1000 if is_large else 9000)
    monkeypatch.setattr("safeclient._backends.s3.copy._AT_ONCE", 1)
    habits.ignore(scripted, "x-amz-copy-source-if-match")
    source = scripted.put("source", DATA)
    scripted.objects["bucket", "source"].headers = {"x-amz-meta-age": "old"}
    habits.receiving(scripted, replace)
    safeclient.S3Fetcher().copy(source, URL)
    assert stored(scripted)["run/key"] == DATA[::-1]
    *_, last = (request for request in scripted.requests if request.operation in {"copy", "create"})
    assert "x-amz-meta-age" not in last.headers


# Reads and listings


@pytest.mark.parametrize("ignored", ["If-Match", "Range"])
def test_a_read_is_of_one_version_where_its_headers_are_ignored(scripted, ignored):
    habits.ignore(scripted, ignored)
    url = scripted.put("key", DATA, checksum=None)
    replace = faults.together(faults.cut(99), lambda *_: scripted.put("key", DATA[::-1], None))
    scripted.then(replace)
    assert safeclient.S3Fetcher().get(url, 10, 4000) == DATA[::-1][10:4000]


def test_a_partial_prefix_is_listed_where_only_folders_are(scripted):
    def is_partial(request):
        return request.query.get("prefix", "")[-1:] not in {"", "/"}

    habits.refuse(scripted, is_partial, 400, "InvalidRequest")
    scripted.page_size = 2
    keys = ["d/a", "d/train-0", "d/train-1/x", "d/train-1/y/z", "d/val/train-2", "e"]
    urls, fetcher = [scripted.put(key, b"1") for key in keys], safeclient.S3Fetcher()
    assert [each.url for each in fetcher.list("s3://bucket/d/train-")] == urls[1:4]
    scripted.forget()
    level = [each.url for each in fetcher.list("s3://bucket/d/train-", recursive=False)]
    assert level == [urls[1], "s3://bucket/d/train-1/"]
    assert [each.url for each in list_whole(fetcher, "s3://bucket/d")] == urls[:5]
    assert not any(map(is_partial, scripted.requests))


def test_a_directory_bucket_is_never_sent_a_partial_prefix():
    row = providers.by_address("https://proxy.example.org", "b--use1-az4--x-s3")
    assert {Feature.PARTIAL_PREFIX, Feature.START_AFTER, Feature.MD5} <= row.lacks


@pytest.mark.parametrize("habit", ["ignores", "refuses"])
def test_a_server_that_cannot_skip_ahead_is_listed_once(scripted, monkeypatch, habit):
    monkeypatch.setattr(listing, "PAGE", 2)
    if habit == "ignores":
        habits.ignore(scripted, "start-after")
    else:
        habits.refuse(scripted, lambda request: "start-after" in request.query)
    urls = [scripted.put(f"{n:02}", b"") for n in range(40)]
    assert [each.url for each in list_whole(safeclient.S3Fetcher(), "s3://bucket/")] == urls
    assert len(scripted.requests) == 2


def test_a_dataset_is_sorted_where_the_first_reply_shows_an_order_of_the_servers_own(scripted):
    def backwards(request, reply):
        start, *entries = reply.body.split(b"<Contents>")
        entries[-1], end = entries[-1].split(b"</Contents>")
        entries[-1] += b"</Contents>"
        reply.body = b"<Contents>".join([start, *reversed(entries)]) + end

    habits.mark(scripted, {"server": "SeaweedFS 30GB 4.18"})
    urls = [scripted.put(key, b"1") for key in "abc"]
    scripted.always(faults.on("list", backwards))
    assert [
        each.url for each in Selection(safeclient.S3Fetcher(), "s3://bucket/", "", None)
    ] == urls


@pytest.mark.parametrize("recursive", [True, False])
def test_a_listing_that_ignores_its_prefix_deletes_nothing(scripted, recursive):
    scripted.put("other/precious", b"1")
    habits.ignore(scripted, "prefix", "delimiter")
    fetcher = safeclient.S3Fetcher()
    with pytest.raises(safeclient.TransferError, match="not under the prefix"):
        fetcher.delete(info.url for info in fetcher.list("s3://bucket/run/", recursive))
    assert stored(scripted) == {"other/precious": b"1"}
