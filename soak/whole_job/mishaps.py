"""What befalls the job, and when. A function's docstring is its line in the output."""

import time

from soak.whole_job.plan import STEPS_AN_EPOCH


def befall(mishap, life, started):
    mishap(life)
    print(f"     {time.time() - started:3.0f} s: {mishap.__doc__}", flush=True)


def _train_on(life):
    """So that the next life has steps to take again."""
    for _ in range(3):
        life.wait_for("step")


def kill_in_a_save(life):
    """all nodes killed during a save"""
    life.wait_for("saved")
    life.wait_for("saving")
    time.sleep(0.2)
    life.kill(life.nodes)


def kill_a_worker(life):
    """a worker killed, after a save in mid-epoch"""
    life.wait_for("saved", lambda step: step % STEPS_AN_EPOCH)
    _train_on(life)
    life.kill_worker(0)


def kill_after_a_last_batch(life):
    """node 1 killed, after a save at an epoch's last batch"""
    life.wait_for("saved", lambda step: step % (2 * STEPS_AN_EPOCH) == STEPS_AN_EPOCH)
    _train_on(life)
    life.kill([1])


def kill_after_an_epoch(life):
    """node 0 killed, after a save between epochs"""
    life.wait_for("saved", lambda step: step % (2 * STEPS_AN_EPOCH) == 0)
    _train_on(life)
    life.kill([0])


def suspend_in_a_save(life):
    """all nodes suspended during a save"""
    life.wait_for("saving")
    time.sleep(0.2)
    life.suspend(life.nodes)


def suspend_a_node(life):
    """node 1 suspended at an epoch's start, with its downloads under way"""
    life.wait_for("step", lambda step: step % STEPS_AN_EPOCH == 1)
    life.suspend([1])


# The second resumes an epoch that the first has resumed already.
KILLS = [kill_in_a_save, kill_a_worker, kill_after_a_last_batch, kill_after_an_epoch]
FEW_KILLS = [kill_in_a_save, kill_after_a_last_batch]
SUSPENDS = [suspend_in_a_save, suspend_a_node]
