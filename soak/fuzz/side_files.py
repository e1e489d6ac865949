"""A checkpoint's side file, as it is and under a checksum that matches, and its lease."""

import contextlib
import os
import sys
import types

import safeclient

# Neither file needs torch, which the package's own `__init__` would import.
sys.modules["safeclient.torch"] = _package = types.ModuleType("safeclient.torch")
_package.__path__ = [os.path.join(safeclient.__path__[0], "torch")]

from safeclient.torch._checkpoint import lease  # noqa: E402
from safeclient.torch._checkpoint.side_file import SideFile, crc_of  # noqa: E402

_SIDE = SideFile(2, 7, {"__0_0.distcp": {"0": 1, "4096": 2}})


class _Folder(types.SimpleNamespace):
    fetcher = types.SimpleNamespace(stat=lambda url: safeclient.ObjectInfo(url, 0, "", None))

    def read(self, name):
        return self.data

    def list(self):
        return {}

    def write(self, name, data):
        pass

    def __truediv__(self, name):
        return name


def seeds():
    yield _SIDE.encode().partition(b"\n")[0]
    yield _SIDE.encode()
    yield b'{"machine": "%s", "pid": 1, "ranks": 2}' % lease._machine().encode()


def check(data):
    ranks = lease.ranks_if_dead(_Folder(data=data), "0" * 32, 1e12)
    assert ranks is None or ranks in range(2**20 + 1)
    for stored in data, b"%s\n%08x\n" % (data, crc_of(data)):
        with contextlib.suppress(safeclient.TransferError):
            side = SideFile.decode(stored, "url")
            numbers = [crc for crcs in side.items.values() for crc in crcs.values()]
            assert {type(each) for each in (side.ranks, side.metadata, *numbers)} == {int}
            assert 0 < side.ranks <= 2**20
            return True
    return bool(ranks)
