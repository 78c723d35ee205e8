"""Cerebras's GptTextDataProcessor: overlapping windows over text files that are tokenized on the fly."""

import math
import os
import random
import secrets
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count, islice
from typing import Any, TypeVar

import numpy as np
import torch

from lmprep_common import UserError
from lmprep_common.loaders.ranks import rank_and_world_size
from lmprep_common.loaders.text_files import documents, listed_files
from lmprep_common.messages import counted
from lmprep_common.settings import TokenizerSettings
from lmprep_common.text.tokenizer import Tokenizer, load_tokenizer

Item = TypeVar("Item")
Example = dict[str, np.ndarray]

_REQUIRED = ("metadata_files", "vocab_file", "encoder_file", "max_sequence_length", "batch_size", "shuffle")
_MOST_WORKERS = 1024
_BYTES_PER_TOKEN = 4.5  # of English prose; other text has more tokens


class GptTextDataProcessor(torch.utils.data.IterableDataset[Example]):
    """`params` is a dict or a Hydra config; docs/loaders.md lists its keys. Others are ignored, as in the original."""

    def __init__(self, params: Mapping[str, Any]) -> None:
        given = {key: value for key, value in params.items() if value is not None}
        if missing := [key for key in _REQUIRED if key not in given]:
            raise UserError(f"The text loader needs {', '.join(missing)}.")
        lists = given["metadata_files"]
        self.files = listed_files([lists] if isinstance(lists, str | os.PathLike) else lists)
        self.max_sequence_length, self.batch_size = given["max_sequence_length"], given["batch_size"]
        self.overlap_size = given.get("overlap_size", self.max_sequence_length // 4)
        self.short_sequence_prob = given.get("short_sequence_prob", 0)
        self.shuffle, self.shuffle_seed = given["shuffle"], given.get("shuffle_seed")
        self.shuffle_buffer = given.get("shuffle_buffer", 10 * self.batch_size)
        self.add_special_tokens = given.get("add_special_tokens", True)
        self.inverted_mask = given.get("inverted_mask", False)
        self.buffer_size = given.get("buffer_size", 1_000_000)
        self.input_format = given.get("input_format", "whole")
        self.even_shares = given.get("even_shares", False)
        self._check()
        self._loader_options = {
            "num_workers": given.get("num_workers", 8),
            "drop_last": given.get("drop_last", True),
        }
        if self._loader_options["num_workers"]:
            self._loader_options["prefetch_factor"] = given.get("prefetch_factor", 10)
            self._loader_options["persistent_workers"] = given.get("persistent_workers", True)

        # The original's names are the reverse of everyone else's: its vocab_file holds the merges.
        files = [os.path.abspath(os.path.expanduser(given[key])) for key in ("encoder_file", "vocab_file")]
        if files[1].endswith(".json"):
            raise UserError("Here vocab_file is the merges file, and encoder_file is the JSON vocabulary.")
        self._tokenizer_files = TokenizerSettings(vocab_file=files[0], merge_file=files[1])
        self._loaded: Tokenizer | None = None
        self.eos_id, self.pad_id = (self._id_of(given, key) for key in ("eos_token", "pad_token"))

        self._task = rank_and_world_size()
        self._seed = secrets.randbits(32) if self.shuffle_seed is None else self.shuffle_seed
        if self.shuffle_seed is not None:  # even with shuffle off, so that existing runs see the same batches
            random.Random(self.shuffle_seed).shuffle(self.files)
        # For each worker, in shared memory, since workers that do not persist start from a fresh copy of this object.
        self._next_epochs = torch.zeros(_MOST_WORKERS, dtype=torch.int64).share_memory_()

    def create_dataloader(self) -> torch.utils.data.DataLoader[Example]:
        self._task = rank_and_world_size()
        self._warn_of_poor_shares()
        return torch.utils.data.DataLoader(self, batch_size=self.batch_size, **self._loader_options)

    def set_epoch(self, epoch: int) -> None:
        """Only for resuming: each pass is the next epoch anyway."""
        self._next_epochs.fill_(epoch)

    def __iter__(self) -> Iterator[Example]:
        info = torch.utils.data.get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        epoch = int(self._next_epochs[worker]) if self.shuffle else 0
        self._next_epochs[worker] += 1
        task = max(self._task, rank_and_world_size(), key=lambda pair: pair[1])  # a spawned worker is in no group
        order = random.Random(f"{self._seed} {task[0]} {worker} {epoch}" if epoch else self._seed + worker)
        if self.even_shares:
            windows = self._dealt_windows(*task, worker, workers)
        else:
            files = _shard(_shard(self.files, *task), worker, workers)
            if self.shuffle and (epoch or self.shuffle_seed is None):
                order.shuffle(files)  # within the shard, so that tasks need not agree on anything
            windows = (window for window, _ in self._windows(files))
        lengths = random.Random(f"lengths {self._seed} {task[0]} {worker} {epoch}")
        examples = (self._example(window, lengths) for window in windows)
        yield from _shuffled(examples, self.shuffle_buffer, order) if self.shuffle else examples

    def examples(self, files: Sequence[str], lengths: random.Random) -> Iterator[tuple[Example, int]]:
        """The files' windows in order, each with the number of the file that filled its buffer."""
        return ((self._example(window, lengths), file_number) for window, file_number in self._windows(files))

    def _example(self, window: np.ndarray, lengths: random.Random) -> Example:
        length = self.max_sequence_length
        if self.short_sequence_prob and lengths.random() < self.short_sequence_prob:
            window = window[: lengths.randint(2, length - 1)]
        real = len(window) - 1
        input_ids, labels = np.full((2, length), self.pad_id, np.int32)
        input_ids[:real], labels[:real] = window[:-1], window[1:]
        mask = np.full(length, self.inverted_mask, np.int32)
        mask[:real] = not self.inverted_mask
        return {"input_ids": input_ids, "attention_mask": mask, "labels": labels}

    def _dealt_windows(self, rank: int, ranks: int, worker: int, workers: int) -> Iterator[np.ndarray]:
        """Workers take turns at whole global batches. All read every file, in an order that no epoch changes."""
        windows, size = (window for window, _ in self._windows(self.files)), ranks * self.batch_size
        for step in count():
            batch = list(islice(windows, size))
            if len(batch) < (size if self._loader_options["drop_last"] else ranks):
                return
            if step % workers == worker:
                yield from map(np.copy, batch[rank::ranks])  # a view would keep its whole buffer alive

    def _warn_of_poor_shares(self) -> None:
        """From the files' sizes, so that it comes before any training."""
        ranks, workers = self._task[1], self._loader_options["num_workers"] or 1
        batch_bytes = self.batch_size * (self.max_sequence_length - self.overlap_size) * _BYTES_PER_TOKEN
        rounded = math.floor if self._loader_options["drop_last"] else math.ceil

        def batches(files: list[str], among: int = 1) -> int:
            return rounded(sum(map(os.path.getsize, files)) / batch_bytes / among)

        even = batches(self.files, ranks)
        shares = [_shard(self.files, rank, ranks) for rank in range(ranks)]
        each = (
            [even]
            if self.even_shares
            else [sum(batches(_shard(s, w, workers)) for w in range(workers)) for s in shares]
        )
        if min(each) < max(1, 0.8 * even, 0.8 * max(each)):
            way_out = f"even_shares=True gives each about {even:,}." if even else "Lower batch_size, or add text."
            warnings.warn(
                f"With {counted(len(self.files), 'file')}, {counted(ranks, 'rank')}, "
                f"{counted(workers, 'worker')} a rank and batch_size={self.batch_size}, "
                f"a rank gets about {min(each):,} to {max(each):,} batches. {way_out}",
                stacklevel=3,
            )

    def _windows(self, files: Sequence[str]) -> Iterator[tuple[np.ndarray, int]]:
        eos = np.array([self.eos_id] if self.add_special_tokens else [], np.uint32)
        buffer = _Buffer(self.max_sequence_length, self.overlap_size, eos)
        for number, path in enumerate(files):
            for pieces in documents(path, self.input_format):
                before = buffer.added
                for ids in map(self._tokenizer().encode, pieces):
                    buffer.add(ids)
                    if buffer.added >= self.buffer_size:  # the flush is certain, so it need not wait
                        yield from ((window, number) for window in buffer.regular_windows())
                if buffer.added > before:
                    buffer.add(eos)
                    if buffer.added >= self.buffer_size:
                        yield from ((window, number) for window in buffer.all_windows())
                        buffer = _Buffer(self.max_sequence_length, self.overlap_size, eos)
        yield from ((window, len(files) - 1) for window in buffer.all_windows())

    def _tokenizer(self) -> Tokenizer:
        self._loaded = self._loaded or load_tokenizer(self._tokenizer_files, special_tokens="text")
        return self._loaded

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loaded": None}

    def _id_of(self, given: Mapping[str, Any], key: str) -> int:
        token = given.get(key, given.get(f"{key}s", "<|endoftext|>"))
        if (token_id := self._tokenizer().token_to_id(token)) is None:
            raise UserError(f"{key}={token} is not in the vocabulary.")
        return token_id

    def _check(self) -> None:
        length = self.max_sequence_length
        for key, is_valid, rule in [
            ("max_sequence_length", length >= (3 if self.short_sequence_prob else 1), "is too short"),
            ("overlap_size", 0 <= self.overlap_size < length, "must be from 0 to below max_sequence_length"),
            ("short_sequence_prob", 0 <= self.short_sequence_prob <= 1, "must be from 0 to 1"),
            ("shuffle_buffer", self.shuffle_buffer > 0 or not self.shuffle, "must be at least 1"),
            ("input_format", self.input_format in ("whole", "blocks"), "must be whole or blocks"),
        ]:
            if not is_valid:
                raise UserError(f"{key}={getattr(self, key)} {rule}.")


class _Buffer:
    """The tokens between two flushes. It lets go of those that no later window needs."""

    def __init__(self, length: int, overlap: int, first: np.ndarray) -> None:
        self._size, self._step = length + 1, length - overlap
        self._held, self.added = [first], len(first)
        self._next_start = self._covered = 0

    def add(self, ids: np.ndarray) -> None:
        self._held.append(ids)
        self.added += len(ids)

    def regular_windows(self) -> Iterator[np.ndarray]:
        tokens = np.concatenate(self._held)
        dropped = self.added - len(tokens)
        self._held = [tokens[-self._size :]]
        while self._next_start + self._size <= self.added:
            yield tokens[self._next_start - dropped :][: self._size]
            self._covered, self._next_start = self._next_start + self._size, self._next_start + self._step

    def all_windows(self) -> Iterator[np.ndarray]:
        yield from self.regular_windows()
        if self.added > max(1, self._covered):
            yield self._held[0]


def _shard(files: list[str], number: int, shards: int) -> list[str]:
    """As in the original, the last shard takes all the remainder. With too few files, the last ones are empty."""
    size = max(1, len(files) // shards)
    return files[number * size : None if number == shards - 1 else (number + 1) * size]


def _shuffled(items: Iterable[Item], size: int, order: random.Random) -> Iterator[Item]:
    held: list[Item] = []
    for item in items:
        if len(held) < size:
            held.append(item)
        else:
            slot = order.randint(0, size - 1)
            yield held[slot]
            held[slot] = item
    order.shuffle(held)
    yield from reversed(held)
