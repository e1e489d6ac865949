"""Which pickles count as the job's own."""

import copy
import multiprocessing
import pickle
import sys
from multiprocessing.reduction import ForkingPickler

import pytest

from safeclient._job.pickling import JobOnly, unwrapped


def test_a_plain_pickle_holds_only_the_other_value_and_names_nothing_of_ours():
    data = pickle.dumps(JobOnly("private", "public"))
    assert pickle.loads(data) == "public"
    assert b"private" not in data
    assert b"safeclient" not in data


def test_a_queues_pickle_and_a_copy_have_the_jobs_value():
    state = {"field": JobOnly("private", "public")}
    for other in pickle.loads(ForkingPickler.dumps(state)), copy.copy(state), copy.deepcopy(state):
        assert unwrapped(other["field"]) == "private"


class PickledByHand:
    """As the wrappers that send a closure to a new process with cloudpickle."""

    def __reduce__(self):
        return pickle.loads, (pickle.dumps(JobOnly(7, 3)),)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_any_pickle_that_is_made_to_start_a_process_is_the_jobs(method):
    child = multiprocessing.get_context(method).Process(target=sys.exit, args=[PickledByHand()])
    child.start()
    child.join(60)
    assert child.exitcode == 7
