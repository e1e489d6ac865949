"""What the probe loads, and when. Each test looks into a fresh interpreter."""

import json
import subprocess
import sys

AWS = {"boto3", "botocore", "s3transfer"}
PAGE = {"matplotlib", "jinja2", "markupsafe"}
HEAVY = AWS | PAGE | {"numpy", "scipy", "statistics", "rich", "torch"}
PRELUDE = """
import json, sys
def show():
    print(json.dumps([name.partition(".")[0] for name in list(sys.modules)]))
"""


def packages_at_each_show(code, folder):
    command = [sys.executable, "-c", PRELUDE + code]
    output = subprocess.check_output(command, cwd=folder, text=True, timeout=120)
    return [set(json.loads(line)) for line in output.splitlines()]


def test_leak_probe_loads_nothing_heavy_until_a_report_is_wanted(tmp_path):
    code = """
from safeclient.probe import Finding, Hint, LeakProbe, Report
with LeakProbe(record="recording") as probe:
    for _ in range(40):
        probe.step()
show()
report = probe.report()
report.to_dict(), str(report)
show()
report.write_html("page")
show()
"""
    watching, judged, rendered = packages_at_each_show(code, tmp_path)
    assert watching & HEAVY == set()
    assert judged & (AWS | PAGE | {"scipy"}) == {"scipy"}
    assert rendered & (AWS | PAGE) == PAGE


def test_the_command_loads_nothing_heavy_while_it_watches_and_never_boto3(tmp_path):
    code = """
from safeclient._cli import main, report
publish = report.publish
report.publish = lambda *arguments: show() or publish(*arguments)
assert main.main(["probe", "--explain", "--html", "page", "--", "sleep", "0.5"]) == 4
show()
"""
    watching, finished = packages_at_each_show(code, tmp_path)
    assert watching & HEAVY == set()
    assert finished & AWS == set()
