"""Loading each checkpoint that the store lists, while the job saves and prunes."""

import collections
import threading
import warnings

import torch
import torch.distributed.checkpoint as dcp

import safeclient
from safeclient.torch import CheckpointReader
from soak.whole_job import journal, plan

warnings.filterwarnings("ignore", "torch.distributed is disabled")


class CheckpointAudit:
    def __init__(self, prefix):
        self._prefix, self._fetcher = prefix, safeclient.Fetcher()
        self._loaded, self._failures = collections.defaultdict(set), {}
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._stop.set()
        self._thread.join(120)

    def load_listed(self, again=True):
        """Where the job has stopped, `again` shows that a kill or a prune has damaged none."""
        listed = {url.removesuffix("/.metadata") for url in self.files() if "/.metadata" in url}
        for url in sorted(listed):
            step = int(url.rpartition("-")[2].removesuffix(".ckpt"))
            if again or step not in self._loaded.keys() | self._failures.keys():
                try:
                    self._loaded[step].add(self._digests_by_rank(url))
                except (Exception, dcp.CheckpointException) as error:
                    if again or self._fetcher.exists(f"{url}/.metadata"):  # or else just pruned
                        self._failures[step] = str(error).strip().splitlines()[-1]

    def files(self):
        return [each.url for each in self._fetcher.list(f"{self._prefix}/")]

    def damage_oldest(self):
        url = min((url for url in self.files() if url.endswith(".distcp")), key=len)
        data = bytearray(self._fetcher.get(url))
        data[len(data) // 2] ^= 1
        self._fetcher.put(url, data)

    def report(self, check, lives):
        saved, committed = collections.defaultdict(set), set()
        for life in lives:
            by_rank = [journal.events(folder, "saving") for folder in life.folders]
            for events in zip(*by_rank, strict=False):
                saved[events[0]["step"]].add(tuple(event["digest"] for event in events))
            committed.update(each["step"] for each in journal.events(life.folders[0], "saved"))
        right = {step for step, found in self._loaded.items() if found and found <= saved[step]}
        right -= self._failures.keys()
        known = committed | self._loaded.keys() | self._failures.keys()
        check(
            right == known != set(),
            f"{len(right)} of {len(known)} checkpoints loaded, with the tensors that were saved"
            + "".join(
                f"\n     {n}: {self._failures.get(n, 'unseen or wrong')}" for n in known - right
            ),
        )
        files = self.files()
        folders = {url.rpartition("/")[0] for url in files}
        each_has = plan.NODES + 3  # with torch's metadata, Lightning's and the checksums
        is_tidy = (len(folders), len(files)) == (plan.KEEP, plan.KEEP * each_has)
        check(is_tidy, f"pruning left {len(files)} files in {len(folders)} folders")

    def _watch(self):
        while not self._stop.wait(3):
            self.load_listed(again=False)

    def _digests_by_rank(self, url):
        reader = CheckpointReader(url, fetcher=self._fetcher)
        state = {
            name: torch.empty(item.size, dtype=item.properties.dtype)
            if isinstance(item, dcp.TensorStorageMetadata)
            else None
            for name, item in reader.read_metadata().state_dict_metadata.items()
        }
        dcp.load(state, storage_reader=reader, no_dist=True)
        sharded = {name: t for name, t in state.items() if torch.is_tensor(t) and t.ndim}
        return tuple(
            journal.digest({name: t.chunk(plan.NODES)[rank] for name, t in sharded.items()})
            for rank in range(plan.NODES)
        )
