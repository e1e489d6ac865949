"""LeakProbe in a training loop: once with a classic leak, and once with the leak mended.

python examples/leak_probe_loop.py
"""

import torch
from torch import nn

from safeclient.probe import LeakProbe, Report


def train(keep_outputs: bool, steps: int = 300) -> Report:
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    history = []
    with LeakProbe() as probe:
        for _ in range(steps):
            batch = torch.randn(1024, 64)
            errors = (model(batch) - batch).square()
            optimizer.zero_grad()
            errors.mean().backward()
            optimizer.step()
            # The leak: the whole tensor is kept for logging, where one number would do.
            history.append(errors if keep_outputs else errors.mean().item())
            probe.step()
    return probe.report()


if __name__ == "__main__":
    torch.set_num_threads(1)
    for title, keep_outputs in (("Keeping numbers", False), ("Keeping tensors", True)):
        print(f"== {title} ==")
        print(train(keep_outputs))
