"""Two workers of a real Ray Train, with the data built in each or sent by the driver.

Ray's daemons see only loopback, and end with the run.
"""

import os

from soak import _host

JOBS = {
    "Each worker builds a streaming dataset": "built",
    "The driver builds it and sends it": "sent",
    "The driver sends a ShardDataset, and the job resumes after a failure": "ShardDataset",
    "The same with a Loader": "Loader",
}
SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray to 127.0.0.1
}


def main():
    _host.enter_private_network(seconds=1800)
    os.environ.update(SETTINGS)  # Ray reads them on import
    import ray.train.torch

    from soak import _launched_job as job
    from soak import _launchers, _ray_loader

    print(f"Ray {ray.__version__}")
    with _launchers.dataset_in_minio() as (scratch, data):

        def in_worker(config):
            folder, dataset = config["folder"], config["dataset"]
            if dataset is None:
                dataset = job.make_dataset(data, folder)
            model = ray.train.torch.prepare_model(job.make_model())
            loader = ray.train.torch.prepare_data_loader(job.make_loader(dataset))
            job.train(model, loader, folder, ray.train.get_context().get_world_rank())

        def run(case, folder):
            if case in ("built", "sent"):
                dataset = job.make_dataset(data, folder) if case == "sent" else None
                fit(in_worker, folder, failures=0, dataset=dataset)
            else:
                dataset = _ray_loader.make_dataset(data, folder)
                sent = _ray_loader.make_loader(dataset) if case == "Loader" else dataset
                fit(_ray_loader.in_worker, folder, failures=1, sent=sent)

        def fit(function, folder, failures, **config):
            ray.train.torch.TorchTrainer(
                function,
                train_loop_config={"folder": folder, **config},
                scaling_config=ray.train.ScalingConfig(num_workers=2),
                run_config=ray.train.RunConfig(
                    storage_path=str(folder / "results"),
                    failure_config=ray.train.FailureConfig(failures),
                ),
            ).fit()

        os.environ["HOME"] = str(scratch)  # where Ray writes a token for its cluster
        ray.init(
            address="local",
            num_cpus=4,
            num_gpus=0,
            object_store_memory=2**28,
            include_dashboard=False,
            _temp_dir=str(scratch / "ray"),
        )
        try:
            _launchers.check_jobs(JOBS, run, scratch)
        finally:
            ray.shutdown()


if __name__ == "__main__":
    main()
