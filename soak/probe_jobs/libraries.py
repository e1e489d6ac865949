"""Programs of real libraries, sick and healthy. They need 90 s, and `witness` gives their truth."""

import functools
import io
import os
import random
import sys
import tarfile
import tempfile
import warnings
from pathlib import Path

import psutil

from soak.probe_jobs import MIB, job
from soak.probe_jobs.witness import Clock

OLD_TOKENIZERS = Path(__file__).parents[2] / ".tools/old-tokenizers"
library_job = functools.partial(job, seconds=90)


def quiet_torch():
    import torch

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    return torch


def train_on_varied_batches(seconds, kept_per_second):
    torch = quiet_torch()
    layer = torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    optimizer, kept, clock = torch.optim.AdamW(layer.parameters()), [], Clock(seconds, 0.05)
    while clock:
        layer(torch.randn(random.randint(4, 24), random.randint(16, 128), 128)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        while len(kept) * 4096 < clock.elapsed * kept_per_second:
            kept.append(torch.ones(1024))


@library_job()
def varied_batches(seconds):
    train_on_varied_batches(seconds, 0)


@library_job("heap", 0.11)  # with each tensor's own objects
def varied_batches_leak(seconds):
    train_on_varied_batches(seconds, 100 * 1024)


@library_job("fragmentation")
def labels_pin_holes(seconds):
    """Whether they do depends on how the heap happens to lie, so it starts again until they do."""
    torch = quiet_torch()
    network, labels, clock = torch.nn.Linear(24, 640), [], Clock(seconds, 0.05)

    @torch.inference_mode()
    def growth_over(steps):
        before = psutil.Process().memory_info().rss
        for _ in range(steps):
            scores = network(torch.rand(random.randint(600, 1800), 24)).relu()
            labels.append(scores[:48].argmax(1))
        return psutil.Process().memory_info().rss - before

    growth_over(100)
    if growth_over(100) < 25 * MIB:
        os.execv(sys.executable, sys.orig_argv)
    while clock:
        growth_over(1)


def fit_lightning(seconds, reset):
    torch = quiet_torch()
    import lightning
    import torchmetrics

    clock = Clock(seconds, 0.04)

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(64, 500)
            self.precision = torchmetrics.AveragePrecision("multiclass", num_classes=500)

        def training_step(self, batch, index):
            self.trainer.should_stop = not clock
            return torch.nn.functional.cross_entropy(self.linear(batch[0]), batch[1])

        def validation_step(self, batch, index):
            self.precision.update(self.linear(batch[0]).softmax(1), batch[1].clone())

        def on_validation_epoch_end(self):
            if reset:
                self.precision.reset()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def loader(size):
        data = torch.utils.data.TensorDataset(torch.rand(size, 64), torch.randint(500, (size,)))
        return torch.utils.data.DataLoader(data, 100, num_workers=1)

    with tempfile.TemporaryDirectory() as folder:
        options = {"accelerator": "cpu", "enable_progress_bar": False, "logger": False}
        trainer = lightning.Trainer(default_root_dir=folder, max_epochs=-1, **options)
        trainer.fit(Classifier(), loader(6000), loader(1500))


@library_job()
def lightning_metric_reset(seconds):
    fit_lightning(seconds, reset=True)


@library_job("heap", holder="MulticlassAveragePrecision.preds")
def lightning_metric_kept(seconds):
    fit_lightning(seconds, reset=False)


def plot(seconds, close):
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    warnings.simplefilter("ignore")
    clock = Clock(seconds, 0.6)
    while clock:
        figure = plt.figure()
        plt.plot([random.random() for _ in range(100)])
        figure.savefig(io.BytesIO())
        if close:
            plt.close(figure)


@library_job()
def figures_closed(seconds):
    plot(seconds, close=True)


@library_job("heap", holder="pyplot's figures")
def figures_left_open(seconds):
    plot(seconds, close=False)


def caching_tokenizer():
    """tokenizers 0.19.1 caches whole inputs, however long, in Rust."""
    sys.path.insert(0, str(OLD_TOKENIZERS))
    import tokenizers

    assert tokenizers.__version__ == "0.19.1", "run `make soak`, which installs it"
    return tokenizers.Tokenizer(tokenizers.models.BPE({str(n): n for n in range(10)}, []))


@library_job("heap")
def tokenizer_caches_in_rust(seconds):
    tokenizer, clock = caching_tokenizer(), Clock(seconds, 0.05)
    while clock:
        tokenizer.encode(str(random.getrandbits(10_000)))


@library_job(note="The longest epoch that fits in memory")
def tokenizer_caches_in_workers(seconds):
    torch, tokenizer, clock = quiet_torch(), caching_tokenizer(), Clock(seconds, 0.1)

    def count_tokens(indices):
        return sum(len(tokenizer.encode(str(random.getrandbits(10_000)))) for _ in indices)

    loader = torch.utils.data.DataLoader(range(1500), 10, num_workers=2, collate_fn=count_tokens)
    while all(clock for _ in loader):
        pass


@library_job("heap", holder=f"{__name__}.tables")
def arrow_tables_kept(seconds):
    import pyarrow

    global tables
    tables, clock = [], Clock(seconds, 0.1)
    while clock:
        tables.append(pyarrow.table({"id": range(20_000)}))


@library_job("heap", holder="the cache of Reports.summary")
def method_with_a_cache(seconds):
    import numpy
    import pandas

    clock = Clock(seconds, 0.1)
    while clock:
        Reports(pandas.DataFrame(numpy.random.rand(2000, 8))).summary()


class Reports:
    def __init__(self, frame):
        self.frame = frame

    @functools.cache  # noqa: B019 (the planted leak)
    def summary(self):
        return self.frame.mean()


@library_job()
def pandas_and_scikit_learn(seconds):
    import numpy
    import pandas
    import sklearn.linear_model

    model, clock = sklearn.linear_model.SGDClassifier(), Clock(seconds, 0.2)
    while clock:
        text = pandas.DataFrame(numpy.random.randint(9, size=(random.randint(500, 5000), 12)))
        frame = pandas.read_csv(io.StringIO(text.to_csv(index=False))).drop_duplicates()
        model.partial_fit(frame.values[:, 1:], frame.values[:, 0], classes=range(9))


def small_bert():
    os.environ["HF_HUB_OFFLINE"] = "1"
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 2000}
    config = transformers.BertConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    return transformers, transformers.BertForSequenceClassification(config)


@library_job()
def transformers_trainer(seconds):
    torch, (transformers, model), clock = quiet_torch(), small_bert(), Clock(seconds, 0.1)

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, arguments, state, control, **_):
            control.should_training_stop = not clock

    def padded(rows):
        tokens = torch.randint(2000, (len(rows), random.randint(8, 128)))
        return {"input_ids": tokens, "labels": torch.tensor(rows) % 2}

    with tempfile.TemporaryDirectory() as folder:
        options = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_total_limit": 1}
        arguments = transformers.TrainingArguments(
            folder, max_steps=10**6, save_steps=100, remove_unused_columns=False, **options
        )
        data = {"train_dataset": range(1000), "data_collator": padded}
        transformers.Trainer(model, arguments, callbacks=[Stop()], **data).train()


@library_job("heap")
def states_kept_then_evaluation(seconds):
    torch, (_, model) = quiet_torch(), small_bert()
    optimizer, states, clock = torch.optim.SGD(model.parameters()), [], Clock(0.65 * seconds, 0.1)
    while clock:
        output = model(torch.randint(2000, (8, 64)), output_hidden_states=True)
        output.logits.sum().backward()
        optimizer.step()
        states.append(output.hidden_states[-1].detach())
    os.environ.pop("PROBE_JOB_TRUTH", None)
    clock = Clock(0.35 * seconds, 0.1)
    with torch.no_grad():
        while clock:
            model(torch.randint(2000, (8, 64)))


def jpeg(side):
    import numpy
    import PIL.Image

    pixels, data = numpy.random.randint(255, size=(side, side, 3), dtype="uint8"), io.BytesIO()
    PIL.Image.fromarray(pixels).save(data, "jpeg")
    return data.getvalue()


@library_job()
def resnet_on_a_folder(seconds):
    torch, clock = quiet_torch(), Clock(seconds, 0.4)
    from torchvision import datasets, models, transforms

    model = models.resnet18(num_classes=4)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    crop = transforms.Compose([transforms.RandomResizedCrop(48), transforms.ToTensor()])
    with tempfile.TemporaryDirectory() as folder:
        for n in range(240):
            Path(folder, str(n % 4)).mkdir(exist_ok=True)
            Path(folder, f"{n % 4}/{n}.jpg").write_bytes(jpeg(random.randint(64, 500)))
        images = datasets.ImageFolder(folder, crop)
        loader = torch.utils.data.DataLoader(images, 8, shuffle=True, num_workers=2)
        while True:
            for batch, labels in loader:
                if not clock:
                    return
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(batch), labels).backward()
                optimizer.step()


@library_job()
def webdataset_with_a_shuffle_buffer(seconds):
    clock = Clock(seconds, 0.03)
    import webdataset

    with tempfile.NamedTemporaryFile(suffix=".tar") as shard:
        with tarfile.open(shard.name, "w") as archive:
            for n in range(100):
                member, data = tarfile.TarInfo(f"{n}.jpg"), jpeg(random.randint(100, 300))
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
        source = webdataset.WebDataset(shard.name, resampled=True, shardshuffle=False)
        all(clock for _ in source.decode("rgb").shuffle(200))
