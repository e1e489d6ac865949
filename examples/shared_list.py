"""Keep a dataset's annotations once a node, for all ranks and their workers.

torchrun --standalone --nproc-per-node 2 examples/shared_list.py
"""

import os

from torch.utils.data import DataLoader, Dataset

import safeclient


def load_annotations():
    print(f"rank {os.environ.get('RANK', 0)} builds the list", flush=True)
    for number in range(20_000):
        yield {"url": f"s3://my-bucket/train/{number:08}.jpg", "label": number % 10}


class Labels(Dataset):
    def __init__(self):
        # Only the first rank to get here runs the generator. The others attach to its result.
        self.annotations = safeclient.SharedList(load_annotations(), name="train")

    def __len__(self):
        return len(self.annotations)

    def __getitem__(self, index):
        return self.annotations[index]["label"]


if __name__ == "__main__":
    dataset = Labels()
    count = sum(len(batch) for batch in DataLoader(dataset, batch_size=500, num_workers=2))
    print(f"rank {os.environ.get('RANK', 0)} read {count:,} labels", flush=True)
