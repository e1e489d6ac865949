"""One reading of a process from inside it, under the names of the recording's columns."""

from __future__ import annotations

import gc
import sys
from _io import FileIO

from .allocators import MALLOC, malloc_bytes, pymalloc_bytes
from .pools import Pools
from .stack import MainThread


class Counters:
    """Not thread-safe."""

    def __init__(self) -> None:
        self._main_thread = MainThread()
        self._pools = Pools()
        self._floor: tuple[int, int] | None = None
        self._python = (0, 0)

    def note_floor(self) -> tuple[int, int]:
        """What a step holds for a moment hides a slow leak, so a reading has the lowest seen."""
        now = malloc_bytes()
        self._floor = min(self._floor or now, now)
        return now

    def read(self) -> dict[str, int | str]:
        self._python = pymalloc_bytes() or self._python
        now = self.note_floor()
        resident, mapped, table_size = _read_status()
        (used, free), self._floor = self._floor or now, None
        counted = sum(now) + sum(self._python)
        return {
            "allocator": MALLOC,
            "malloc_used": used,
            "malloc_free": free,
            "python_used": self._python[0],
            "python_free": self._python[1],
            "other": resident - counted,
            "other_mapped": mapped - counted,
            "full_collections": gc.get_stats()[-1]["collections"],
            "modules": len(sys.modules),
            **self._main_thread.activity(),
            **self._pools.read(table_size),
            **cuda_memory(),
        }


def _read_status() -> tuple[int, int, int]:
    """Anonymous memory, swap included; all that is mapped for writing; the descriptors' slots."""
    with FileIO("/proc/self/status") as file:
        status = file.read()

    def field(name: bytes) -> int:
        return int(status[status.index(name) + len(name) :].split(None, 1)[0])

    anonymous = field(b"\nRssAnon:") + field(b"\nVmSwap:")
    return anonymous << 10, field(b"\nVmData:") << 10, field(b"\nFDSize:")


def cuda_memory() -> dict[str, int]:
    """Of all devices, and what is left on the fullest. Starts no CUDA."""
    cuda = sys.modules.get("torch.cuda")
    if not cuda or not getattr(cuda, "is_initialized", bool)():
        return {}
    used = {device: cuda.memory_allocated(device) for device in range(cuda.device_count())}
    left = (cuda.get_device_properties(device).total_memory - n for device, n in used.items())
    return {
        "cuda": sum(used.values()),
        "cuda_reserved": sum(map(cuda.memory_reserved, used)),
        "cuda_left": min(left),
    }
