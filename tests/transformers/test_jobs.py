"""`BucketCheckpoints` and a resume's seeking, under real Trainers. The checks are in the jobs."""

import random

import pytest

from soak import trainer_kills
from testbed.roles import role
from tests.zygote import preloaded

pytestmark = pytest.mark.timeout(900)

MAIN_CASES = [
    "resumes_on_separate_empty_disks",
    "trains_on_and_rotates_during_an_upload",
    "a_failure_on_one_rank_raises_on_all",
    "exports",
    "refuses_urls_as_folders",
]
OTHER_CASES = [
    "a_failure_raises_without_waiting_for_the_next_save",
    "saves_a_step_twice_at_an_epochs_end",
    "keeps_and_loads_the_best",
    "rolls_back_past_stale_folders",
    "keeps_the_best_when_each_node_saves",
    "stores_a_best_one_from_before_the_callback",
    "a_fresh_start_prunes_no_earlier_run",
    "passes_over_damage",
    "stores_sharded_files",
    "stores_again_what_changes_under_an_upload",
    "resumes_a_loader",
    "stores_no_token",
]


@preloaded("frameworks")
def test_checkpoints_in_a_bucket(job):
    job(2, "checkpoints_job", *MAIN_CASES)


@pytest.mark.long
@preloaded("frameworks")
def test_checkpoints_in_rarer_jobs(job):
    job(2, "checkpoints_job", *OTHER_CASES)


@pytest.mark.long
@preloaded("frameworks")
def test_roles_that_lack_a_right(job, scripted):
    def as_the_bucket_is_named(request, reply):
        role(scripted, request.bucket.replace("-", " "))(request, reply)

    scripted.always(as_the_bucket_is_named)
    cases = ["saves_and_resumes_with_a_role_that_may_not_replace"]
    cases += ["refuses_a_role_that_may_not_list_before_training"]
    job(1, "checkpoints_job", *cases, AWS_ENDPOINT_URL=scripted.endpoint)


@pytest.mark.long
@preloaded("torch")
def test_checkpoints_with_transformers_5(job, transformers_5):
    cases = *MAIN_CASES, *OTHER_CASES, "stores_a_save_on_sigterm"
    cases += ("exports_nothing_after_sigterm_beside_a_regular_save",)
    job(2, "checkpoints_job", *cases, TRANSFORMERS_FOLDER=transformers_5)


@pytest.mark.long
@preloaded("frameworks")
def test_an_upload_ends_though_training_has_raised(job):
    job(1, "checkpoints_job", "crashes_during_an_upload", status=1)
    job(1, "checkpoints_job", "finds_what_the_crash_has_stored")


@preloaded("frameworks")
def test_a_resume_seeks_in_a_streaming_dataset(job):
    cases = "trainer_seeks", "reads_past_a_subclass_that_filters", "a_stock_trainer_refuses_urls"
    job(1, "streaming_job", "write", "seeks", *cases)


@pytest.mark.long
@preloaded("frameworks")
def test_a_resume_seeks_on_two_ranks(job):
    cases = "write", "seeks_with_each_way_of_batching", "trainer_seeks"
    job(2, "streaming_job", *cases, ACCELERATE_TORCH_DEVICE="cpu")  # it cannot load to "cpu:0"


@pytest.mark.long
@preloaded("frameworks")
def test_the_example_is_killed_and_ends_with_the_weights_of_an_unbroken_run(bucket):
    generator, url = random.Random(0), bucket.url("killed")
    moments = "upload", "step", "local save", "prune"
    kills = [trainer_kills.random_kill(generator, moment) for moment in moments]
    ended, met = trainer_kills.run_with_kills(url, 26, kills)
    assert met == kills
    assert ended == trainer_kills.live_once(bucket.url("unbroken"), 26)
    assert not trainer_kills.leftovers(url)
