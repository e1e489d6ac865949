import random

import pytest

from tests.lightning import kills
from tests.shards.frameworks.test_jobs import needs
from tests.zygote import preloaded


@needs("lightning")
@pytest.mark.long
@pytest.mark.timeout(900)
@preloaded("frameworks")
def test_the_killed_example_ends_with_the_weights_of_an_unbroken_run(scripted):
    for prefix in "unbroken", "killed":
        kills.put_data(scripted, prefix)
    unbroken, chance = kills.live(scripted, "unbroken"), random.Random(0)
    planned = [kills.Kill(3, "stored")]  # in the very first save
    planned += [kills.random_kill(chance, how, first=10) for how in ("unheard", "later")]
    lives = [kills.live(scripted, "killed", kill) for kill in [*planned, None]]
    assert [life.weights for life in lives[:2]] == [None, None]
    assert lives[1].started_at == 0 < lives[2].started_at
    assert lives[-1].weights == unbroken.weights is not None
    assert kills.committed(scripted, "killed") == ["epoch=2-step=24.ckpt", "last.ckpt"]
