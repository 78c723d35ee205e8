"""One map-style dataset over every token format."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from lmprep_common import UserError
from lmprep_common.outputs.finished import Stream, find_stream
from lmprep_common.storage.disk_array import concatenate
from lmprep_common.text.tokenizer import require_one_tokenizer

PathName = str | os.PathLike[str]


class TokenDataset(torch.utils.data.Dataset[dict[str, torch.Tensor]]):
    """Sample i is the `sequence_length` + 1 tokens from i * `sequence_length`, across documents and files.

    `path` is an output's folder, a token file or a Megatron prefix, or a list of them, read in the order given.
    """

    def __init__(self, path: PathName | Sequence[PathName], sequence_length: int) -> None:
        if sequence_length < 1:
            raise UserError(f"sequence_length={sequence_length} must be at least 1.")
        paths = [path] if isinstance(path, str | os.PathLike) else path
        self.paths = [os.path.abspath(os.path.expanduser(each)) for each in paths]
        self.sequence_length = sequence_length
        streams = [find_stream(each) for each in self.paths]
        for stream in streams:
            if not stream.kind.holds_tokens:
                raise UserError(f"{stream.path} holds text, not tokens. GptTextDataProcessor reads its metadata.list.")
            if any(pair.layout == "retmmap" for pair in stream.pairs):
                raise UserError(f"{stream.path} is retmmap, whose padding would be trained on. Prepare it as mmap.")
        if len(streams) > 1:
            require_one_tokenizer(_saved_tokenizers(stream.part_of or stream for stream in streams))
        tokens = [stream.tokens for stream in streams]
        self._tokens = tokens[0] if len(tokens) == 1 else concatenate(tokens)
        self._samples = (len(self._tokens) - 1) // sequence_length
        if self._samples < 1:
            raise UserError(f"{path} has {len(self._tokens):,} tokens: too few for one sample of {sequence_length}.")

    def __len__(self) -> int:
        return self._samples

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        length = self.sequence_length
        start = range(self._samples)[index] * length
        ids = self._tokens.read(start, start + length + 1)
        return {  # two copies, so that masking a label in place leaves the input alone
            "input_ids": torch.from_numpy(ids[:-1].astype(np.int32)),
            "labels": torch.from_numpy(ids[1:].astype(np.int32)),
            "attention_mask": torch.from_numpy(np.ones(length, np.int32)),
        }

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_tokens"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A spawned worker opens the files anew."""
        TokenDataset.__init__(self, state["paths"], state["sequence_length"])
        if self._samples != state["_samples"]:
            raise UserError(f"{', '.join(self.paths)} changed since this dataset was made.")
        vars(self).update(state)


def _saved_tokenizers(streams: Iterable[Stream]) -> Iterator[tuple[str, bytes]]:
    for stream in {stream.manifest_path: stream for stream in streams}.values():
        if stream.manifest and (tokenizer := stream.manifest.tokenizer):
            yield stream.path, (stream.folder / tokenizer.file).read_bytes()
