"""The table of processes."""

import numpy as np

from safeclient.probe._analyze.timeline import Timeline
from safeclient.probe._render.process_table import HEADINGS, rows
from tests.probe.synthetic import process, recording, times

T = times(np.random.default_rng(0))


def test_a_run_with_one_early_reading_of_pss_is_still_shown_at_its_end():
    job = recording(T, process(descriptors=np.where(T > 5, 99, 10)))
    timeline = Timeline(job)
    (series,) = timeline.series
    series.column("pss_anon")[1:] = np.nan
    series.column("pss_anon")[0] = 1
    cells = dict(zip(HEADINGS, rows(timeline, [])[0].cells, strict=True))
    assert (cells["fds"], cells["anon"]) == ("99", "-")
