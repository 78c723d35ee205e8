"""A shuffle that is computed, not stored, so that its whole state is two numbers."""

from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch

from lmprep_common import UserError
from lmprep_common.loaders.ranks import rank_and_world_size
from lmprep_common.storage.sample_order import permuted

_POSITIONS_AT_ONCE = 1 << 14


class GlobalBatchSampler(torch.utils.data.Sampler[list[int]]):
    """A `batch_sampler` that gives this rank its part of each global batch.

    The global batches depend on the seed, the epoch and their size, never on the number of ranks. Each pass is the
    next epoch. `rank` and `world_size` come from torch.distributed unless given.
    """

    def __init__(
        self,
        dataset: Sized,
        global_batch_size: int,
        seed: int = 0,
        *,
        shuffle: bool = True,
        drop_last: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        found_rank, found_size = rank_and_world_size()
        self.rank = found_rank if rank is None else rank
        self.world_size = found_size if world_size is None else world_size
        if not 0 <= self.rank < self.world_size:
            raise UserError(f"rank={self.rank} must be from 0 to below world_size={self.world_size}.")
        if global_batch_size < 1 or global_batch_size % self.world_size:
            raise UserError(f"global_batch_size={global_batch_size} must be a multiple of {self.world_size} ranks.")
        self.samples, self.global_batch_size = len(dataset), global_batch_size
        self.seed, self.shuffle = int(seed), shuffle
        self._used = self.samples - self.samples % global_batch_size if drop_last else self.samples
        if not self._used:
            raise UserError(f"{self.samples} samples are too few for a global batch of {global_batch_size}.")
        self.epoch = self._position = 0  # the position counts the samples of all ranks
        self._start = 0  # where this epoch's passes begin

    def __len__(self) -> int:
        """This rank's batches in a whole epoch. A last, short global batch may not reach every rank."""
        whole, rest = divmod(self._used, self.global_batch_size)
        return whole + (rest > self.rank)

    def __iter__(self) -> Iterator[list[int]]:
        size = self.global_batch_size
        # A pass that was abandoned starts again, or the batches that workers had read ahead would be lost.
        self._position = self._start
        while self._position < self._used:
            stop = min(self._used, self._position + size * max(1, _POSITIONS_AT_ONCE // size))
            positions = np.arange(self._position, stop, dtype=np.uint64)
            samples = permuted(positions, self.samples, self.seed, self.epoch) if self.shuffle else positions
            for start in range(0, len(samples), size):
                batch = samples[start : start + size]
                self._position += len(batch)
                if mine := np.array_split(batch, self.world_size)[self.rank].tolist():
                    yield mine
        self.set_epoch(self.epoch + 1)

    def set_epoch(self, epoch: int) -> None:
        """Naming the current epoch keeps the place in it, so that a loop may call this after resuming."""
        if epoch != self.epoch:
            self.epoch, self._position, self._start = epoch, 0, 0

    def seek(self, step: int) -> None:
        """Goes to where a run would be after `step` global batches, over all epochs."""
        self.epoch, batches = divmod(step, -(-self._used // self.global_batch_size))
        self._position = self._start = batches * self.global_batch_size

    def state_dict(self) -> dict[str, Any]:
        """A DataLoader's workers read ahead of training. With them, use StatefulDataLoader or `seek`."""
        return {"epoch": self.epoch, "position": self._position, **self._order()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, value in self._order().items():
            if state[name] != value:
                raise UserError(f"The saved sampler had {name}={state[name]}, but this one has {value}.")
        self.epoch, self._position, self._start = state["epoch"], state["position"], state["position"]

    def _order(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("samples", "global_batch_size", "seed", "shuffle")}
