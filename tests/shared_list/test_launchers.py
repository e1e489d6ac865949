"""A named list under each way of starting ranks. Real torchrun and Lightning are beside this."""

import json
import os
import subprocess
import sys

import pytest

from tests.namespaces import AS_A_USER, INVISIBLE, NO_ACCESS, ONLY_PROCESSES, with_proc
from tests.processes import DEADLINE

# Reports which memory file it got, and holds that until the test has heard from every rank.
REPORT = """
import json, logging.handlers, os, subprocess, sys
import safeclient

def named_list():
    return safeclient.SharedList(lambda: range(5), name="train")

def report(shared):
    warnings = [record.getMessage() for record in heard.buffer]
    line = json.dumps([list(shared), shared._buffer.identity.hex(), warnings])
    os.write(1, line.encode() + b"\\n")
    os.read(0, 1)

heard = logging.handlers.BufferingHandler(99)
logging.getLogger("safeclient").addHandler(heard)
"""
RANK = f"{REPORT}os.environ.update(json.loads(sys.argv[1])); report(named_list())"
LAUNCHER = """
import json, os, subprocess, sys
ranks = [subprocess.Popen(words, env=os.environ | more) for words, more in json.loads(sys.argv[1])]
sys.exit(any([process.wait() for process in ranks]))
"""
ADDRESS = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}


def slurm(rank, **more):
    numbers = {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "SLURM_STEP_NUM_TASKS": 2}
    return {name: str(value) for name, value in (numbers | more).items()}


def slurm_job(rank):
    return slurm(rank, SLURM_JOB_ID=os.getpid(), SLURM_STEP_ID=0)


def open_mpi(rank):
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "SIZE": 2, "LOCAL_SIZE": 2}
    return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in numbers.items()}


def torch_style(rank):
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2}
    return ADDRESS | {name: str(value) for name, value in numbers.items()}


def ray(rank):
    return torch_style(rank) | {"LOCAL_WORLD_SIZE": "2", "NODE_RANK": "0"}


def launch(variables=lambda rank: {}, wrapper=(), set_later=lambda rank: {}):
    ranks = [
        ([*wrapper, sys.executable, "-c", RANK, json.dumps(set_later(rank))], variables(rank))
        for rank in range(2)
    ]
    return [sys.executable, "-c", LAUNCHER, json.dumps(ranks)]


def outcome(command, ranks=2, **options):
    """How many copies the ranks hold, and their warnings."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, **options) as job:
        reports = [json.loads(job.stdout.readline()) for _ in range(ranks)]
        job.communicate(timeout=DEADLINE)
    items, identities, warnings = zip(*reports, strict=True)
    assert (job.returncode, items) == (0, (list(range(5)),) * ranks)
    return len(set(identities)), [warning for each in warnings for warning in each]


EXPORTING = 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=2 "$@"; exit $?'


@pytest.mark.parametrize(
    "command",
    [
        launch(slurm),
        launch(slurm, wrapper=["sh", "-c", EXPORTING, "-"]),
        launch(open_mpi),
        launch(set_later=ray),
    ],
    ids=["Slurm", "a script under Slurm", "Open MPI", "Ray"],
)
def test_a_nodes_ranks_hold_one_copy(command):
    assert outcome(command) == (1, [])


def test_two_of_rays_jobs_on_a_node_are_kept_apart():
    command = launch(set_later=lambda job: ray(0) | {"MASTER_PORT": f"2950{job}"})
    assert outcome(command) == (2, [])


STARTS_ITS_PEERS = f"""{REPORT}
shared = named_list() if sys.argv[1] == "before" else None
if "LOCAL_RANK" not in os.environ:
    os.environ.update({ADDRESS}, NODE_RANK="0", LOCAL_RANK="0", WORLD_SIZE="2")
    peer = subprocess.Popen([sys.executable, *sys.argv], env=os.environ | dict(LOCAL_RANK="1"))
report(shared or named_list())
"""


@pytest.mark.parametrize("built", ["before", "after"])
@pytest.mark.parametrize("outer", [{}, slurm(0)], ids=["alone", "one Slurm task a node"])
def test_a_rank_0_that_starts_its_peers_shares_with_them(tmp_path, built, outer):
    (tmp_path / "job.py").write_text(STARTS_ITS_PEERS)
    command = [sys.executable, tmp_path / "job.py", built]
    assert outcome(command, env=os.environ | outer) == (1, [])


AT_IMPORT = f"""{REPORT}
import multiprocessing
shared = named_list()

def rank():
    report(shared)

if __name__ == "__main__":
    multiprocessing.get_context(sys.argv[1]).Process(target=rank).start()
    report(shared)
"""


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_list_built_as_the_main_module_is_imported_again(tmp_path, method):
    (tmp_path / "job.py").write_text(AT_IMPORT)
    assert outcome([sys.executable, tmp_path / "job.py", method]) == (1, [])


@pytest.mark.parametrize(
    ("options", "variables"), [(NO_ACCESS, slurm), (INVISIBLE, slurm), (ONLY_PROCESSES, slurm_job)]
)
def test_ranks_share_where_proc_hides_their_launcher(options, variables):
    assert outcome([*with_proc(options), *launch(variables, AS_A_USER)]) == (1, [])


USER_NAMESPACE = ["unshare", "--map-root-user"]
OWN_TMP = ["--mount", "sh", "-c", 'mount -t tmpfs none $TMPDIR && "$@"', "-"]
CONTAINER = [*USER_NAMESPACE, "--pid", "--fork", "--mount-proc"]


@pytest.mark.parametrize(
    ("options", "command"),
    [
        ("hidepid=0", launch(slurm, USER_NAMESPACE)),
        (INVISIBLE, launch(slurm_job, ["env", "TMPDIR=/dev/shm", *USER_NAMESPACE, *OWN_TMP])),
        ("hidepid=0", launch(torch_style, [*USER_NAMESPACE, "--fork", "--pid"])),
        ("hidepid=0", launch(slurm_job, [*CONTAINER, "--net"])),
        ("hidepid=0", launch(set_later=torch_style)),
        (None, launch(slurm)),
    ],
    ids=["user namespaces", "own /tmp", "outer /proc", "containers", "own ranks", "no /proc"],
)
def test_a_rank_that_cannot_share_says_so(options, command):
    copies, warnings = outcome([*with_proc(options), *command])
    assert copies == 2
    assert warnings
    assert all("its own copy of SharedList 'train'" in warning for warning in warnings)
