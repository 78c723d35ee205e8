"""The padding and chunks of NeMo's retrieval layout, `retmmap`. The encoder pads, and the format indexes the chunks."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from lmprep_common import UserError
from lmprep_common.storage.manifest import ChunkSizes


@dataclass(frozen=True)
class Chunking:
    """How `retmmap` pads a sequence and cuts it into chunks of `size` tokens, which start `stride` tokens apart."""

    size: int
    stride: int
    retrieval_db: bool
    pad_id: int

    @classmethod
    def of(cls, layout: str, size: int, stride: int, retrieval_db: bool, pad_id: int | None) -> Self | None:
        """The chunking for `lm.encode` that a Megatron layout needs, or None for the layouts without chunks."""
        if layout != "retmmap":
            if retrieval_db:
                raise UserError("retrieval_db=true needs dataset_impl=retmmap.")
            return None
        if pad_id is None:
            raise UserError("dataset_impl=retmmap pads its chunks, so it needs need_pad_id=true.")
        if size % stride:
            raise UserError(f"chunk_stride_size={stride} must divide chunk_size={size}.")
        return cls(size, stride, retrieval_db, pad_id)

    @property
    def continuation(self) -> int:
        """The padding that follows each entry in the .bin, but is not part of it."""
        return self.size if self.retrieval_db else 0

    def padding(self, length: Any) -> Any:
        """The pads after a sequence, or after each of an array of lengths. A full last chunk gains a whole chunk."""
        return self.size - length % self.size + self.continuation

    def pad(self, ids: np.ndarray) -> np.ndarray:
        """One sequence with its padding."""
        return np.concatenate([ids, np.full(self.padding(len(ids)), self.pad_id)])

    def describe(self) -> ChunkSizes:
        """The fields as plain data, for the manifest's recipe."""
        return ChunkSizes(size=self.size, stride=self.stride, retrieval_db=self.retrieval_db, pad_id=self.pad_id)
