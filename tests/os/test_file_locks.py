import gc
import os

from safeclient._os.file_locks import Descriptor, lock_excludes, try_lock


def test_a_finaliser_cannot_unlock_another_file_that_has_got_its_number(tmp_path):
    def holding(descriptor):
        try:
            yield
        finally:  # the collector has closed it by now
            others.append(Descriptor(tmp_path / "other", os.O_RDWR | os.O_CREAT))
            try_lock(others[0].fd)
            seen.append((descriptor.is_open, descriptor.fd == others[0].fd))
            descriptor.close()

    others, seen = [], []
    gc.collect()
    cycle = [holding(Descriptor(tmp_path / "first", os.O_RDWR | os.O_CREAT))]
    next(cycle[0])
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert seen == [(False, True)]
    assert lock_excludes(tmp_path / "other")
