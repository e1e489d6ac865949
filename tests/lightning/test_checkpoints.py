"""Lightning's checkpoints in a bucket. The checks are in the jobs."""

import pytest

from tests.shards.frameworks.test_jobs import needs
from tests.zygote import preloaded

pytestmark = [needs("lightning"), pytest.mark.timeout(900)]


@preloaded("frameworks")
def test_last_is_the_true_last_and_other_runs_keep_their_checkpoints(job, own_endpoint):
    cases = ["a_moved_run", "without_save_last", "a_second_run_in_the_folder", "a_fork"]
    cases += ["a_rollback_by_a_slow_clock", "kills_between_the_files_of_a_save"]
    cases += ["last_does_not_wait_for_a_better_score", "files_that_the_program_saves"]
    cases += ["a_save_on_an_exception_spares_the_best", "denied_deletes"]
    job(1, "one_rank_job", *cases, "a_stored_record", "failures", "wrong_set_ups", **own_endpoint)


@pytest.mark.long
@preloaded("frameworks")
def test_last_among_other_callbacks_files_and_local_paths(job, own_endpoint):
    cases = ["several_callbacks", "a_run_of_lightnings_own_callback", "files_that_are_no_last"]
    job(1, "one_rank_job", *cases, "a_rollback_forgets_what_is_gone", "local_paths", **own_endpoint)


@preloaded("frameworks")
def test_a_failed_save_raises_on_all_ranks_and_a_stock_strategy_is_refused(job, own_endpoint):
    cases = ["denied_saves", "one_ranks_denied_shard", "lightnings_strategy_is_refused"]
    job(2, "ranks_job", *cases, KINDS="fsdp2-full", **own_endpoint)


@pytest.mark.long
@preloaded("frameworks")
def test_both_strategies_resume_on_another_number_of_ranks(job, own_endpoint):
    cases = ["train_and_save", "a_half_copied_checkpoint", "to_and_from_lightnings_strategy"]
    job(2, "ranks_job", *cases, "denied_deletes", "nodes_with_disks_of_their_own", **own_endpoint)
    job(3, "ranks_job", "resume", **own_endpoint)


@pytest.mark.long
@preloaded("frameworks")
def test_roles_that_lack_a_right(job, own_endpoint):
    cases = "a_role_that_may_not_list", "a_role_that_may_not_replace"
    job(2, "ranks_job", *cases, KINDS="fsdp2,fsdp2-full", **own_endpoint)


@pytest.mark.long
@preloaded("frameworks")
def test_each_store(job, root):
    variables = {"ROOT": root, "KINDS": "fsdp2,fsdp2-full"}
    job(1, "ranks_job", "train_and_save", "resume", **variables)


@needs("pytorch_lightning")
@pytest.mark.long
@preloaded("frameworks")
def test_pytorch_lightning(job, own_endpoint):
    variables = {"LIGHTNING": "pytorch_lightning", "KINDS": "fsdp2"} | own_endpoint
    job(1, "one_rank_job", "without_save_last", "the_other_packages_callback", **variables)
    job(1, "ranks_job", "train_and_save", "resume", "lightnings_strategy_is_refused", **variables)
