"""What a save costs on a slow link: the requests that have to wait for each other."""

import threading

import pytest

from tests.processes import DEADLINE
from tests.torch.checkpoint.support import kinds, on_another_machine, save

RUN = "s3://bucket/run"


def check_rounds(scripted, rounds, url):
    """No request is answered until its whole round has come, so none may wait for another."""

    def hold(request, reply):
        barrier = next(waiting, threading.Barrier(1))
        try:
            barrier.wait(DEADLINE / 4)
        except threading.BrokenBarrierError:
            broken.append((request.operation, request.key, request.query.get("prefix")))

    barriers, broken = [threading.Barrier(count) for count in rounds], []
    waiting = iter([barrier for barrier in barriers for _ in range(barrier.parties)])
    scripted.forget()
    scripted.always(hold)
    save(1, url)
    assert (broken, len(scripted.requests)) == ([], sum(rounds))
    scripted.forget()


# The data. The side file and the check. The commit. The lease's removal and a look for leftovers.
AFTER_THE_LEASE = [1, 2, 1, 2]


@pytest.mark.parametrize(
    ("parts", "listings"), [([""], 4), (["/model", "/optimizer"], 9)], ids=["whole", "parts"]
)
def test_a_save_takes_four_round_trips_beside_its_data(scripted, parts, listings):
    with on_another_machine():
        for step in 1, 2:
            for part in parts:
                save(step, f"{RUN}/step-{step}{part}")
        check_rounds(scripted, [1 + listings, *AFTER_THE_LEASE], f"{RUN}/step-3{parts[0]}")


def test_the_first_save_of_a_resumed_job_takes_one_more(scripted):
    with on_another_machine():
        save(1, f"{RUN}/step-1")
    check_rounds(scripted, [3, 1, *AFTER_THE_LEASE], f"{RUN}/step-2")


def test_a_save_whose_clock_is_behind_leaves_no_second_lease(scripted):
    with on_another_machine(clock=3600):
        save(1, f"{RUN}/step-1")
    scripted.forget()
    save(2, f"{RUN}/step-2")
    stored = [each.key for each in scripted.requests if each.method == "PUT"]
    assert sum(key.endswith("lease") for key in stored) == 2
    assert kinds(scripted, f"{RUN}/step-2") == ["checksums", "distcp", "metadata"]
