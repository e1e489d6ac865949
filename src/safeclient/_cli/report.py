"""`safeclient report`: render recordings, and the outputs that `safeclient probe` shares."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from safeclient._errors import InvalidArgumentError, ProbeError
from safeclient.probe._recording import Recording, read_recording
from safeclient.probe._results import make_report

EXIT_STATUS = (
    "Exit status: 0 stable, 1 the job failed, 2 usage, 3 leak or copy-on-read, 4 inconclusive."
)
_BY_VERDICT = {"stable": 0, "leak": 3, "copy-on-read": 3, "inconclusive": 4}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recordings", nargs="+", metavar="RECORDING", help="one for each node")
    add_output_arguments(parser)


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = EXIT_STATUS
    parser.add_argument("--json", metavar="FILE", type=_path, help="write the report as JSON")
    parser.add_argument("--html", metavar="FILE", type=_path, help="write the report as one page")


def _path(text: str) -> Path:
    return Path(text).expanduser()


def run(arguments: argparse.Namespace) -> int:
    paths = list(dict.fromkeys(map(_path, arguments.recordings)))
    check_outputs([arguments.json, arguments.html], inputs=paths)
    try:
        recordings = [read_recording(path) for path in paths]
    except ProbeError as error:
        raise InvalidArgumentError(str(error)) from None
    return publish(recordings, arguments, sys.stdout)


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path] = ()) -> None:
    """Refuse now what would otherwise fail after a long job."""
    taken = {path.resolve() for path in inputs}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise InvalidArgumentError(f"{path} is given twice, and would be overwritten")
        taken.add(path.resolve())
        if path.is_dir():
            raise InvalidArgumentError(f"cannot write {path}: it is a folder")
        if not path.parent.is_dir():
            raise InvalidArgumentError(f"cannot write {path}: there is no folder {path.parent}")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise InvalidArgumentError(f"cannot write {path}: no permission")


def publish(recordings: Sequence[Recording], arguments: argparse.Namespace, out: TextIO) -> int:
    """Judge, write every output that was asked for, and return the exit status."""
    # Imported this late so that the probe stays small, and without threads, while it watches.
    from safeclient.probe._render.terminal import print_summary

    report = make_report(*recordings)
    try:
        if arguments.json:
            arguments.json.write_text(json.dumps(report.to_dict(), indent=2) + "\n")
        if arguments.html:
            report.write_html(arguments.html)
    finally:
        print_summary(report, recordings, out)
    return 1 if report.job_status else _BY_VERDICT[report.verdict]
