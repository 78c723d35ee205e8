"""Release 0.1's lmprep_common.running.job."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lmprep_common.formats.format import Format
from lmprep_common.reading.batches import ReadOptions
from lmprep_common.reading.inputs import InputFile
from lmprep_common.reading.records import Fields
from lmprep_common.running.text_job import TextJob
from lmprep_common.settings import JobSettings
from lmprep_common.steps import builtin, pipeline
from lmprep_common.steps.docs import Drop
from lmprep_common.storage.corpus import JobCorpus, Written
from lmprep_common.storage.manifest import MarkerIds
from lmprep_common.text.cleaning import Cleaner
from lmprep_common.text.tokenizer import Markers, Tokenizer

__all__ = ["Drop", "Fields", "Job", "JobCorpus", "read_options"]


def read_options(settings: JobSettings, *keys: str, join_lists: bool = True, strip_lines: bool = False) -> ReadOptions:
    return pipeline.read_options(settings, *keys, join_lists=join_lists, strip_lines=strip_lines)


class ScriptsFormat(Format):
    """One whose parts a script gives as functions."""

    name = ""
    holds_tokens = False  # as far as the runner can tell

    def __init__(self, prefix: str, patterns: list[str], dtype: Callable[[int, int], np.dtype], write: Any) -> None:
        self.prefix, self._patterns, self._dtype, self._write = prefix, patterns, dtype, write

    def dtype(self, vocab_size: int, max_id: int) -> np.dtype:
        return np.dtype(self._dtype(vocab_size, max_id))

    def patterns(self, key: str) -> list[str]:
        return self._patterns

    def write(self, corpus: Any) -> Written:
        return self._write(corpus)


@dataclass(kw_only=True)
class Job:
    inputs: list[InputFile]
    reading: ReadOptions
    clean: Cleaner
    process: Callable[[str, Fields], str | Drop]
    encode: Callable[[str], Sequence[np.ndarray]]
    write: Callable[[JobCorpus], Written]
    dtype: np.dtype
    tokenizer: Tokenizer | None
    file_patterns: list[str]
    prefix: str = ""
    markers: Markers = field(default_factory=Markers)
    recipe: dict[str, Any] = field(default_factory=dict)
    libraries: Sequence[str] = ()

    def as_steps(self) -> TextJob:
        known = {key: value for key, value in self.recipe.items() if key in ("sentences", "keep_newlines", "chunking")}
        encode = dataclasses.replace(
            builtin.encode_with(self.encode, self.tokenizer),
            markers=MarkerIds(list(map(int, self.markers.before)), list(map(int, self.markers.after))),
            recipe=known | {"own_encoding": None},
            libraries=self.libraries,
        )
        format = ScriptsFormat(self.prefix, self.file_patterns, lambda *_: self.dtype, self.write)
        format.checked_dtype = format.dtype  # type: ignore[method-assign]  # its ids are checked as they come
        steps = [builtin.cleaning(self.clean), builtin.each(self.process), encode]
        return TextJob(pipeline.Reading(self.inputs, self.reading), steps, format)
