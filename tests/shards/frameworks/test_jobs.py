"""`Loader` under real launchers and frameworks. The checks are in the jobs."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

from tests.zygote import preloaded

pytestmark = pytest.mark.timeout(900)


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


@preloaded("torch")
def test_ranks_that_disagree_are_an_error_and_others_are_not(torchrun):
    torchrun(2, "ranks_job", "join", "disagreements", "no_false_alarms", "in_a_worker")


@pytest.mark.long
@preloaded("torch")
def test_tensor_parallel_ranks_share_their_batches(torchrun):
    torchrun(4, "ranks_job", "join", "tensor_parallelism")


@pytest.mark.long
@preloaded("torch")
def test_a_restart_is_not_compared_with_what_torchruns_store_has_kept(torchrun):
    torchrun(2, "ranks_job", "restart", restarts=2)


@needs("lightning")
@preloaded("frameworks")
def test_lightning_resumes_from_any_checkpoint_on_other_ranks(torchrun):
    torchrun(2, "lightning_job", "train_and_save", "wrong_set_ups", SETTINGS="plain")
    torchrun(1, "lightning_job", "resume", SETTINGS="plain")


@needs("lightning")
@pytest.mark.long
@preloaded("frameworks")
def test_lightning_resumes_twice_with_other_settings(torchrun):
    torchrun(2, "lightning_job", "train_and_save", "limits", "ways_in")
    torchrun(3, "lightning_job", "resume")
    torchrun(1, "lightning_job", "resume_again")


@needs("pytorch_lightning")
@pytest.mark.long
@preloaded("frameworks")
def test_pytorch_lightning_resumes_on_the_same_ranks(torchrun):
    variables = {"LIGHTNING": "pytorch_lightning", "SETTINGS": "by steps"}
    torchrun(2, "lightning_job", "train_and_save", "resume", **variables)


@needs("lightning")
@pytest.mark.long
@preloaded("frameworks")
def test_lightnings_strategy_gives_the_data_parallel_ranks(torchrun):
    torchrun(4, "lightning_job", "tensor_parallelism")


def test_lightnings_entry_points_load_nothing_for_other_programs():
    code = """
import sys, _safeclient_startup as startup
assert startup.lightning_callbacks() == startup.pytorch_lightning_callbacks() == []
assert "safeclient" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=90)


@needs("accelerate")
@preloaded("frameworks")
def test_trainer_and_accelerate(torchrun):
    torchrun(2, "trainer_job", "train_and_save", "evaluate", "wrong_set_ups", "with_accelerate")
    torchrun(1, "trainer_job", "resume")


@needs("accelerate")
@pytest.mark.long
@preloaded("frameworks")
def test_trainer_resumes_twice_and_takes_data_parallel_ranks(torchrun):
    torchrun(2, "trainer_job", "train_and_save")
    torchrun(4, "trainer_job", "resume", "tensor_parallelism")
    torchrun(1, "trainer_job", "resume_again")


@needs("accelerate")
@pytest.mark.long
@preloaded("torch")
def test_the_trainer_of_transformers_5(torchrun, transformers_5):
    variables = {"TRANSFORMERS_FOLDER": str(transformers_5)}
    torchrun(2, "trainer_job", "train_and_save", "evaluate", "wrong_set_ups", **variables)
    torchrun(3, "trainer_job", "resume", "resume_again", **variables)


@needs("accelerate")
@pytest.mark.long
def test_the_language_model_is_killed_on_two_ranks_and_ends_on_three(transformers_5, tmp_path):
    # The venv's datasets needs an older huggingface_hub than transformers 5 does.
    hiding = "import sys; sys.modules.update(streaming=None, datasets=None)"
    (tmp_path / "sitecustomize.py").write_text(hiding)
    variables = {"PYTHONPATH": f"{tmp_path}:{transformers_5}", "GLOO_SOCKET_IFNAME": "lo"}
    example = Path(__file__).parents[3] / "examples/train_language_model.py"
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        with preloaded("transformers"):
            output = subprocess.check_output([sys.executable, example], text=True, timeout=800)
    assert "transformers 5." in output
    assert "2 ranks were killed" in output
    assert "3 ranks: 700 + 300 samples, 0 missed, 0 repeated" in output
