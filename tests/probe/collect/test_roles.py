import pytest

from safeclient.probe._collect.roles import ProcessInfo, assign_roles

SPAWNED = "python -c from multiprocessing.spawn import spawn_main --multiprocessing-fork"
FORK_SERVER = "python -c from multiprocessing.forkserver import main"


def python(parent, arguments="python train.py", name="python", **info):
    return ProcessInfo(parent, name, arguments, **info)


def shell(parent, **info):
    return ProcessInfo(parent, "bash", "bash run.sh", python=False, **info)


TREES = {
    "a script behind a shell": [
        (shell(None), "launcher", None),
        (python(0), "main", None),
        (python(1, SPAWNED), "worker", None),
        (python(1, "python tool.py"), "other", None),
    ],
    "no Python at all": [(shell(None), "main", None), (shell(0), "other", None)],
    "a fork server": [
        (python(None), "main", None),
        (python(0, FORK_SERVER), "other", None),
        (python(1, FORK_SERVER, forked=True), "worker", None),
    ],
    "torchrun with the node's number in RANK": [
        (python(None, name="pt_elastic", rank=1), "launcher", None),
        (shell(0, rank=1), "launcher", None),
        (python(1, rank=1), "rank", 1),
        (python(2, name="pt_data_worker", forked=True, rank=1), "worker", 1),
        (shell(2, rank=1), "other", 1),
    ],
    "torch.multiprocessing.spawn": [
        (python(None), "launcher", None),
        (python(0, SPAWNED, has_process_group=True), "rank", None),
    ],
    "a first rank that starts the others": [
        (python(None, has_process_group=True), "rank", 0),
        (python(0, rank=1), "rank", 1),
        (python(0, name="pt_data_worker", forked=True), "worker", 0),
    ],
}


@pytest.mark.parametrize("name", TREES)
def test_roles(name):
    roles = assign_roles({id: info for id, (info, _, _) in enumerate(TREES[name])})
    assert list(roles.values()) == [(role, rank) for _, role, rank in TREES[name]]
