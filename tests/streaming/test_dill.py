# ruff: noqa: E402
import sys
import typing

import pytest

streaming = pytest.importorskip("streaming")
dill = pytest.importorskip("dill")

import safeclient.streaming
from tests.streaming.support import ids, in_child, write_shards

T = typing.TypeVar("T")


def test_dill_copies_the_main_scripts_subclass_under_install(tmp_path):
    write_shards(tmp_path / "source", 4)

    def job():
        safeclient.streaming.install()

        class Typed(streaming.StreamingDataset, typing.Generic[T]):
            __module__, __qualname__ = "__main__", "Typed"

            def __iter__(self):
                return ({"id": sample["id"] + 10} for sample in super().__iter__())

        sys.modules["__main__"].Typed = Typed
        dataset = Typed[int](remote=f"{tmp_path}/source", local=f"{tmp_path}/local", batch_size=1)
        copied = dill.copy(dataset)
        assert isinstance(copied, safeclient.streaming.StreamingDataset)
        return ids(copied)

    assert in_child(job) == [10, 11, 12, 13]
