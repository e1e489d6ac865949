import fcntl
import gc

from safeclient._local_files.file_locks import Descriptor, lock_excludes, try_lock


def opened_under_a_high_number(path):
    """Other threads open and close files meanwhile, and they get the lowest numbers."""
    with open(path, "w") as file:
        return Descriptor.made_by(lambda: fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, 900))


def test_a_finaliser_cannot_unlock_another_file_that_has_got_its_number(tmp_path):
    def holding(descriptor):
        try:
            yield
        finally:  # the collector has closed it by now
            others.append(opened_under_a_high_number(tmp_path / "other"))
            try_lock(others[0].fd)
            seen.append((descriptor.is_open, descriptor.fd == others[0].fd))
            descriptor.close()

    others, seen = [], []
    gc.collect()
    cycle = [holding(opened_under_a_high_number(tmp_path / "first"))]
    next(cycle[0])
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert seen == [(False, True)]
    assert lock_excludes(tmp_path / "other")
