"""One rank of a job, which runs a module's functions."""

import importlib
import os
import sys


def main(folder, module, *functions):
    if other := os.environ.get("TRANSFORMERS_FOLDER"):
        sys.path.insert(0, other)
        sys.modules["datasets"] = None  # the venv's needs an older huggingface_hub
    import torch
    import transformers

    job = importlib.import_module(f"tests.transformers.{module}")
    assert transformers.__version__.startswith("5" if other else "4")
    os.chdir(folder)
    transformers.TrainingArguments("unused", use_cpu=True, report_to=[])  # joins the group
    for function in functions:
        getattr(job, function)()
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
