"""This process's place among those of a distributed training run."""

from typing import NamedTuple

import torch


class Place(NamedTuple):
    rank: int
    world_size: int


def current_place() -> Place:
    """Asks torch.distributed. A process that is in no group is the only rank."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return Place(torch.distributed.get_rank(), torch.distributed.get_world_size())
    return Place(rank=0, world_size=1)
