"""The public result classes."""

import pickle
from pathlib import Path

import safeclient.probe
from safeclient.probe import Finding, Hint, Report

# A report on recording-v1.jsonl with one hint added, pickled by commit 97da496.
FIRST_RELEASE = Path(__file__).with_name("report-v1.pickle")


def test_results_pickled_by_the_first_release_still_load(tmp_path):
    report = pickle.loads(FIRST_RELEASE.read_bytes())
    (finding,), (hint,) = report.findings, report.hints
    assert (type(report), type(finding), type(hint)) == (Report, Finding, Hint)
    assert (finding.cause, finding.role, finding.rank) == ("heap", "worker", 1)
    assert report.to_dict()["hints"][0]["source"] == "train.py:7"
    # The process table and the charts come from the recording inside the pickle.
    assert "rank 1: worker" in str(report)
    report.write_html(tmp_path / "page")
    assert "data:image/svg+xml" in (tmp_path / "page").read_text()


def test_results_go_by_their_public_names():
    modules = {getattr(safeclient.probe, name).__module__ for name in safeclient.probe.__all__}
    assert modules == {"safeclient.probe"}
    report = pickle.loads(FIRST_RELEASE.read_bytes())
    pickled = pickle.dumps(report)
    assert b"_results" not in pickled
    assert b"_analyze" not in pickled
    assert (pickle.loads(pickled), str(pickle.loads(pickled))) == (report, str(report))
