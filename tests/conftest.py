import atexit
import fcntl
import functools
import gc
import os
import signal
import sys

import botocore.compat
import botocore.handlers
import botocore.hooks
import hypothesis
import pytest

import safeclient
from safeclient._job import counter_table, job_counters
from testbed import environment
from testbed.ceph import Ceph
from testbed.credential_sources import CredentialServer
from testbed.emulators import Azurite, FakeGcs, Nginx, Tinyproxy
from testbed.hub import ScriptedHub
from testbed.scripted import ScriptedS3
from testbed.servers import Minio, Moto, SeaweedFS, find_minio
from testbed.tls import Certificates
from tests import selection
from tests.tuning import no_hedges, no_stalls, small_parts  # noqa: F401

environment.isolate()
# A shell's background job ignores SIGINT, and every process under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

RealServer = Minio if find_minio() else Moto
IN_CI = os.environ.get("CI") == "true"
# These run whole programs, which coverage would slow, or whose memory it would change.
WITHOUT_COVERAGE = {"test_demo.py", "test_examples.py", "test_oldest_version.py"}
WITHOUT_COVERAGE |= {"test_real_growth.py", "test_store_check.py", "test_torch_jobs.py"}

# Each new botocore session checks the signatures of botocore's own handlers again, and most tests
# make three sessions.
_BOTOCORES_HANDLERS = {id(entry[1]) for entry in botocore.handlers.BUILTIN_HANDLERS}
botocore.hooks.accepts_kwargs = lambda handler: (
    id(handler) in _BOTOCORES_HANDLERS or botocore.compat.accepts_kwargs(handler)
)


def _forget_the_parents_coverage():
    """Each forked child would save all of it again, which takes longer than most tests."""
    if (coverage := sys.modules.get("coverage")) and coverage.Coverage.current():
        for lines in list(coverage.Coverage.current()._collector.data.values()):
            lines.clear()


os.register_at_fork(after_in_child=_forget_the_parents_coverage)


def pytest_addoption(parser):
    parser.addoption(
        "--core",
        action="store_true",
        help="leave out what needs an extra: each folder, file or test that calls importorskip",
    )
    parser.addoption(
        "--by-version",
        action="store_true",
        help="run the tests of what differs between versions of Python, and a sample of the rest",
    )


def pytest_ignore_collect(collection_path, config):
    if config.getoption("core", False) and selection.needs_an_extra(collection_path):
        return True
    return None


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in selection.importing_torch_anew(items):
        item.add_marker(pytest.mark.long)
    for item in selection.beyond_a_sample(items):
        item.add_marker(pytest.mark.long)
    yield  # to `-m` and `-k`
    chosen = items
    if config.getoption("core", False):
        chosen = selection.without_extras(chosen)
    if config.getoption("by_version", False):
        chosen = selection.by_version(chosen)
    config.hook.pytest_deselected(items=list(set(items) - set(chosen)))
    items[:] = chosen


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """With torch imported, each full garbage collection would take most of a second."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    with pytest.MonkeyPatch.context() as patch:
        if item.path.name in WITHOUT_COVERAGE:
            patch.delenv("COVERAGE_PROCESS_CONFIG", raising=False)
        return (yield)


def pytest_report_header():
    return f"S3 server: {RealServer.__name__}"


def pytest_runtest_setup(item):
    if RealServer is Moto and item.get_closest_marker("minio"):
        pytest.skip("needs MinIO: put it or micromamba on PATH")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_skips_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_skips_in_ci((yield))


def _fail_skips_in_ci(report):
    if IN_CI and report.skipped:
        report.outcome, report.longrepr = "failed", f"CI skips nothing: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with RealServer(tmp_path_factory.mktemp("s3")) as running:
        yield running


@pytest.fixture(scope="session")
def tls_server(tmp_path_factory, certificates):
    with RealServer(tmp_path_factory.mktemp("s3-tls"), certificates) as running:
        yield running


def require(kind):
    if not kind.program():
        advice = f"put {kind.needs} on PATH, and run `make emulators servers`"
        pytest.skip(f"needs {kind.__name__}: {advice}")


def shared_by_workers(kind, folders):
    """The first of xdist's workers to need it starts it. Workers live until the whole run ends."""
    require(kind)
    run = folders.getbasetemp()
    folder = (run.parent if "PYTEST_XDIST_WORKER" in os.environ else run) / kind.__name__
    with folder.with_suffix(".port").open("a+") as note:
        fcntl.lockf(note, fcntl.LOCK_EX)
        note.seek(0)
        if port := note.read():
            return kind(folder, port=int(port))
        running = kind(folder).start()
        owner = os.getpid()
        atexit.register(lambda: os.getpid() == owner and running.stop())
        note.write(str(running.port))
        return running


def emulated(kind, folders, certificates=None):
    require(kind)
    with kind(folders.mktemp(kind.__name__), certificates) as running:
        yield running


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    yield from emulated(Azurite, tmp_path_factory)


@pytest.fixture(scope="session")
def tls_azurite(tmp_path_factory, certificates):
    yield from emulated(Azurite, tmp_path_factory, certificates)


@pytest.fixture(scope="session")
def fake_gcs(tmp_path_factory):
    yield from emulated(FakeGcs, tmp_path_factory)


@pytest.fixture(scope="session")
def nginx(tmp_path_factory):
    yield from emulated(Nginx, tmp_path_factory)


@pytest.fixture(scope="session")
def ceph(tmp_path_factory):
    return shared_by_workers(Ceph, tmp_path_factory)


@pytest.fixture(scope="session")
def seaweedfs(tmp_path_factory):
    return shared_by_workers(SeaweedFS, tmp_path_factory)


@pytest.fixture
def tinyproxy(tmp_path_factory):
    yield from emulated(Tinyproxy, tmp_path_factory)


@pytest.fixture
def set_variables(monkeypatch):
    return lambda variables: [monkeypatch.setenv(*pair) for pair in variables.items()]


@pytest.fixture
def az_root(azurite, set_variables):
    """The URL of a new container, whose account becomes the default one."""
    set_variables(azurite.settings())
    return azurite.new_root()


@pytest.fixture
def gs_root(fake_gcs, set_variables):
    set_variables(fake_gcs.settings())
    return fake_gcs.new_root()


@pytest.fixture
def s3_root(bucket):
    return bucket.url()


@pytest.fixture
def versioned_root(server, set_variables):
    set_variables(server.settings())
    return server.new_bucket(versioned=True).url()


@pytest.fixture
def ceph_root(ceph, set_variables):
    set_variables(ceph.settings())
    return ceph.new_root()


@pytest.fixture
def tenant_root(ceph, set_variables):
    """Another tenant's bucket on Ceph, as `s3://tenant:bucket/`."""
    set_variables(ceph.settings())
    return ceph.new_root_of("red")


@pytest.fixture
def seaweedfs_root(seaweedfs, set_variables):
    set_variables(seaweedfs.settings())
    return seaweedfs.new_root()


@pytest.fixture
def local_root(tmp_path):
    return f"{tmp_path}/store/"


@pytest.fixture(params=["s3", "gs", "az", "local"])
def root(request):
    """An empty place in each store that can be written to."""
    return request.getfixturevalue(f"{request.param}_root")


@pytest.fixture
def hub(monkeypatch):
    with ScriptedS3() as storage, ScriptedHub(storage) as running:
        monkeypatch.setenv("HF_ENDPOINT", running.endpoint)
        yield running


@pytest.fixture
def bucket(server, monkeypatch):
    """A new bucket on the real server, which becomes the default endpoint."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
    return server.new_bucket()


@pytest.fixture
def tls_bucket(tls_server, certificates, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", tls_server.endpoint)
    monkeypatch.setenv("AWS_CA_BUNDLE", certificates.ca)
    return tls_server.new_bucket()


@pytest.fixture
def scripted(monkeypatch):
    """A `ScriptedS3`, which becomes the default endpoint."""
    with ScriptedS3() as running:
        monkeypatch.setenv("AWS_ENDPOINT_URL", running.endpoint)
        yield running


@pytest.fixture
def tls_scripted(certificates, monkeypatch):
    with ScriptedS3(certificates) as running:
        monkeypatch.setenv("AWS_ENDPOINT_URL", running.endpoint)
        monkeypatch.setenv("AWS_CA_BUNDLE", certificates.ca)
        yield running


@pytest.fixture
def no_keys(monkeypatch, tmp_path):
    """No credentials anywhere, and none remembered from another test."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))


@pytest.fixture
def credential_server(no_keys, monkeypatch):
    with CredentialServer() as running:
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", running.url)
        yield running


@pytest.fixture(params=[True, False], ids=["direct", "botocore"])
def new_fetcher(request):
    """Call it after the fixture that sets the endpoint."""
    return functools.partial(safeclient.S3Fetcher, direct=request.param)


@pytest.fixture
def urls(scripted):
    """A hundred objects, each holding its number."""
    return [scripted.put(str(number), str(number).encode()) for number in range(100)]


@pytest.fixture
def small_upload_parts(monkeypatch):
    """Uploads of 3,000 bytes or more, and files of over 1,000, leave in parts of 1,000."""
    monkeypatch.setattr("safeclient._transfer.upload.ONE_REQUEST_SIZE", 3000)
    monkeypatch.setattr("safeclient._transfer.upload._USUAL_PART_SIZES", (1000, 1000))
    monkeypatch.setattr("safeclient._transfer.stream._STAGES", [(1000, 3)])


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr("safeclient._http.retry.RetryPolicy.backoff", lambda *_: 0)


@pytest.fixture(autouse=True)
def fresh_warnings():
    """Some are given once for a process and its children, or after throttles in earlier tests."""
    shared = job_counters.own_row.get().shared
    for word in counter_table.Shared:
        shared[word] = 0


@pytest.fixture
def on_the_loop(monkeypatch):
    """No consumer runs a batch's job itself, as it would if the I/O loop were late or blocked."""
    monkeypatch.setattr("safeclient._concurrency.thread_pool.CoroutineTask.run", lambda self: None)
