"""Cerebras's GptTextDataProcessor: overlapping windows over text files that are tokenized on the fly."""

import itertools
import math
import os
import random
import secrets
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lmprep_common import UserError
from lmprep_common.loaders.ranks import Place, current_place
from lmprep_common.loaders.text_files import documents, listed_files
from lmprep_common.loaders.text_windows import windows_over
from lmprep_common.messages import counted
from lmprep_common.settings import TokenizerSettings
from lmprep_common.text.loading import load_tokenizer
from lmprep_common.text.tokenizer import Tokenizer

Example = dict[str, np.ndarray]

_REQUIRED = ("metadata_files", "vocab_file", "encoder_file", "max_sequence_length", "batch_size", "shuffle")
_MOST_WORKERS = 1024
_BYTES_PER_TOKEN = 4.5  # of English prose; other text has more tokens
_FAIR_SHARE = 0.8  # of the batches that the best-served rank gets


class GptTextDataProcessor(torch.utils.data.IterableDataset[Example]):
    """`params` is a dict or a Hydra config; docs/loaders.md lists its keys. Others are ignored, as in the original."""

    def __init__(self, params: Mapping[str, Any]) -> None:
        given = {key: value for key, value in params.items() if value is not None}
        missing = [key for key in _REQUIRED if key not in given]
        if missing:
            raise UserError(f"The text loader needs {', '.join(missing)}.")
        lists = given["metadata_files"]
        self.files = listed_files([lists] if isinstance(lists, str | os.PathLike) else lists)
        self.max_sequence_length = given["max_sequence_length"]
        self.batch_size = given["batch_size"]
        self.overlap_size = given.get("overlap_size", self.max_sequence_length // 4)
        self.short_sequence_prob = given.get("short_sequence_prob", 0)
        self.shuffle = given["shuffle"]
        self.shuffle_seed = given.get("shuffle_seed")
        self.shuffle_buffer = given.get("shuffle_buffer", 10 * self.batch_size)
        self.add_special_tokens = given.get("add_special_tokens", True)
        self.inverted_mask = given.get("inverted_mask", False)
        self.buffer_size = given.get("buffer_size", 1_000_000)
        self.input_format = given.get("input_format", "whole")
        self.even_shares = given.get("even_shares", False)
        self._check()
        self._loader_options = _loader_options(given)

        self._tokenizer_files = _tokenizer_files(given)
        self._loaded: Tokenizer | None = None
        self.eos_id = self._id_of(given, "eos_token")
        self.pad_id = self._id_of(given, "pad_token")

        self._place = current_place()
        self._seed = secrets.randbits(32) if self.shuffle_seed is None else self.shuffle_seed
        if self.shuffle_seed is not None:  # even with shuffle off, as in the original
            random.Random(self.shuffle_seed).shuffle(self.files)
        # For each worker, in shared memory, since workers that do not persist start from a fresh copy of this object.
        self._next_epochs = torch.zeros(_MOST_WORKERS, dtype=torch.int64).share_memory_()

    def create_dataloader(self) -> torch.utils.data.DataLoader[Example]:
        self._place = current_place()
        self._warn_of_poor_shares()
        return torch.utils.data.DataLoader(self, batch_size=self.batch_size, **self._loader_options)

    def set_epoch(self, epoch: int) -> None:
        """Names the epoch of the next pass. Only resuming needs it, since each pass is the next epoch anyway."""
        self._next_epochs.fill_(epoch)

    def __iter__(self) -> Iterator[Example]:
        info = torch.utils.data.get_worker_info()
        worker = info.id if info else 0
        workers = info.num_workers if info else 1
        epoch = int(self._next_epochs[worker]) if self.shuffle else 0
        self._next_epochs[worker] += 1
        place = current_place()
        if place.world_size <= self._place.world_size:  # a spawned worker is in no group
            place = self._place
        seed = f"{self._seed} {place.rank} {worker} {epoch}"
        order = random.Random(seed if epoch else self._seed + worker)  # the first epoch's is the original's

        if self.even_shares:
            windows = self._dealt_windows(place, worker, workers)
        else:
            files = _shard(_shard(self.files, place.rank, place.world_size), worker, workers)
            if self.shuffle and (epoch or self.shuffle_seed is None):
                order.shuffle(files)  # within the shard, so that ranks need not agree on anything
            windows = self._windows(files)
        lengths = random.Random(f"lengths {seed}")
        examples = (self._example(window, lengths) for window in windows)
        if self.shuffle:
            yield from _shuffled(examples, self.shuffle_buffer, order)
        else:
            yield from examples

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loaded": None}

    def _example(self, window: np.ndarray, lengths: random.Random) -> Example:
        length = self.max_sequence_length
        if self.short_sequence_prob and lengths.random() < self.short_sequence_prob:
            window = window[: lengths.randint(2, length - 1)]
        real = len(window) - 1
        input_ids = np.full(length, self.pad_id, np.int32)
        input_ids[:real] = window[:-1]
        labels = np.full(length, self.pad_id, np.int32)
        labels[:real] = window[1:]
        mask = np.full(length, self.inverted_mask, np.int32)
        mask[:real] = not self.inverted_mask
        return {"input_ids": input_ids, "attention_mask": mask, "labels": labels}

    def _windows(self, files: Sequence[str]) -> Iterator[np.ndarray]:
        eos = [self.eos_id] if self.add_special_tokens else []
        return windows_over(
            self._encoded_documents(files),
            length=self.max_sequence_length,
            overlap=self.overlap_size,
            buffer_size=self.buffer_size,
            eos=np.array(eos, np.uint32),
        )

    def _encoded_documents(self, files: Sequence[str]) -> Iterator[Iterator[np.ndarray]]:
        for path in files:
            for pieces in documents(path, self.input_format):
                yield map(self._tokenizer().encode, pieces)

    def _dealt_windows(self, place: Place, worker: int, workers: int) -> Iterator[np.ndarray]:
        """Lets workers take turns at whole global batches. All read every file, in an order that no epoch changes."""
        windows = self._windows(self.files)
        size = place.world_size * self.batch_size
        smallest = size if self._loader_options["drop_last"] else place.world_size
        for step in itertools.count():
            batch = list(itertools.islice(windows, size))
            if len(batch) < smallest:
                return
            if step % workers == worker:
                for window in batch[place.rank :: place.world_size]:
                    yield window.copy()  # a view would keep its whole buffer alive

    def _warn_of_poor_shares(self) -> None:
        """Warns if some rank will get far fewer batches than it could. It goes by sizes, to come before training."""
        ranks = self._place.world_size
        workers = self._loader_options["num_workers"] or 1
        even = self._expected_batches(self.files, ranks)
        by_rank = [even]
        if not self.even_shares:
            by_rank = []
            for rank in range(ranks):
                files = _shard(self.files, rank, ranks)
                by_rank.append(sum(self._expected_batches(_shard(files, worker, workers)) for worker in range(workers)))
        if min(by_rank) >= max(1, _FAIR_SHARE * max(even, *by_rank)):
            return
        way_out = f"even_shares=True gives each about {even:,}." if even else "Lower batch_size, or add text."
        warnings.warn(
            f"With {counted(len(self.files), 'file')}, {counted(ranks, 'rank')}, "
            f"{counted(workers, 'worker')} a rank and batch_size={self.batch_size}, "
            f"a rank gets about {min(by_rank):,} to {max(by_rank):,} batches. {way_out}",
            stacklevel=3,
        )

    def _expected_batches(self, files: list[str], ranks: int = 1) -> int:
        batch_bytes = self.batch_size * (self.max_sequence_length - self.overlap_size) * _BYTES_PER_TOKEN
        batches = sum(map(os.path.getsize, files)) / batch_bytes / ranks
        return math.floor(batches) if self._loader_options["drop_last"] else math.ceil(batches)

    def _tokenizer(self) -> Tokenizer:
        if self._loaded is None:
            self._loaded = load_tokenizer(self._tokenizer_files, special_tokens="text")
        return self._loaded

    def _id_of(self, given: Mapping[str, Any], key: str) -> int:
        token = given.get(key, given.get(f"{key}s", "<|endoftext|>"))  # the original has both spellings
        token_id = self._tokenizer().token_to_id(token)
        if token_id is None:
            raise UserError(f"{key}={token} is not in the vocabulary.")
        return token_id

    def _check(self) -> None:
        length = self.max_sequence_length
        if length < (3 if self.short_sequence_prob else 1):
            raise UserError(f"max_sequence_length={length} is too short.")
        if not 0 <= self.overlap_size < length:
            raise UserError(f"overlap_size={self.overlap_size} must be from 0 to below max_sequence_length.")
        if not 0 <= self.short_sequence_prob <= 1:
            raise UserError(f"short_sequence_prob={self.short_sequence_prob} must be from 0 to 1.")
        if self.shuffle and self.shuffle_buffer < 1:
            raise UserError(f"shuffle_buffer={self.shuffle_buffer} must be at least 1.")
        if self.input_format not in ("whole", "blocks"):
            raise UserError(f"input_format={self.input_format} must be whole or blocks.")


def _loader_options(given: Mapping[str, Any]) -> dict[str, Any]:
    options = {"num_workers": given.get("num_workers", 8), "drop_last": given.get("drop_last", True)}
    if options["num_workers"]:
        options["prefetch_factor"] = given.get("prefetch_factor", 10)
        options["persistent_workers"] = given.get("persistent_workers", True)
    return options


def _tokenizer_files(given: Mapping[str, Any]) -> TokenizerSettings:
    # The original's names are the reverse of everyone else's: its vocab_file holds the merges.
    vocabulary = os.path.abspath(os.path.expanduser(given["encoder_file"]))
    merges = os.path.abspath(os.path.expanduser(given["vocab_file"]))
    if merges.endswith(".json"):
        raise UserError("Here vocab_file is the merges file, and encoder_file is the JSON vocabulary.")
    return TokenizerSettings(vocab_file=vocabulary, merge_file=merges)


def _shard(files: list[str], number: int, shards: int) -> list[str]:
    """Gives one shard's files. As in the original, the last takes all the remainder, and may get none."""
    size = max(1, len(files) // shards)
    if number == shards - 1:
        return files[number * size :]
    return files[number * size : (number + 1) * size]


def _shuffled(examples: Iterable[Example], size: int, order: random.Random) -> Iterator[Example]:
    """Shuffles through a buffer of `size` examples."""
    held: list[Example] = []
    for example in examples:
        if len(held) < size:
            held.append(example)
        else:
            slot = order.randint(0, size - 1)
            yield held[slot]
            held[slot] = example
    order.shuffle(held)
    yield from reversed(held)
