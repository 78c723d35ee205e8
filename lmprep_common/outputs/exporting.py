"""A job over rows: its source is finished tokens, and its steps choose and order their documents."""

import dataclasses
import logging
import os
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.flat import LlmC, NanoGpt
from lmprep_common.formats.format import Format
from lmprep_common.formats.hdf5 import Hdf5
from lmprep_common.formats.megatron import Megatron
from lmprep_common.formats.npy import Npy
from lmprep_common.outputs.choosing import Rows, RowStep, Side
from lmprep_common.outputs.documents import Documents, index_problem, paths_of
from lmprep_common.outputs.finished import Stream, find_stream, find_streams
from lmprep_common.outputs.merging import Merged, merge, require_compatible, roots_of
from lmprep_common.reading.inputs import describe, patterns_of
from lmprep_common.running.estimate import INDEX_BYTES, ORDERING_BYTES, disk_line
from lmprep_common.running.job_base import Hopeless, Job, Run
from lmprep_common.running.layout import Layout
from lmprep_common.settings import ExportSettings, RunSettings, TokenizerSettings
from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.corpus import TABLE_ROW
from lmprep_common.storage.disk_array import DiskArray, concatenate
from lmprep_common.storage.manifest import Counts, Manifest, Source

log = logging.getLogger(__name__)


def finished(given: Any, tokenizer: TokenizerSettings) -> list[Documents]:
    """All the outputs in a folder are merged, but never the splits or keys of one output, unless named."""
    if twice := [path for path, times in Counter(map(Path, patterns_of(given))).items() if times > 1]:
        log.warning("warning: %s is named more than once, but is taken once. mix_tokens.py can repeat it.", twice[0])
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


def format_of(settings: ExportSettings) -> Format:
    """With its packing, which an `ExportJob` applies to each side after the last step."""
    name, prefix, token_per_file = settings.format, settings.prefix, settings.token_per_file
    formats = [
        Megatron(prefix, level=None),
        Hdf5(token_per_file or 10**9),
        Npy(prefix, token_per_file or 10**9),
        NanoGpt(),
        LlmC(prefix, token_per_file or 10**8),
    ]
    if not (chosen := next((format for format in formats if format.name == name), None)):
        raise UserError(f"format={name} is not one of: {', '.join(format.name for format in formats)}.")
    return chosen


class ExportJob(Job):
    def __init__(self, outputs: list[Documents], steps: Sequence[RowStep], format: Format) -> None:
        self.outputs, self.steps, self.format = outputs, steps, format
        self.inputs = [describe(str(path), "tokens") for each in outputs for path in each.stream.files]
        self._speaker = require_compatible(outputs)
        self._facts, self._eos = (self._speaker or outputs[0]).facts, (self._speaker or outputs[0]).eos_id
        if self._eos is None and format.separator == "required":
            raise UserError(f"format={format.name} needs an EOS between documents. Give tokenizer.eos_id.")
        if self._eos is None and format.separator == "wanted":
            log.warning("warning: documents that do not end in an EOS will run together. tokenizer.eos_id adds one.")
        if not format.holds_mask and (masked := [each for each in outputs if each.stream.mask is not None]):
            raise UserError(f"{masked[0].stream.path} has a loss mask, which format={format.name} cannot hold.")
        self._dtype(0)

    def patterns(self) -> list[str]:
        return [folder + pattern for folder in ("", "train/", "val/") for pattern in self.format.patterns("text")]

    def describe(self, manifest: Manifest, folder: Path) -> None:
        manifest.tokenizer = self._facts and dataclasses.replace(self._facts, file="")
        taken = {place for each in self.outputs for place in _places(each.stream.folder, bool(each.stream.manifest))}
        if taken & _places(folder, True):
            raise UserError(f"output_dir={folder} holds an input, or is part of one. Export to a folder of its own.")

    def disk_bytes(self, settings: RunSettings, is_rough: bool) -> tuple[int, int]:
        if is_rough:
            sizes = [(each.count if each.stream.entry else 0, len(each.stream.tokens)) for each in self.outputs]
            return self._disk_bytes(sizes)
        return self._disk_bytes([(counts.written, counts.tokens) for _, counts in self._rehearse()])

    def dry_run(self, settings: RunSettings) -> str:
        lines = [f"Dry run, from the rows of all documents. Nothing was written to {settings.output_dir}."]
        for name, counts in (sides := self._rehearse()):
            dropped = "".join(f"; {count:,} dropped: {reason}" for reason, count in counts.dropped.items())
            lines.append(f"  {name:<11}{counts.tokens:,} tokens in {counts.written:,} documents{dropped}")
        sizes = self._disk_bytes([(counts.written, counts.tokens) for _, counts in sides])
        return "\n".join([*lines, disk_line(*sizes, settings)])

    def lay_out(self, run: Run, layout: Layout) -> None:
        try:
            layout.roots = roots_of(self.outputs)
            add_inputs(self.outputs, layout)
            merged = self._merge(layout.roots, layout.scratch)
            if self._facts and merged.largest_id > self._facts.max_id:
                raise UserError(f"An input holds the id {merged.largest_id}, which {self._facts.name} does not have.")
            dtype, sides = self._dtype(merged.largest_id), self.sides(merged)
        except UserError as error:
            raise Hopeless(str(error)) from None
        markers, layout.manifest.recipes = merged.markers and self.format.stored_markers(merged.markers), merged.recipes
        for side in sides:
            corpus = dataclasses.replace(side.corpus, tokens=concatenate([side.corpus.tokens], dtype))
            stem, sources = manifests.prefixed(self.format.prefix, corpus.split), _shares(side, merged.sources)
            layout.add_stream(side.name, stem, self.format.write(corpus), corpus, markers, _counts(side), sources)
        if self._speaker:
            layout.add_tokenizer(self.format.prefix, self._speaker.saved_tokenizer)

    def roots(self, run: Run, state: np.ndarray) -> list[DiskArray]:
        return roots_of(self.outputs)

    def sides(self, merged: Merged) -> list[Side]:
        ways = {repr(dataclasses.replace(recipe, key="", reading={})) for recipe in merged.recipes}
        is_uniform = len(ways) < 2 and not any(recipe.edited_by_script for recipe in merged.recipes)
        is_uniform = is_uniform and (len(merged.recipes) < 2 or merged.recipes[0].own_encoding is False)
        rows = Rows(merged.corpus, merged.corpus.rows(), merged.corpus.documents, is_uniform)
        rows.blocks = rows.split.counting("read", rows.blocks)
        for step in self.steps:
            rows = step(rows)
        return rows.sides()

    def _merge(self, roots: list[DiskArray], scratch: Path) -> Merged:
        return merge(self.outputs, roots, self._eos, self.format.separator != "optional", scratch)

    def _rehearse(self) -> list[tuple[str, Counts]]:
        with tempfile.TemporaryDirectory(prefix="lmprep-") as scratch:
            return [
                (side.name, _counts(side)) for side in self.sides(self._merge(roots_of(self.outputs), Path(scratch)))
            ]

    def _disk_bytes(self, sizes: list[tuple[int, int]]) -> tuple[int, int]:
        documents, tokens = map(sum, zip(*sizes, strict=True))
        width = self._dtype(2**15).itemsize + any(each.stream.mask is not None for each in self.outputs)
        output = tokens * width + documents * (TABLE_ROW.itemsize + INDEX_BYTES * (self.format.separator == "optional"))
        return output, output + ORDERING_BYTES * max(
            documents, sum(each.count for each in self.outputs if each.stream.entry)
        )

    def _dtype(self, largest_id: int) -> np.dtype:
        if facts := self._facts:
            return self.format.checked_dtype(facts.vocab_size, facts.max_id)
        if all(each.stream.format == self.format.name for each in self.outputs):
            return self.outputs[0].stream.tokens.dtype
        return self.format.checked_dtype(largest_id + 1, largest_id)


def add_inputs(outputs: list[Documents], layout: Layout, spans: dict[Path, Any] | None = None) -> None:
    """Or the new checksums would vouch for damaged tokens. What the layout itself reads is checked now."""
    problems = []
    for stream in (each.stream for each in outputs):
        if stream.manifest and stream.entry:
            bulk = {*(os.path.relpath(path, stream.folder) for path in stream.token_files), *stream.entry.masks}
            others = {name for each in stream.manifest.streams for name in (*each.files, *each.masks)}
            rest = [
                f
                for f in stream.manifest.outputs
                if f.name not in bulk and (f.name in stream.entry.files or f.name not in others)
            ]
            problems += manifests.missing_or_resized(stream.manifest, stream.folder)
            problems += manifests.with_wrong_checksum(rest, stream.folder)
            for file in stream.manifest.outputs:
                if file.name in bulk:
                    layout.add_input(stream.folder / file.name, file, (spans or {}).get(stream.folder / file.name))
        else:
            problems += [f"{stream.path} {problem}" for problem in map(index_problem, stream.pairs) if problem]
    if problems:
        raise Hopeless(f"An input is damaged: {problems[0]}.")


def _places(folder: Path, may_have_splits: bool) -> set[Path]:
    return {(folder / name).resolve() for name in ["", *["train", "val"] * may_have_splits]}


def _counts(side: Side) -> Counts:
    written, dropped = side.corpus.documents, side.dropped
    return Counts(
        read=written + sum(dropped.values()), written=written, dropped=dropped, tokens=len(side.corpus.tokens)
    )


def _shares(side: Side, sources: list[Source]) -> list[Source]:
    documents, tokens = np.zeros((2, len(sources)), np.int64)
    for rows in side.corpus.rows():
        documents += np.bincount(rows["source"], minlength=len(sources))
        tokens += np.bincount(rows["source"], rows["length"], len(sources)).astype(np.int64)
    shares = zip(sources, documents.tolist(), tokens.tolist(), strict=True)
    return [dataclasses.replace(source, documents=count, tokens=size) for source, count, size in shares]
