"""fsspec's own suite for any filesystem."""

import functools
import posixpath

import pytest
from fsspec.tests import abstract

import safeclient.fsspec

OTHERS = "gs", "az", "tenant", "seaweedfs"


class Quiet(safeclient.fsspec.FileSystem):
    """The suite wants a folder without `recursive` to be skipped in silence, and we refuse it."""

    def _quietly(self, call, *arguments, **options):
        try:
            getattr(super(), call)(*arguments, **options)
        except safeclient.InvalidArgumentError as error:
            if options.get("recursive") or "recursive=True" not in str(error):
                raise

    copy = functools.partialmethod(_quietly, "copy")
    get = functools.partialmethod(_quietly, "get")
    put = functools.partialmethod(_quietly, "put")


class WithoutEmptyFolders(Quiet):
    """SeaweedFS drops an emptied folder only after a while, and the suite looks at once."""

    def rm(self, path, *arguments, **options):
        super().rm(path, *arguments, **options)
        first = path if isinstance(path, str) else path[0]
        self._drop_empty_folders(f"s3://{first.partition('/')[0]}/")

    def _drop_empty_folders(self, url):
        fetcher = safeclient.Fetcher()
        for folder in [info.url for info in fetcher.list(url, recursive=False) if not info.etag]:
            self._drop_empty_folders(folder)
            if not list(fetcher.list(folder)):
                fetcher.delete(folder)


class Fixtures(abstract.AbstractFixtures):
    @pytest.fixture(params=["s3", *(pytest.param(k, marks=pytest.mark.long) for k in OTHERS)])
    def fs_path(self, request):
        return request.getfixturevalue(f"{request.param}_root").removeprefix("s3://") + "root"

    @pytest.fixture
    def fs(self, fs_path, request):
        is_on_seaweedfs = request.node.callspec.params["fs_path"] == "seaweedfs"
        return WithoutEmptyFolders() if is_on_seaweedfs else Quiet()

    @pytest.fixture
    def fs_join(self):
        return posixpath.join

    @pytest.fixture
    def supports_empty_directories(self):
        return False


class TestCopy(abstract.AbstractCopyTests, Fixtures):
    pass


class TestGet(abstract.AbstractGetTests, Fixtures):
    pass


class TestPut(abstract.AbstractPutTests, Fixtures):
    pass


class TestPipe(abstract.AbstractPipeTests, Fixtures):
    pass


class TestOpen(abstract.AbstractOpenTests, Fixtures):
    pass


def test_no_part_of_the_suite_is_left_out():
    theirs = {kind for name, kind in vars(abstract).items() if name.endswith("Tests")}
    assert theirs == {kind.__bases__[0] for kind in Fixtures.__subclasses__()}
