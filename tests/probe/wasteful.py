"""A job that wastes memory in every way that `--explain` knows, until its input is closed."""

import itertools
import os
import random
import select
import sys

import boto3
import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset


class Captions(IterableDataset):
    def __init__(self):
        self.captions = [f"{n:08}" * 250 for n in range(20_000)]
        self.buffer = []

    def __iter__(self):
        self.buffer += [bytes([n]) * 2**20 for n in range(40)]
        while True:
            sum(map(len, self.captions))
            self.buffer[random.randrange(40)] = os.urandom(1) * 2**20
            yield torch.ones(2**17)


def running():
    return not select.select([sys.stdin], [], [], 0.1)[0]


torch.set_num_threads(1)
loader = DataLoader(Captions(), num_workers=2, multiprocessing_context="fork")
weight = torch.ones(8, requires_grad=True)
sessions, losses, clips = [], [], []
for _ in itertools.cycle(loader):
    if not running():
        break
    sessions[:] = [*sessions[-9:], boto3.Session("dummy", "dummy")]  # boto3-sessions
    losses.append(sum(weight))  # autograd-graphs
    clips.append(np.ones(2**22, np.uint8)[:64])  # pinned-views
