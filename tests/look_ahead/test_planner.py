"""A planner starts keys in reading order, as far as its destination has room."""

import pytest

from safeclient._look_ahead.planner import Destination, Planner
from safeclient._look_ahead.window import NoRoom, Window


class Shelf(Destination):
    def __init__(self, most):
        self.most, self.refusing, self.skipping, self.holding = most, set(), set(), set()

    def new_window(self):
        return Window(self.fetch, 2)

    def fetch(self, key):
        if key in self.refusing:
            raise NoRoom
        return key

    def room(self, window):
        return self.most - len(window)

    def admit(self, key, window):
        if key in self.holding:
            raise NoRoom
        return key not in self.skipping


def settled(planner):
    """For each key that has a job, whether that has fetched it."""
    return {key: task.join().succeeded for key, task in planner.window.items()}


def test_room_that_a_read_frees_goes_to_the_next_key():
    planner = Planner(Shelf(2))
    planner.extend("abcd")
    assert list(settled(planner)) == ["a", "b"]
    assert (planner.remove("a").result(), planner.remove("c")) == ("a", None)
    planner.top_up()
    assert list(settled(planner)) == ["b", "d"]


def test_a_refused_key_gets_new_room_before_a_later_one():
    shelf = Shelf(2)
    shelf.refusing = {"a"}
    planner = Planner(shelf)
    planner.extend("abc")
    assert settled(planner) == {"a": False, "b": True}
    shelf.refusing, shelf.most = set(), 3
    planner.top_up()
    assert settled(planner) == {"a": True, "b": True}


def test_a_key_that_is_held_back_holds_back_those_after_it():
    shelf = Shelf(9)
    shelf.skipping, shelf.holding = {"a"}, {"c"}
    planner = Planner(shelf)
    planner.extend("abcd")
    assert list(settled(planner)) == ["b"]
    shelf.holding = set()
    planner.top_up()
    assert list(settled(planner)) == ["b", "c", "d"]


@pytest.mark.parametrize("now, later, started", [("b", "xy", "bx"), ("xyz", "a", "axyz")])
def test_a_new_plan_keeps_only_the_jobs_that_it_wants(now, later, started):
    planner = Planner(Shelf(2))
    planner.extend("abc")
    planner.replace(list(now), list(later))
    assert "".join(settled(planner)) == started
