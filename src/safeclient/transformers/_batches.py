"""A `Loader` in the form in which `Trainer` takes a DataLoader that accelerate has prepared."""

from collections.abc import Iterator
from typing import Any

import torch
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState
from accelerate.utils import gather, recursively_apply
from torch.utils.data import ConcatDataset

from safeclient.torch._loader.loader import Loader, sized_batches


class Batches(DataLoaderStateMixin):  # type: ignore[misc]
    def __init__(self, loader: Loader) -> None:
        self.loader, self.batch_size = loader, loader.batch_size
        is_list = isinstance(loader.data, list | tuple)
        self.dataset = ConcatDataset(loader.data) if is_list else loader.data
        self.gradient_state = GradientState()
        self.epochs_ahead = 0
        """By how much `Trainer`'s count differs, since it takes all steps to be of one size."""
        self._steps, self._latest_size = len(loader), 0

    def __len__(self) -> int:
        """`Trainer` steps the optimizer after this many batches, whatever has accumulated."""
        return self._steps

    def __iter__(self) -> Iterator[Any]:
        self.begin()
        try:
            for batch, size in sized_batches(self.loader):
                self._latest_size, self.end_of_dataloader = size, not self.loader.steps_left
                yield batch
        finally:
            self.end()

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch - self.epochs_ahead)
        self._steps = self.loader.steps_left

    def gather(self, tensors: Any) -> Any:
        """A row for each sample of the latest step, though the ranks' batches differ in size."""
        return recursively_apply(self._gather_rows, tensors, error_on_other_type=True)

    def _gather_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        # `Trainer` repeats a batch's loss for a full batch. Rows that are not by sample stay.
        rows = tensor if tensor.ndim else tensor[None]
        if len(rows) == self.batch_size:
            rows = rows[: self._latest_size]
        shares = gather(torch.tensor([[self.loader.rank, len(rows)]], device=rows.device)).tolist()
        most = max(size for _, size in shares)
        padded = torch.cat([rows, rows.new_zeros(most - len(rows), *rows.shape[1:])])
        parts = gather(padded).unflatten(0, (len(shares), most))
        # The processes of one data-parallel rank have the same samples.
        by_rank = {rank: part[:size] for (rank, size), part in zip(shares, parts, strict=True)}
        return torch.cat([by_rank[rank] for rank in sorted(by_rank)])
