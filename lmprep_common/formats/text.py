"""Plain UTF-8 text, for loaders that tokenize on the fly. Its ids are the text's bytes."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.contents import Contents
from lmprep_common.formats.file_layout import FileUnit
from lmprep_common.formats.format import Format, Separator
from lmprep_common.storage.corpus import Corpus, Written
from lmprep_common.storage.disk_array import OutputFile
from lmprep_common.storage.manifest import Manifest, TokenSetInfo
from lmprep_common.storage.row_order import permutation, selection, shuffled_rows

LISTING = "metadata.list"


@dataclass
class Text(Format):
    """A text file for each input, or for each shard inside an archive, and `metadata.list`, which names them.

    It takes the bytes that `lm.encode_with(function)` gives. `file_name` gets the shard's name, and must return one
    that matches the glob `pattern`. With `shuffle_seed`, each file's documents are shuffled, and so is the list.
    """

    file_name: Callable[[str], str]
    pattern: str
    shuffle_seed: int | None = None

    name = "text"
    separator = Separator.OPTIONAL
    is_text = True

    def check(self, contents: Contents) -> Self:
        if contents.is_export or contents.vocabulary:
            raise UserError(
                "lm.Text holds text, not a tokenizer's ids. Give it bytes, from lm.encode_with(function) without a "
                "tokenizer, or choose another format."
            )
        return super().check(contents)

    def dtype(self, vocab_size: int, max_id: int) -> np.dtype:
        return np.dtype(np.uint8)

    def patterns(self, key: str) -> list[str]:
        return [self.pattern, LISTING]

    @property
    def unit(self) -> FileUnit | None:
        return FileUnit.MEMBER if self.shuffle_seed is None else None

    def write(self, corpus: Corpus) -> Written:
        shards = self._shards_by_file_name(corpus)
        names = sorted(shards)
        if self.shuffle_seed is not None:
            for name, shard in shards.items():
                order = shuffled_rows(shard.rows(), shard.documents, shard.scratch, name, self.shuffle_seed)
                shards[name] = selection(shard, order)
            names = [names[number] for number in permutation(len(names), self.shuffle_seed)]
        files = [OutputFile(name, [shards[name].tokens]) for name in names]
        rows = chain.from_iterable(shards[name].rows() for name in names)
        listing = OutputFile(LISTING, ["".join(f"{name}\n" for name in names).encode()])
        return Written(self.name, files, rows, side_files=[listing])

    @classmethod
    def trainer_lines(cls, manifest: Manifest, info: TokenSetInfo, folder: Path) -> list[str]:
        return [f"metadata_files: {json.dumps(str(folder.absolute() / LISTING), ensure_ascii=False)}"]

    def _shards_by_file_name(self, corpus: Corpus) -> dict[str, Corpus]:
        shards = {}
        for member, shard in corpus.by_member():
            name = self.file_name(member)
            if name in shards:
                raise UserError(f"Two shards would become {name}. Is {member} there both packed and unpacked?")
            shards[name] = shard
        return shards
