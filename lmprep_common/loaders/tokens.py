"""One map-style dataset over every token format."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from lmprep_common import UserError
from lmprep_common.loaders.samples import Rows, Samples, SampleSpan, Windows
from lmprep_common.storage.disk_array import stamp_of
from lmprep_common.text.comparison import require_one_tokenizer
from lmprep_common.tokens.finding import Finder, PathName
from lmprep_common.tokens.token_set import TokenSet


class TokenDataset(torch.utils.data.Dataset[dict[str, torch.Tensor]]):
    """Sample i is the `sequence_length` + 1 tokens from i * `sequence_length`, across documents and files; or row i.

    `path` is an output's folder, a token file or a Megatron prefix, or a list of them, read in the order given.
    `document_boundaries` adds `position_ids`. A masked or packed output adds `loss_mask`, aligned with `labels`.
    `dtype` is for another tool's files without a header.
    """

    def __init__(
        self,
        path: PathName | Sequence[PathName],
        sequence_length: int,
        document_boundaries: bool = False,
        dtype: str | None = None,
    ) -> None:
        if sequence_length < 1:
            raise UserError(f"sequence_length={sequence_length} must be at least 1.")
        paths = [path] if isinstance(path, str | os.PathLike) else path
        if not paths:
            raise UserError("TokenDataset was given an empty list of paths.")
        self.paths = [os.path.abspath(os.path.expanduser(each)) for each in paths]
        self.sequence_length = sequence_length
        self.document_boundaries = document_boundaries
        self.dtype = dtype
        self._open()

    def __len__(self) -> int:
        return self._samples.count

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        index = range(self._samples.count)[index]  # counts from the end, and raises IndexError, as a list does
        span = self._samples.span(index)
        ids = self._samples.tokens.read(span.start, span.stop)
        if ids.dtype.kind != "u" and ids[ids.argmin()] < 0:  # quicker than min() on so few
            raise UserError(f"{', '.join(self.paths[:3])} holds negative ids: they wrapped when it was written.")
        attended = self._ones.copy()
        padding = self.sequence_length + 1 - len(ids)
        if padding:
            attended[len(ids) :] = 0
            ids = np.append(ids, np.full(padding, self._samples.pad_id))
        sample = {  # two copies, so that masking a label in place leaves the input alone
            "input_ids": torch.from_numpy(ids[:-1].astype(np.int32)),
            "labels": torch.from_numpy(ids[1:].astype(np.int32)),
            "attention_mask": torch.from_numpy(attended),
        }
        if self._has_mask:
            trained = np.pad(self._samples.mask.read(span.start + 1, span.stop), (0, padding))
            sample["loss_mask"] = torch.from_numpy(trained.astype(np.int32))
        if self.document_boundaries:
            sample["position_ids"] = torch.from_numpy(self._positions(span))
        return sample

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_samples"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Opens the files anew, as a spawned worker must."""
        vars(self).update(state)
        self._open()
        if self._version != state["_version"]:
            raise UserError(f"{', '.join(self.paths)} changed since this dataset was made.")

    def _open(self) -> None:
        finder = Finder(dtype=self.dtype)
        token_sets = [finder.one_at(path) for path in self.paths]
        for token_set in token_sets:
            _require_usable(token_set, token_sets[0], self.sequence_length)
        _require_alike([token_set.whole for token_set in token_sets])
        self._samples = self._samples_of(token_sets)
        self._ones = np.ones(self.sequence_length, np.int32)
        self._has_mask = any(token_set.packed_rows or token_set.has_mask for token_set in token_sets)
        self._version = hash(tuple(stamp_of(file) for token_set in token_sets for file in token_set.files))

    def _samples_of(self, token_sets: list[TokenSet]) -> Samples:
        tables = [token_set.packed_rows for token_set in token_sets if token_set.packed_rows]
        if tables:
            return Rows(token_sets, tables)
        windows = Windows(token_sets, self.sequence_length, self.document_boundaries)
        if windows.count < 1:
            raise UserError(
                f"{', '.join(self.paths)} has {len(windows.tokens):,} tokens: "
                f"too few for one sample of {self.sequence_length}."
            )
        return windows

    def _positions(self, span: SampleSpan) -> np.ndarray:
        """Gives each input's distance from the start of its document. The padding counts as one more document."""
        size = span.stop - span.start
        starts = np.zeros(self.sequence_length + 2, np.int64)
        starts[span.document_starts] = span.document_starts
        starts[size] = size
        latest_start = np.maximum.accumulate(starts)[: self.sequence_length]
        return (np.arange(self.sequence_length) - latest_start).astype(np.int32)


def _require_usable(token_set: TokenSet, first: TokenSet, sequence_length: int) -> None:
    if token_set.format.is_text:
        raise UserError(f"{token_set.path} holds text, not tokens. GptTextDataProcessor reads its metadata.list.")
    if token_set.index.is_retrieval:
        raise UserError(f"{token_set.path} is retmmap, whose padding would be trained on. Prepare it as mmap.")
    if bool(token_set.packed_rows) != bool(first.packed_rows):
        raise UserError(f"Only one of {first.path} and {token_set.path} is packed. Export them together.")
    if token_set.packed_rows:
        length = token_set.packed_rows.packing.length
        if length != sequence_length + 1:
            raise UserError(f"{token_set.path} has rows of {length:,} tokens. Give sequence_length={length - 1}.")


def _require_alike(token_sets: list[TokenSet]) -> None:
    """Refuses outputs of ours that differ in their tokenizer or markers. Of other files, neither is known."""
    ours = {token_set.path: token_set for token_set in token_sets if token_set.manifest}
    if len(ours) < 2:
        return
    require_one_tokenizer(_saved_tokenizers(ours))
    examples = {}
    for path, token_set in ours.items():
        markers = token_set.markers_with_eos_last
        if markers and not token_set.has_mask:  # a conversation has no markers
            examples[str(markers)] = f"{path} has {token_set.info.markers}"
    if len(examples) > 1:
        raise UserError(f"The outputs have different markers: {'; '.join(examples.values())}.")


def _saved_tokenizers(token_sets: dict[str, TokenSet]) -> Iterator[tuple[str, bytes]]:
    for path, token_set in token_sets.items():
        if token_set.tokenizer_facts:
            yield path, token_set.saved_tokenizer
