"""`Report`: an analysis together with its recordings, from which it can render itself.

The analysis and the renderers load numpy, scipy, rich and matplotlib, and numpy starts threads. So
they are imported on first use, and never while the probe only watches.
"""

import dataclasses
import io
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safeclient.probe._analyze.analysis import Analysis, Finding, Hint
from safeclient.probe._recording import Recording

__all__ = ["Finding", "Hint", "Report", "make_report"]  # older pickles look for the classes here

_FORMAT = 1


@dataclasses.dataclass(frozen=True)
class Report(Analysis):
    """A verdict with its evidence. `str(report)` is the summary, and a notebook shows the page."""

    _recordings: tuple[Recording, ...] = dataclasses.field(default=(), repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """The contents of the JSON file."""
        text = json.dumps(_fields(self), allow_nan=False, default=dataclasses.asdict)
        return {"format": _FORMAT, **json.loads(text)}

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one page that needs no network."""
        from safeclient.probe._render.html import render_page

        Path(path).write_text(render_page(self, self._recordings), encoding="utf-8")

    def _repr_html_(self) -> str:
        from safeclient.probe._render.html import render_fragment

        return render_fragment(self, self._recordings)

    def __str__(self) -> str:
        from safeclient.probe._render.terminal import print_summary

        text = io.StringIO()
        print_summary(self, self._recordings, text, plain=True)
        return text.getvalue()


def make_report(*recordings: Recording, analyses: Sequence[Analysis] = ()) -> Report:
    """One report from a recording for each node or rank, and their analyses if already made."""
    from safeclient.probe._analyze.verdict import analyze, merge

    analyses = analyses or [analyze(recording) for recording in recordings]
    merged = merge(analyses, recordings)
    return Report(**_fields(merged), _recordings=recordings)


def _fields(analysis: Analysis) -> dict[str, Any]:
    return {field.name: getattr(analysis, field.name) for field in dataclasses.fields(Analysis)}
