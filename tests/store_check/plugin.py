"""Points the contract suite at one store, and notes each outcome in a file."""

import itertools
import json

import pytest

from tests.tuning import no_hedges, no_stalls, small_parts  # noqa: F401

_numbers = itertools.count()


def pytest_addoption(parser):
    parser.addoption("--store", help="the URL of an empty prefix")
    parser.addoption("--store-kind", help="s3, gs or az")
    parser.addoption("--outcomes", help="gets a line of JSON for each test")


def pytest_collection_modifyitems(config, items):
    def is_of_this_store(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        name = given.get("store") or given.get("source") or given.get("kind") or "none"
        return name.split()[0] == config.getoption("store_kind")

    items[:] = filter(is_of_this_store, items)


@pytest.fixture
def s3_root(request):
    return f"{request.config.getoption('store')}{next(_numbers)}/"


@pytest.fixture
def gs_root(s3_root):
    return s3_root


@pytest.fixture
def az_root(s3_root):
    return s3_root


def pytest_runtest_makereport(item, call):
    if call.excinfo or call.when == "call":
        why = call.excinfo and call.excinfo.exconly().partition("\n")[0]
        with open(item.config.getoption("outcomes"), "a") as outcomes:
            print(json.dumps([item.name, why]), file=outcomes)
