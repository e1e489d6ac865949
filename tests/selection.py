"""Which cases are left to `make test-long`, and which tests run on the other Pythons."""

import collections
import inspect
import re

# Matched against a test's file and name, whose words are joined by underscores.
_DIFFERS_BY_VERSION = re.compile(
    r"(?<![a-z])(fork|spawn|signal|handler|ctrl_c|lock|(un)?pickl|import|exit)"
    r"|tests/(concurrency|job|local_files|probe/agent)/"
    r"|tests/boto/test_(compat|memory|registry)\.py"
)
_ONE_IN = 8
_USING_TORCH = ("tests/shards/", "tests/streaming/", "tests/torch/")


def needs_an_extra(path):
    """Whether a folder's conftest.py, or a file at its top level, calls `importorskip`."""
    if path.is_dir():
        path /= "conftest.py"
    if path.suffix != ".py" or not path.exists():
        return False
    return bool(re.search(r"^\S.*importorskip\(", path.read_text(), re.M))


def without_extras(items):
    return [item for item in items if "importorskip(" not in inspect.getsource(item.function)]


def by_version(items):
    """The tests of what differs between Pythons or botocores, and a sample of each file's rest."""
    chosen, seen = [], collections.Counter()
    for item in items:
        if _DIFFERS_BY_VERSION.search(item.nodeid.partition("[")[0]):
            chosen.append(item)
            continue
        if seen[item.path] % _ONE_IN == 0:
            chosen.append(item)
        seen[item.path] += 1
    return chosen


def beyond_a_sample(items):
    """The cases of `sampled` tests that are not needed to use each parameter's every value once."""
    tests = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled") and not item.get_closest_marker("long"):
            tests[item.path, item.originalname].append(item)
    for cases in tests.values():
        uses = collections.Counter()
        while any(not uses[value] for case in cases for value in _values(case)):
            best = min(cases, key=lambda case, uses=uses: _staleness(case, uses))
            uses.update(_values(best))
            cases.remove(best)
        yield from cases


def importing_torch_anew(items):
    """The cases whose workers are not forks. Each such worker takes seconds to import torch."""
    for item in items:
        words = item.callspec.id.split("-") if hasattr(item, "callspec") else ()
        if item.nodeid.startswith(_USING_TORCH) and {"spawn", "forkserver"} & {*words}:
            yield item


def _values(case):
    return [(name, id(value)) for name, value in case.callspec.params.items()]


def _staleness(case, uses):
    counts = [uses[value] for value in _values(case)]
    return sum(map(bool, counts)), sum(counts)
