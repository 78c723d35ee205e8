"""One map-style dataset over every token format."""

import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lmprep_common import UserError
from lmprep_common.storage.corpus import constant
from lmprep_common.storage.disk_array import concatenate, stamp_of
from lmprep_common.text.tokenizer import require_one_tokenizer
from lmprep_common.tokens.finished import Stream, find_stream
from lmprep_common.tokens.opened import Tokens

PathName = str | os.PathLike[str]
_ONE_START = np.zeros(1, np.int64)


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
        self.paths = [os.path.abspath(os.path.expanduser(each)) for each in paths]
        self.sequence_length, self.document_boundaries, self.dtype = sequence_length, document_boundaries, dtype
        seen: dict[Path, list[Stream]] = {}
        streams = [find_stream(each, dtype, seen) for each in self.paths]
        _require_usable(streams, sequence_length)
        self._samples = (
            _Rows(streams) if streams[0].packing else _Windows(streams, sequence_length, document_boundaries)
        )
        self._pad_id = streams[0].packing.pad_id if streams[0].packing else 0
        self._ones = np.ones(sequence_length, np.int32)
        self._has_mask = any(stream.packing or stream.mask is not None for stream in streams)
        self._version = hash(tuple(stamp_of(file) for stream in streams for file in stream.files))
        if len(self._samples.tokens) <= sequence_length and not streams[0].packing:
            size = len(self._samples.tokens)
            raise UserError(f"{path} has {size:,} tokens: too few for one sample of {sequence_length}.")

    def __len__(self) -> int:
        return self._samples.count

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        start, stop, starts = self._samples.span(range(self._samples.count)[index])
        ids, size, attended = self._samples.tokens.read(start, stop), stop - start, self._ones.copy()
        if ids.dtype.kind != "u" and ids[ids.argmin()] < 0:  # quicker than min() on so few
            raise UserError(f"{', '.join(self.paths[:3])} holds negative ids: they wrapped when it was written.")
        if padding := self.sequence_length + 1 - size:
            ids, attended[size:] = np.append(ids, np.full(padding, self._pad_id)), 0
        sample = {  # two copies, so that masking a label in place leaves the input alone
            "input_ids": torch.from_numpy(ids[:-1].astype(np.int32)),
            "labels": torch.from_numpy(ids[1:].astype(np.int32)),
            "attention_mask": torch.from_numpy(attended),
        }
        if self._has_mask:
            trained = np.pad(self._samples.mask.read(start + 1, stop), (0, padding))
            sample["loss_mask"] = torch.from_numpy(trained.astype(np.int32))
        if self.document_boundaries:
            firsts = np.zeros(len(ids) + 1, np.int64)
            firsts[starts], firsts[size] = starts, size  # the padding counts as one more document
            positions = np.arange(self.sequence_length) - np.maximum.accumulate(firsts)[:-2]
            sample["position_ids"] = torch.from_numpy(positions.astype(np.int32))
        return sample

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_samples"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A spawned worker opens the files anew."""
        TokenDataset.__init__(
            self, *map(state.__getitem__, ("paths", "sequence_length", "document_boundaries", "dtype"))
        )
        if self._version != state["_version"]:
            raise UserError(f"{', '.join(self.paths)} changed since this dataset was made.")
        vars(self).update(state)


class _Stored:
    """The streams' files, end to end. Plain text is trained on throughout."""

    def __init__(self, streams: list[Stream]) -> None:
        tokens = [stream.stored[0] for stream in streams]
        self.tokens = tokens[0] if len(tokens) == 1 else concatenate(tokens)
        self.mask = concatenate([(stream.stored[1:] or [constant(1, len(stream.stored[0]))])[0] for stream in streams])
        self._offsets = [0, *accumulate(map(len, tokens))]


class _Rows(_Stored):
    def __init__(self, streams: list[Stream]) -> None:
        super().__init__(streams)
        self._tables = [stream.pieces_by_row for stream in streams]
        *self._firsts, self.count = [0, *accumulate(stream.packing.rows for stream in streams if stream.packing)]

    def span(self, index: int) -> tuple[int, int, np.ndarray]:
        """In `tokens`, and where within it documents start."""
        row = index - self._firsts[number := bisect_right(self._firsts, index) - 1]
        pieces = self._tables[number].between(row, row + 1)
        start = self._offsets[number] + int(pieces["place"][0])
        return start, start + int(pieces["length"].sum()), pieces["place"] - pieces["place"][0]


class _Windows(_Stored):
    def __init__(self, streams: list[Stream], length: int, with_starts: bool) -> None:
        super().__init__(streams)
        self._length, self.count, self._documents = length, (len(self.tokens) - 1) // length, []
        for stream in streams if with_starts else []:
            if not (stream.entry or stream.pairs):
                raise UserError(f"The documents of {stream.path} are not known. Name a whole output, or export it.")
            self._documents.append(Tokens(stream))
            self._documents[-1].starts_between(0, 1)  # reads its table once, not in each forked worker

    def span(self, index: int) -> tuple[int, int, np.ndarray]:
        start, stop, offsets = index * self._length, (index + 1) * self._length + 1, self._offsets
        if not self._documents:
            return start, stop, _ONE_START
        numbers = range(bisect_right(offsets, start) - 1, min(len(self._documents), bisect_right(offsets, stop - 1)))
        found = [
            self._documents[n].starts_between(max(0, start - offsets[n]), stop - offsets[n]) + offsets[n] - start
            for n in numbers
        ]
        return start, stop, np.concatenate([[0], *found])


def _require_usable(streams: list[Stream], sequence_length: int) -> None:
    markers = {}
    for stream in streams:
        if not stream.kind.holds_tokens:
            raise UserError(f"{stream.path} holds text, not tokens. GptTextDataProcessor reads its metadata.list.")
        if any(pair.layout == "retmmap" for pair in stream.pairs):
            raise UserError(f"{stream.path} is retmmap, whose padding would be trained on. Prepare it as mmap.")
        if bool(stream.packing) != bool(streams[0].packing):
            raise UserError(f"Only one of {streams[0].path} and {stream.path} is packed. Export them together.")
        if stream.packing and (row := stream.packing.length) != sequence_length + 1:
            raise UserError(f"{stream.path} has rows of {row:,} tokens. Give sequence_length={row - 1}.")
        whole = stream.part_of or stream
        if whole.entry and (ids := whole.entry.markers) and not whole.entry.masks:
            markers[tuple(sorted(ids.before + ids.after))] = f"{stream.path} has {ids}"  # llm.c has its EOS first
    if len(streams) > 1:
        require_one_tokenizer(_saved_tokenizers(stream.part_of or stream for stream in streams))
    if len(markers) > 1:
        raise UserError(f"The outputs have different markers: {'; '.join(markers.values())}.")


def _saved_tokenizers(streams: Iterable[Stream]) -> Iterator[tuple[str, bytes]]:
    for stream in {stream.manifest_path: stream for stream in streams}.values():
        if stream.manifest and (tokenizer := stream.manifest.tokenizer):
            yield stream.path, (stream.folder / tokenizer.file).read_bytes()
