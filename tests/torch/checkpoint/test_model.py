"""A seeded mix of saves, rollbacks, copies, prunes, delays and kills, against a list of steps."""

import dataclasses
import itertools
import random
import time

import pytest

import safeclient
from safeclient.torch import latest_checkpoint, prune_checkpoints
from testbed import faults
from tests.torch.checkpoint.support import Held, failure_of, load, on_another_machine, save

REFUSE = faults.error(400, "Refused")


class Model:
    """`kept` has the name and value of each step that has to load, the latest last."""

    def __init__(self, scripted, seed):
        self.server, self.random = scripted, random.Random(seed)
        self.parts = ["/model", "/optimizer"] if seed % 2 else [""]
        self.run, self.values, self.step = "run", itertools.count(1), 20
        self.kept = {}
        save(0, f"{self.url}/best")
        self.save()

    @property
    def url(self):
        return f"s3://bucket/{self.run}"

    def save(self, step=None):
        self.step = self.step + 1 if step is None else step
        name, value = f"step-{self.step}", next(self.values)
        for part in self.parts:
            with on_another_machine(clock=self.random.uniform(-1e6, 1e6)):
                save(value, f"{self.url}/{name}{part}")
        self.kept.pop(name, None)
        self.kept[name] = value

    def roll_back(self):
        self.save(max(self.step - self.random.randint(0, 3), 0))

    def die_at(self, number):
        """No request from this one on arrives, so the job cannot clean up, as after a kill."""
        self.server.then(*[None] * number, *[REFUSE] * 200)

    def kill_a_save(self):
        name, value = f"step-{1000 + next(self.values)}", next(self.values)
        for part in self.parts[:-1]:
            save(value, f"{self.url}/{name}{part}")
        self.die_at(self.random.randrange(14))
        failure_of(save, value, url := f"{self.url}/{name}{self.parts[-1]}")
        self.server.forget()
        if not failure_of(load, url):
            self.kept[name] = value
        else:
            self.check()
            self.save()

    def pruned_to(self, keep):
        self.kept = dict(list(self.kept.items())[-keep:])
        return keep

    def prune(self):
        keep = self.pruned_to(self.random.randint(1, 3))
        prune_checkpoints(self.url, keep)
        keys = {key for _, key in self.server.objects if key.startswith(f"{self.run}/step-")}
        steps = {"/".join(key.split("/")[:2]) for key in keys}
        whole = [s for s in steps if all(f"{s}{part}/.metadata" in keys for part in self.parts)]
        # A save that died on another machine holds its step until its lease is old.
        assert len([s for s in whole if not self.has_a_lease(s, keys)]) <= keep

    def has_a_lease(self, step, keys):
        return any(key.startswith(f"{step}/") and key.endswith("lease") for key in keys)

    def kill_a_prune(self):
        self.die_at(self.random.randrange(50))
        try:
            prune_checkpoints(self.url, self.pruned_to(1))
        except safeclient.TransferError as error:
            assert "Refused" in str(error)
        self.server.forget()

    def save_during_a_prune(self):
        number = self.random.randrange(40)
        held = Held(self.server, number, prune_checkpoints, self.url, self.pruned_to(1))
        self.roll_back()
        self.pruned_to(1)
        self.check()
        held.finish()

    def wait(self):
        seconds = self.random.choice([60, 3600, 10 * 86400])
        for stored in self.server.objects.values():
            stored.modified -= seconds

    def copy(self):
        """Key by key in any order, while another job looks at the copy and prunes it."""
        old, self.run = self.run, f"{self.run}-copy"
        keys = sorted(key for _, key in self.server.objects if key.startswith(f"{old}/"))
        keeps_times = self.random.random() < 0.5
        for key in self.random.sample(keys, len(keys)):
            stored = self.server.objects.pop(("bucket", key))
            modified = stored.modified if keeps_times else time.time()
            copied = dataclasses.replace(stored, modified=modified)
            self.server.objects["bucket", self.run + key.removeprefix(old)] = copied
            if self.random.random() < 0.15:
                self.look_half_way()

    def look_half_way(self):
        parts = [part.lstrip("/") or "." for part in self.parts]
        try:
            url = latest_checkpoint(self.url, series="step-*", parts=parts)
            prune_checkpoints(self.url, self.pruned_to(2), parts=parts)
        except safeclient.TransferError as error:
            assert "cannot tell" in str(error)
        else:
            assert not url or len({load(url + part) for part in self.parts}) == 1

    def check(self):
        assert latest_checkpoint(self.url) == f"{self.url}/{list(self.kept)[-1]}"
        for name, value in self.kept.items():
            assert {load(f"{self.url}/{name}{part}") for part in self.parts} == {value}
        assert load(f"{self.url}/best") == 0


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 10))]
)
def test_the_latest_is_true_and_kept_steps_load_whatever_happens(scripted, seed):
    model = Model(scripted, seed)
    actions = [model.save, model.roll_back, model.kill_a_save, model.prune, model.kill_a_prune]
    actions += [model.save_during_a_prune, model.wait, model.copy]
    for action in model.random.sample(actions * 3, 3 * len(actions)):
        print(action.__name__)
        action()
        model.check()
