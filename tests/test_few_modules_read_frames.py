"""Outside the probe, three modules touch frames, each for one reason."""

import re
from pathlib import Path

import safeclient

PACKAGE = Path(safeclient.__file__).parent
FRAMES = re.compile(
    r"\b(_getframe|_current_frames|currentframe|inspect\.stack|(walk|extract)_(stack|tb)"
    r"|(tb|gi)_frame|f_(back|code|globals|locals))\b"
)
READERS = {
    "_callers.py",  # the running stack, for what torch does not pass on
    "_errors.py",  # a traceback, to free what our finished frames hold
    "_interrupts.py",  # a traceback, to tell what a signal handler raised
}


def test_no_other_module_reads_a_frame():
    readers = [path for path in PACKAGE.rglob("*.py") if FRAMES.search(path.read_text())]
    names = {str(path.relative_to(PACKAGE)) for path in readers}
    assert {name for name in names if not name.startswith("probe/")} == READERS
