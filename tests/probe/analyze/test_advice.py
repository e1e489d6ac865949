"""What a report says about a finding: each cause once, and only what its reader can do."""

import numpy as np
import pytest

from safeclient.probe._results import make_report
from tests.probe.synthetic import INSIGHT, MIB, process, recording, times, with_agent

T = times(np.random.default_rng(0))
NO_COUNTS = {"sessions": 0, "clients": 0, "nodes": 0}
ONLY_A_HOLDER = INSIGHT["insight"] | {"counts": NO_COUNTS, "cycles": [], "containers": []}


def explained(host="node", **insight):
    job = recording(T, with_agent(in_use=10 * T), agent="explain", host=host)
    job.add({"insight": ONLY_A_HOLDER | insight})
    return job


def test_a_holder_and_its_line_are_one_hint_under_their_finding():
    report = make_report(explained())
    (hint,) = report.hints
    assert (hint.kind, hint.source) == ("holder", "kept")
    assert hint.message.endswith("comes from `train.py:1`: `kept.append(batch)`")
    assert "inside the job" not in str(report)
    assert str(report).count("kept.append(batch)") == 1


def test_another_line_keeps_its_own_hint():
    report = make_report(explained(lines=[["train.py:1", MIB], ["train.py:2", 50 * MIB]]))
    assert [hint.source for hint in report.hints] == ["kept", "train.py:2"]


@pytest.mark.parametrize(
    ("kind", "insight"),
    [
        ("boto3-sessions", {"counts": NO_COUNTS | {"sessions": 9}}),
        ("cycle", {"cycles": [{"source": "train.py:1", "items": 99, "size": MIB}]}),
        ("pinned-views", {"containers": INSIGHT["insight"]["containers"]}),
    ],
)
def test_a_known_pattern_is_one_hint_with_its_holder_and_line(kind, insight):
    (hint,) = make_report(explained(**insight)).hints
    assert hint.kind == kind
    assert "`kept` holds 99 items" in hint.message
    assert hint.message.count("kept.append(batch)") == 1


def test_nodes_with_one_cause_get_its_hint_and_advice_once():
    report = make_report(explained("a"), explained("b"))
    assert (len(report.findings), len(report.hints)) == (2, 1)
    assert str(report).count("something keeps") == 1


@pytest.mark.parametrize(
    ("processes", "agent"),
    [
        ([with_agent(in_use=5 * T)], "on"),
        ([with_agent(other=5 * T)], "on"),
        ([with_agent(), process(1, "worker", parent=0, anon=(200 + 5 * T) * MIB)], "on"),
        ([process(anon=(200 + 5 * T) * MIB)], "off"),
        ([with_agent(cpu=0, wakeups=0)], "on"),
        ([with_agent(cpu=T, wakeups=10 * T)], "on"),
    ],
)
def test_only_a_user_of_the_command_is_told_of_flags(processes, agent):
    by_command, in_python = (
        str(make_report(recording(T, *processes, agent=agent, in_process=in_process)))
        for in_process in (False, True)
    )
    assert "--" in by_command
    assert "--" not in in_python
    assert "safeclient probe" not in " ".join(in_python.split())
