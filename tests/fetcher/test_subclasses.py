import copy
import pickle
import threading

import pytest

import safeclient
from safeclient._fetcher.s3 import added_attributes


class Tenant(safeclient.S3Fetcher):
    def __init__(self, name, **arguments):
        super().__init__(**arguments)
        self.name, self.timeout, self.itself = name, "a name that the pickle has too", self


class Slotted(safeclient.Fetcher):
    __slots__ = ("name", "never_set")

    def __init__(self, name, **arguments):
        super().__init__(**arguments)
        self.name = name


@pytest.mark.parametrize("kind", [Tenant, Slotted])
@pytest.mark.parametrize(
    "duplicate", [lambda each: pickle.loads(pickle.dumps(each)), copy.copy, copy.deepcopy]
)
def test_a_subclass_keeps_its_attributes(scripted, tmp_path, kind, duplicate):
    scripted.put("key", b"value")
    fetcher = kind("a", cache=safeclient.Cache(tmp_path, "1mb"))
    assert fetcher.get("s3://bucket/key") == b"value"
    other = duplicate(fetcher)
    assert (type(other), other.name, other.get("s3://bucket/key")) == (kind, "a", b"value")
    assert set(added_attributes(other)) == {"name", *(["timeout", "itself"] * (kind is Tenant))}


def test_a_filesystem_can_be_hashed_whatever_its_fetcher_holds(scripted):
    filesystems = pytest.importorskip("safeclient.fsspec")
    fetcher = Tenant(threading.Lock())
    assert len({filesystems.FileSystem(fetcher), filesystems.FileSystem(fetcher)}) == 1
