"""Runs an export under the promises of a job: refusal of stale outputs, resuming, a manifest and a table."""

import dataclasses
import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats import manifest as manifests
from lmprep_common.formats.corpus import Corpus, Written
from lmprep_common.formats.disk_array import OutputFile, concatenate
from lmprep_common.formats.finished import Stream, find_stream, find_streams
from lmprep_common.reading.inputs import describe
from lmprep_common.running.assembly import Assembly, assemble
from lmprep_common.running.output import Output, Script, describe_job
from lmprep_common.scripts.tools.choosing import Side
from lmprep_common.scripts.tools.documents import Documents, paths_of
from lmprep_common.scripts.tools.merging import eos_first, merge, require_compatible, require_intact
from lmprep_common.settings import OutputSettings, TokenizerSettings

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Export:
    format: str
    prefix: str
    file_patterns: list[str]
    dtype_for: Callable[[int, int], np.dtype]  # from the vocabulary's size and the largest id
    choose: Callable[[Corpus], list[Side]]
    files_for: Callable[[Corpus, str], Iterable[OutputFile]]

    def run(self, settings: OutputSettings, given: TokenizerSettings, script: Script) -> None:
        inputs = _inputs(settings.input, given)
        speaker = require_compatible(inputs)
        eos = (speaker or inputs[0]).eos_id
        if eos is None and self._needs_eos:
            raise UserError(f"format={self.format} needs an EOS between documents. Give tokenizer.eos_id.")
        files = [describe(str(path), "tokens") for each in inputs for path in each.stream.files]
        job = describe_job(script, settings.data_settings(), files, [])
        job["tokenizer"] = speaker and speaker.tokenizer_facts
        self._dtype(job["tokenizer"], 0, inputs)
        output = Output(settings.output_dir, self.prefix, self.file_patterns, job, settings.overwrite)
        taken = {place for each in inputs for place in _places(each.stream.folder, bool(each.manifest))}
        if taken & _places(output.folder, True):
            raise UserError(
                f"output_dir={output.folder} holds an input, or is part of one. Export to a folder of its own."
            )
        if manifest := output.finished():
            output.clean_up()
        else:
            output.claim()
            try:
                manifest = assemble(output, functools.partial(self._write, inputs, speaker, eos))
            except UserError:
                if not any(output.work.glob("assembly-*/files/*")):  # refused before any writing
                    output.clean_up()
                raise
        assert manifest  # there is no fellow rank to leave it to
        log.info("This export is finished.\n%s", manifests.summary(manifest, output.folder))

    @property
    def _needs_eos(self) -> bool:
        return self.format in ("nanogpt", "llmc")  # they have no index

    def _dtype(self, tokenizer: dict[str, Any] | None, largest_id: int, inputs: list[Documents]) -> np.dtype:
        if tokenizer and largest_id > tokenizer["max_id"]:
            raise UserError(f"An input holds the id {largest_id}, which {tokenizer['name']} does not have.")
        if not tokenizer and all(each.stream.format == self.format for each in inputs):
            return inputs[0].stream.tokens.dtype
        size, largest_id = (tokenizer["vocab_size"], tokenizer["max_id"]) if tokenizer else (largest_id + 1, largest_id)
        dtype = self.dtype_for(size, largest_id)
        if largest_id > np.iinfo(dtype).max:
            raise UserError(f"format={self.format} stores {dtype.name}, too narrow for ids up to {largest_id:,}.")
        return dtype

    def _write(
        self, inputs: list[Documents], speaker: Documents | None, eos: int | None, assembly: Assembly
    ) -> manifests.Manifest:
        if not (assembly.folder / "inputs.checked").exists():
            require_intact(inputs)
            assembly.save("inputs.checked", b"")
        merged = merge(inputs, eos, self._needs_eos, assembly.scratch)
        tokenizer, markers = assembly.output.job["tokenizer"], merged.markers
        dtype = self._dtype(tokenizer, merged.largest_id, inputs)
        if self.format == "llmc" and markers:
            markers = {"before": markers["after"][-1:] + markers["before"], "after": markers["after"][:-1]}
        sides, streams = self.choose(merged.corpus), []
        for side in sides:
            tokens = concatenate([side.corpus.tokens], dtype)
            tokens = eos_first(tokens, eos) if self.format == "llmc" and eos is not None else tokens
            corpus = dataclasses.replace(side.corpus, tokens=tokens)
            written = Written(self.format, self.files_for(corpus, side.name), corpus.rows())
            table = manifests.prefixed(self.prefix, side.name if len(sides) > 1 else "", manifests.TABLE)
            files = assembly.write_stream(side.name, written, corpus.documents, table)
            streams.append(files | {"dtype": dtype.name, "markers": markers} | _tally(side, merged.sources))
        if speaker:
            tokenizer = tokenizer | {"file": assembly.write_tokenizer(speaker.saved_tokenizer)}
        return {"tokenizer": tokenizer, "recipes": merged.recipes, "streams": streams}


def _places(folder: Path, may_have_splits: bool) -> set[Path]:
    return {(folder / name).resolve() for name in ["", *["train", "val"] * may_have_splits]}


def _inputs(given: Any, tokenizer: TokenizerSettings) -> list[Documents]:
    """All the outputs in a folder are merged, but never the splits or keys of one output, unless named."""
    streams: dict[tuple[Path, ...], Stream] = {}
    for path in paths_of(given):
        found = find_streams(path)
        if len({stream.manifest_path for stream in found}) < len(found):
            find_stream(path)  # which refuses, and lists them
        streams |= {tuple(file.resolve() for file in stream.files): stream for stream in found}
    file, times = Counter(file for files in streams for file in files).most_common(1)[0]
    if times > 1:
        raise UserError(f"The inputs overlap: {file} would be exported {times} times.")
    return [Documents(stream, tokenizer) for stream in streams.values()]


def _tally(side: Side, sources: list[dict[str, Any]]) -> dict[str, Any]:
    corpus = side.corpus
    documents, tokens = np.zeros((2, len(sources)), np.int64)
    for rows in corpus.rows():
        np.add.at(documents, rows["source"], 1)
        np.add.at(tokens, rows["source"], rows["length"].astype(np.int64))
    counts = {"read": corpus.documents + sum(side.dropped.values()), "written": corpus.documents}
    shares = zip(sources, documents.tolist(), tokens.tolist(), strict=True)
    return {
        "counts": counts | {"tokens": len(corpus.tokens), "dropped": side.dropped},
        "sources": [source | {"documents": count, "tokens": size} for source, count, size in shares],
    }
