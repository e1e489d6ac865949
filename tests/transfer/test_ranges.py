import threading

import hypothesis
import pytest
from hypothesis import strategies as st

import safeclient
from safeclient._transfer import ranges
from testbed import faults
from tests.data import noise
from tests.processes import DEADLINE

DATA = noise(3_000_000)
FAR_APART = [(0, 10), (1_000_000, 1_000_010), (2_000_000, 2_000_010)]


@pytest.mark.usefixtures("no_stalls")
def test_near_ranges_share_a_request_and_distant_ones_run_at_once(scripted, new_fetcher):
    pairs, together = [*FAR_APART, (500, 600), (5, 20)], threading.Barrier(3)
    scripted.always(lambda request, reply: together.wait(DEADLINE))
    got = new_fetcher().get_ranges(scripted.put("key", DATA), pairs)
    assert got == [DATA[start:end] for start, end in pairs]
    asked = sorted(request.headers["Range"] for request in scripted.requests)
    assert asked == ["bytes=0-599", "bytes=1000000-1000009", "bytes=2000000-2000009"]


@pytest.mark.parametrize("new", [noise(3_000_000, 1), b"short"], ids=["as long", "shorter"])
def test_ranges_are_of_one_version(scripted, monkeypatch, new):
    monkeypatch.setattr("safeclient._transfer.download.PARTS_AT_ONCE", 0)  # one after another
    url = scripted.put("key", DATA)
    scripted.then(lambda request, reply: scripted.put("key", new))
    assert safeclient.S3Fetcher().get_ranges(url, FAR_APART) == [new[a:b] for a, b in FAR_APART]


def test_ranges_that_cannot_be_compared_come_from_one_reply(scripted):
    scripted.always(faults.header("ETag", None))
    found = safeclient.S3Fetcher().get_ranges(scripted.put("key", DATA), FAR_APART)
    assert found == [DATA[start:end] for start, end in FAR_APART]
    assert scripted.requests[-1].headers["Range"].startswith(f"bytes={min(FAR_APART)[0]}-")
    assert len(scripted.requests) == len(FAR_APART) + 1


def test_any_ranges_equal_slices(scripted, monkeypatch):
    monkeypatch.setattr(ranges, "_LARGEST_GAP", 5)
    url, fetcher = scripted.put("key", DATA[:100]), safeclient.S3Fetcher()
    end = st.none() | st.integers(-120, 120)

    @hypothesis.given(st.lists(st.tuples(end, end), max_size=6))
    def check(pairs):
        assert fetcher.get_ranges(url, iter(pairs)) == [DATA[:100][a:b] for a, b in pairs]

    check()
