"""A shuffle that is computed, not stored, so that its whole state is two numbers."""

from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch

from lmprep_common import UserError
from lmprep_common.loaders.ranks import current_place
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
        place = current_place()
        self.rank = place.rank if rank is None else rank
        self.world_size = place.world_size if world_size is None else world_size
        if not 0 <= self.rank < self.world_size:
            raise UserError(f"rank={self.rank} must be from 0 to below world_size={self.world_size}.")
        if global_batch_size < 1 or global_batch_size % self.world_size:
            raise UserError(f"global_batch_size={global_batch_size} must be a multiple of {self.world_size} ranks.")
        self.samples = len(dataset)
        self.global_batch_size = global_batch_size
        self.seed = int(seed)
        self.shuffle = shuffle
        self._used = self.samples  # in each epoch
        if drop_last:
            self._used -= self.samples % global_batch_size
        if not self._used:
            raise UserError(f"{self.samples} samples are too few for a global batch of {global_batch_size}.")
        self.epoch = 0
        self._position = 0  # counts the samples of all ranks
        self._start = 0  # where this epoch's passes begin

    def __len__(self) -> int:
        """Counts this rank's batches in a whole epoch. A last, short global batch may not reach every rank."""
        whole, rest = divmod(self._used, self.global_batch_size)
        if rest > self.rank:
            return whole + 1
        return whole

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
                mine = np.array_split(batch, self.world_size)[self.rank].tolist()
                if mine:
                    yield mine
        self.set_epoch(self.epoch + 1)

    def set_epoch(self, epoch: int) -> None:
        """Starts an epoch. Naming the current one keeps the place in it, so a loop may call this after resuming."""
        if epoch != self.epoch:
            self._go_to(epoch, 0)

    def seek(self, step: int) -> None:
        """Goes to where a run would be after `step` global batches, over all epochs."""
        steps_per_epoch = len(range(0, self._used, self.global_batch_size))
        epoch, steps = divmod(step, steps_per_epoch)
        self._go_to(epoch, steps * self.global_batch_size)

    def state_dict(self) -> dict[str, Any]:
        """Gives the place reached. A DataLoader's workers read ahead: with them, use StatefulDataLoader or `seek`."""
        return {"epoch": self.epoch, "position": self._position, **self._order()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, value in self._order().items():
            if state[name] != value:
                raise UserError(f"The saved sampler had {name}={state[name]}, but this one has {value}.")
        self._go_to(state["epoch"], state["position"])

    def _go_to(self, epoch: int, position: int) -> None:
        self.epoch = epoch
        self._position = position
        self._start = position

    def _order(self) -> dict[str, Any]:
        """Gives all that decides the order of the samples."""
        return {name: getattr(self, name) for name in ("samples", "global_batch_size", "seed", "shuffle")}
