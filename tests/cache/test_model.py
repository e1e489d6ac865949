"""Random operations against a dictionary of what each name may return."""

import contextlib
import shutil
import tempfile

from hypothesis import settings, stateful
from hypothesis import strategies as st

from safeclient import Cache, NoSpaceError
from safeclient._cache import maintenance
from tests.cache import support
from tests.cache.support import KIB, Source

NAMES = st.sampled_from("abcdefgh")
SIZES = st.sampled_from([0, 1, 4096, 10 * KIB, 40 * KIB, 90 * KIB, 300 * KIB])


class CacheModel(stateful.RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory = tempfile.mkdtemp()
        self.remote = {name: support.content(name, 20 * KIB) for name in "abcdefgh"}
        self.served = {}  # what was last read under each name: the only thing a hit may return
        self.pins = []
        self.reopen(200 * KIB, "auto", None)

    @stateful.rule(
        limit=st.sampled_from([64 * KIB, 200 * KIB, 500 * KIB]),
        policy=st.sampled_from(["auto", "lru"]),
        revalidate_after=st.sampled_from([None, 0]),
    )
    def reopen(self, limit, policy, revalidate_after):
        self.cache = Cache(self.directory, limit, policy, revalidate_after)
        self.store, self.revalidates = self.cache._store, revalidate_after == 0

    @stateful.rule(name=NAMES, size=SIZES, salt=st.integers(0, 3))
    def overwrite(self, name, size, salt):
        self.remote[name] = support.content(f"{name}{salt}", size)

    def check(self, name, source, data):
        if source.downloads or self.revalidates:
            assert data == self.remote[name]
        else:
            assert data == self.served[name]

    def note(self, name, source):
        if source.downloads and self.cache.stats().uncached == self.uncached:
            self.served[name] = source.data

    @stateful.rule(name=NAMES)
    def get(self, name):
        source, self.uncached = Source(self.remote[name]), self.cache.stats().uncached
        self.check(name, source, support.read(self.store, name, source, 5))
        self.note(name, source)

    @stateful.rule(name=NAMES, start=st.integers(-5, 5000))
    def peek(self, name, start):
        if found := self.store.peek_slices(name, [(start, None)]):
            assert found == [self.served[name][start:]]

    @stateful.rule(name=NAMES)
    def prefetch(self, name):
        source = Source(self.remote[name])
        if support.read_ahead(self.store, name, source, 5) and source.downloads:
            self.served[name] = source.data

    @stateful.rule(name=NAMES)
    def pin(self, name):
        source, stack = Source(self.remote[name]), contextlib.ExitStack()
        try:
            path = stack.enter_context(self.store.pin(name, source, 0.01))
        except NoSpaceError:
            pinned = sum(support.blocks(len(data) or 1) for _, _, data in self.pins)
            assert pinned + support.room_for(1, len(source.data)) + 16 * KIB > self.cache.limit
            return
        self.check(name, source, path.read_bytes())
        self.served[name] = path.read_bytes()
        self.pins.append((stack, path, self.served[name]))

    @stateful.precondition(lambda self: self.pins)
    @stateful.rule(place=st.integers(0, 9))
    def unpin(self, place):
        self.pins.pop(place % len(self.pins))[0].close()

    @stateful.rule(name=NAMES)
    def forget(self, name):
        self.store.forget(name)
        self.served.pop(name, None)

    @stateful.rule()
    def clear(self):
        maintenance.clear(self.store)
        self.served.clear()

    @stateful.rule()
    def verify(self):
        assert all(maintenance.verify(self.store))

    @stateful.invariant()
    def pins_hold_and_only_pins_pass_the_limit(self):
        assert all(path.read_bytes() == data for _, path, data in self.pins)
        if support.folder_size(self.directory) > self.cache.limit:
            assert set(support.object_files(self.cache)) <= {path for _, path, _ in self.pins}

    def teardown(self):
        for stack, _, _ in self.pins:
            stack.close()
        try:
            support.audit(self.cache)
        finally:
            shutil.rmtree(self.directory)


TestCacheModel = CacheModel.TestCase
TestCacheModel.settings = settings(max_examples=60, stateful_step_count=50)
