"""Plain UTF-8 text, for loaders that tokenize on the fly. Its "tokens" are bytes."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.format import Format
from lmprep_common.storage.corpus import Corpus, JobCorpus, Written
from lmprep_common.storage.disk_array import OutputFile
from lmprep_common.storage.row_order import permutation, selection, shuffled_rows

LISTING = "metadata.list"


@dataclass
class Text(Format):
    """A file for each input, or for each shard inside one, and `metadata.list`, which names them.

    `file_name` gets the shard's name, and must give one that matches the glob `pattern`. With `shuffle_seed`, each
    file's documents are shuffled, and so is the list.
    """

    file_name: Callable[[str], str]
    pattern: str
    shuffle_seed: int | None = None

    name = "text"
    holds_tokens = False

    @property
    def unit(self) -> str | None:
        return "member" if self.shuffle_seed is None else None

    def dtype(self, vocab_size: int, max_id: int) -> np.dtype:
        return np.dtype(np.uint8)

    def patterns(self, key: str) -> list[str]:
        return [self.pattern, LISTING]

    def write(self, corpus: Corpus) -> Written:
        assert isinstance(corpus, JobCorpus)
        shards: dict[str, Corpus] = {}
        for shard, part in corpus.by_member():
            if (name := self.file_name(shard)) in shards:
                raise UserError(f"Two shards would become {name}. Is {shard} there both packed and unpacked?")
            shards[name] = part
        names = sorted(shards)
        if (seed := self.shuffle_seed) is not None:
            for name, each in shards.items():
                shards[name] = selection(each, shuffled_rows(each.rows(), each.documents, each.scratch, name, seed))
            names = [names[number] for number in permutation(len(names), seed)]
        files = [OutputFile(name, [shards[name].tokens]) for name in names]
        listing = OutputFile(LISTING, ["".join(f"{name}\n" for name in names).encode()])
        return Written(self.name, files, (rows for name in names for rows in shards[name].rows()), [listing])

    @staticmethod
    def trainer_line(files: list[Path], path: str) -> str:
        return f"metadata_files: {json.dumps(str(files[0].parent / LISTING), ensure_ascii=False)}"
