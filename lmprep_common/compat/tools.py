"""Release 0.1's lmprep_common.scripts.tools.documents and .exporting."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from lmprep_common.command.starting import start
from lmprep_common.compat.job import ScriptsFormat
from lmprep_common.formats.flat import LlmC
from lmprep_common.outputs import documents
from lmprep_common.outputs.choosing import Side
from lmprep_common.outputs.documents import paths_of
from lmprep_common.outputs.exporting import ExportJob, finished
from lmprep_common.outputs.finished import FORMATS
from lmprep_common.outputs.merging import Merged
from lmprep_common.running.identity import Script
from lmprep_common.settings import OutputSettings, RunSettings, TokenizerSettings
from lmprep_common.storage.corpus import Corpus, Written
from lmprep_common.storage.disk_array import OutputFile

__all__ = ["Documents", "Export", "paths_of"]

log = logging.getLogger(__name__)


class Documents(documents.Documents):
    """With the manifest's parts as dicts."""

    @functools.cached_property
    def manifest(self) -> dict[str, Any]:
        return _as_dict(self.stream.manifest)

    @functools.cached_property
    def entry(self) -> dict[str, Any]:
        return _as_dict(self.stream.entry)

    @functools.cached_property
    def tokenizer_facts(self) -> dict[str, Any] | None:
        return _as_dict(self.facts) or None

    @functools.cached_property
    def sources(self) -> list[dict[str, Any]]:
        return list(map(_as_dict, self.origins))


def _as_dict(value: Any) -> dict[str, Any]:
    return dataclasses.asdict(value) if value else {}


@dataclass(kw_only=True)
class Export:
    format: str
    prefix: str
    file_patterns: list[str]
    dtype_for: Callable[[int, int], np.dtype]
    choose: Callable[[Corpus], list[Side]]
    files_for: Callable[[Corpus, str], Iterable[OutputFile]]

    def run(self, settings: OutputSettings, given: TokenizerSettings, script: Script) -> None:
        def write(corpus: Corpus) -> Written:
            if self.format == LlmC.name:
                corpus = dataclasses.replace(corpus, tokens=LlmC.eos_first(corpus.tokens))
            return Written(self.format, self.files_for(corpus, corpus.split or "train"), corpus.rows())

        def sides(merged: Merged) -> list[Side]:
            if getattr(settings, "dedup", False) and any(recipe.edited_by_script for recipe in merged.recipes):
                log.warning(
                    "warning: an input's script changed its texts, and this copy's dedup compares only the source "
                    "text, so it may drop documents whose tokens differ. Today's export_tokens.py keeps those."
                )
            chosen = self.choose(merged.corpus)
            for side in chosen:
                side.corpus = dataclasses.replace(side.corpus, split=side.name if len(chosen) > 1 else "")
            return chosen

        format: Any = ScriptsFormat(self.prefix, self.file_patterns, self.dtype_for, write)
        format.name, format.separator = self.format, "optional"
        if kind := FORMATS.get(self.format):
            for name in ("separator", "starts_with_separator", "path_of", "trainer_line"):
                setattr(format, name, getattr(kind, name))
        job: Any = ExportJob(finished(settings.input, given), [], format)
        job.sides = sides
        if own := {key: getattr(RunSettings, key) for key in settings.OWN_KEYS if hasattr(RunSettings, key)}:
            data, settings = settings.data_settings(), dataclasses.replace(settings, **own)
            settings.data_settings = lambda: data  # type: ignore[method-assign]
        start(lambda _: job, settings, script)
