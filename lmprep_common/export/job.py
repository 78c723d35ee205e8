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
from lmprep_common.export.lineage import upstream_of
from lmprep_common.export.merge import Merged, merge, require_compatible, roots_of
from lmprep_common.export.pack import Fit, pack
from lmprep_common.export.selection import Rows, RowStep, Side
from lmprep_common.formats import npy
from lmprep_common.formats.flat import LlmC, NanoGpt
from lmprep_common.formats.format import Format
from lmprep_common.formats.hdf5 import Hdf5
from lmprep_common.formats.megatron import Megatron
from lmprep_common.formats.npy import Npy
from lmprep_common.formats.olmo import Olmo
from lmprep_common.formats.parquet import Parquet
from lmprep_common.reading.inputs import describe, patterns_of
from lmprep_common.run.estimate import ORDERING_BYTES, disk_line
from lmprep_common.run.job import Job, Run, UnresumableError
from lmprep_common.run.layout import Layout
from lmprep_common.run.summary import packing_lines
from lmprep_common.settings import ExportSettings, RunSettings, TokenizerSettings
from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.corpus import DROPPED_ROW, PIECE_ROW, TABLE_ROW, constant
from lmprep_common.storage.disk_array import DiskArray, OutputFile, concatenate
from lmprep_common.storage.manifest import Counts, Manifest, Packing, Source, TokenSetInfo
from lmprep_common.tokens.documents import Documents, index_problem, paths_of
from lmprep_common.tokens.finished import Stream, find_stream, find_streams

log = logging.getLogger(__name__)
_LONGEST_ROW = 1 << 24
_PACKING_BYTES = 2 * PIECE_ROW.itemsize  # of a piece in the tables, and about twice that again while they are sorted


def finished(given: Any, tokenizer: TokenizerSettings, dtype: str | None = None) -> list[Documents]:
    """All the outputs in a folder are merged, but never the splits or keys of one output, unless named."""
    if twice := [path for path, times in Counter(map(Path, patterns_of(given))).items() if times > 1]:
        log.warning("warning: %s is named more than once, but is taken once. mix_tokens.py can repeat it.", twice[0])
    streams: dict[tuple[Path, ...], Stream] = {}
    seen: dict[Path, list[Stream]] = {}
    for path in paths_of(given):
        found = find_streams(path, dtype, seen)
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
        Parquet(prefix, token_per_file or 10**8),
        Olmo(token_per_file or 10**9),
    ]
    if not (chosen := next((format for format in formats if format.name == name), None)):
        raise UserError(f"format={name} is not one of: {', '.join(format.name for format in formats)}.")
    if settings.pack:
        if not chosen.holds_rows or settings.pack > _LONGEST_ROW:
            raise UserError(f"pack={settings.pack} needs format=parquet or format=npy, and at most {_LONGEST_ROW:,}.")
        chosen.pack = settings.pack, settings.random_seed
    return chosen


class ExportJob(Job):
    def __init__(self, outputs: list[Documents], steps: Sequence[RowStep], format: Format) -> None:
        self.outputs, self.steps, self.format = outputs, steps, format
        self.inputs = [describe(str(path), "tokens") for each in outputs for path in each.stream.files]
        self._speaker = require_compatible(outputs)
        self._facts = (first := self._speaker or outputs[0]).facts
        self._eos = next((each for each in outputs if each.facts and not each.is_chat.all()), first).eos_id
        is_padded = format.holds_rows == "padded"
        self._padding = constant(self._eos or 0, format.pack[0]) if format.pack and is_padded else None
        if self._eos is None and format.separator == "required":
            raise UserError(f"format={format.name} needs an EOS between documents. Give tokenizer.eos_id.")
        if self._eos is None and format.separator == "wanted":
            log.warning("warning: documents that do not end in an EOS will run together. tokenizer.eos_id adds one.")
        if not format.mask_bytes and (masked := [each for each in outputs if each.stream.mask is not None]):
            way = "Give format=parquet, olmo, npy or megatron"
            raise UserError(f"{masked[0].stream.path} has a loss mask, which format={format.name} cannot hold. {way}.")
        self._dtype(0)

    def patterns(self) -> list[str]:
        return [folder + pattern for folder in ("", "train/", "val/") for pattern in self.format.patterns("text")]

    def describe(self, manifest: Manifest, folder: Path) -> None:
        manifest.tokenizer = self._facts and dataclasses.replace(self._facts, file="")
        manifest.lineage = upstream_of(self.outputs)
        taken = {place for each in self.outputs for place in _places(each.stream.folder, bool(each.stream.manifest))}
        if taken & _places(folder, True):
            raise UserError(f"output_dir={folder} holds an input, or is part of one. Export to a folder of its own.")

    def disk_bytes(self, settings: RunSettings, is_rough: bool) -> tuple[int, int]:
        if is_rough:
            sizes = [(each.count if each.stream.entry else 0, len(each.stream.tokens)) for each in self.outputs]
            return self._disk_bytes(sizes)
        return self._disk_bytes(_sizes(self._rehearse()))

    def dry_run(self, settings: RunSettings) -> str:
        lines = [f"Dry run, from the rows of all documents. Nothing was written to {settings.output_dir}."]
        for name, counts, packing in (sides := self._rehearse()):
            lines.append(f"  {name:<11}{counts.tokens:,} tokens in {counts.written:,} documents{counts.drops()}")
            lines += [f"  {line}" for line in packing_lines(packing)]
        sizes = self._disk_bytes(_sizes(sides))
        return "\n".join([*lines, disk_line(*sizes, settings)])

    def lay_out(self, run: Run, layout: Layout) -> None:
        try:
            layout.roots = roots_of(self.outputs, self._padding)
            add_inputs(self.outputs, layout)
            merged = self._merge(layout.roots, layout.scratch)
            if self._facts and merged.largest_id > self._facts.max_id:
                raise UserError(f"An input holds the id {merged.largest_id}, which {self._facts.name} does not have.")
            dtype, sides = self._dtype(merged.largest_id), self.sides(merged)
            fits = [self._fit(side) for side in sides]
        except UserError as error:
            raise UnresumableError(str(error)) from None
        markers, layout.manifest.recipes = merged.markers and self.format.stored_markers(merged.markers), merged.recipes
        format = self.format.fitted_to([side.corpus for side in sides])
        for side, fit in zip(sides, fits, strict=True):
            corpus, stem = side.corpus, manifests.prefixed(format.prefix, side.corpus.split)
            if fit and format.pack:
                padding = [root.part(len(root) - format.pack[0], len(root)) for root in layout.roots if self._padding]
                corpus, tables = pack(fit, merged.corpus, format.pack[1], padding)
            corpus = dataclasses.replace(corpus, tokens=concatenate([corpus.tokens], dtype), split=side.corpus.split)
            written, sources = format.write(corpus), _shares(side, merged.sources)
            if fit:  # the document table lists documents, not rows
                written.rows, corpus.documents = side.corpus.rows(), side.corpus.documents
            entry = layout.add_stream(side.name, stem, written, corpus, markers, _counts(side), sources)
            if fit:
                names = (layout.add(OutputFile(manifests.prefixed(stem, table.name), table.chunks)) for table in tables)
                entry.packing, (fit.facts.table, fit.facts.places) = fit.facts, names
            _list_dropped(side, entry, stem, layout)
        if self._speaker:
            layout.add_tokenizer(self.format.prefix, self._speaker.saved_tokenizer)

    def roots(self, run: Run, state: np.ndarray) -> list[DiskArray]:
        return roots_of(self.outputs, self._padding)

    def remarks(self, manifest: Manifest, folder: Path, settings: RunSettings) -> list[str]:
        warnings = self.format.warnings(manifest)
        got, asked = sum(stream.counts.tokens for stream in manifest.streams), settings.shared("max_tokens")
        if isinstance(asked, int) and got < 0.99 * asked:
            is_cut = any("over max_tokens" in stream.counts.dropped for stream in manifest.streams)
            cause = "the next document drawn did not fit" if is_cut else "the inputs have no more"
            warnings.append(f"max_tokens asks for {asked:,} tokens, but {got:,} were written: {cause}.")
        return [f"warning: {warning}" for warning in warnings]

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
        return merge(self.outputs, roots, self._eos, self.format.separator, scratch)

    def _fit(self, side: Side) -> Fit | None:
        if not self.format.pack or side.chosen is None:
            return None
        length, is_chat = self.format.pack[0], np.concatenate([each.is_chat for each in self.outputs])
        chats = (rows["length"][is_chat[rows["source"]]] for rows in side.chosen.blocks()) if is_chat.any() else ()
        if (longest := max((int(lengths.max(initial=0)) for lengths in chats), default=0)) > length:
            raise UserError(
                f"A conversation has {longest:,} tokens, and none is split between rows. "
                f"Give pack={longest}, or run prepare_chat.py with max_length={length}."
            )
        return Fit(side.chosen, length, self._eos or 0)

    def _rehearse(self) -> list[tuple[str, Counts, Packing | None]]:
        with tempfile.TemporaryDirectory(prefix="lmprep-") as scratch:
            sides = self.sides(self._merge(roots_of(self.outputs), Path(scratch)))
            return [(side.name, _counts(side), fit.facts if (fit := self._fit(side)) else None) for side in sides]

    def _disk_bytes(self, sizes: list[tuple[int, int]]) -> tuple[int, int]:
        documents, tokens = map(sum, zip(*sizes, strict=True))
        mask_bytes = self.format.mask_bytes * any(each.stream.mask is not None for each in self.outputs)
        tables = _PACKING_BYTES * (documents + tokens // self.format.pack[0]) if self.format.pack else 0
        output = tokens * (self._dtype(2**15).itemsize + mask_bytes) + tables
        output += documents * (TABLE_ROW.itemsize + self.format.index_bytes)
        rows = max(documents, sum(each.count for each in self.outputs if each.stream.entry))
        return output, output + 2 * tables + ORDERING_BYTES * rows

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
            later_or_never = bulk | others.difference(stream.entry.files)
            rest = [file for file in stream.manifest.outputs if file.name not in later_or_never]
            problems += manifests.missing_or_resized(stream.manifest, stream.folder)
            problems += manifests.with_wrong_checksum(rest, stream.folder)
            for file in stream.manifest.outputs:
                if file.name in bulk:
                    layout.add_input(stream.folder / file.name, file, (spans or {}).get(stream.folder / file.name))
        else:
            problems += [f"{stream.path} {problem}" for problem in map(index_problem, stream.pairs) if problem]
    if problems:
        raise UnresumableError(f"An input is damaged: {problems[0]}.")


def _places(folder: Path, may_have_splits: bool) -> set[Path]:
    return {(folder / name).resolve() for name in ["", *["train", "val"] * may_have_splits]}


def _list_dropped(side: Side, entry: TokenSetInfo, stem: str, layout: Layout) -> None:
    """Unless a step dropped documents without naming them: half a list would mislead."""
    if (count := sum(side.dropped.values())) and side.dropped.keys() == side.listed.keys():
        entry.causes, name = [(reason, "") for reason in side.listed], manifests.prefixed(stem, manifests.DROPPED)
        rows = (
            np.rec.fromarrays([block["source"], block["line"], np.full(len(block), cause)], DROPPED_ROW)
            for cause, blocks in enumerate(side.listed.values())
            for block in blocks
        )
        entry.dropped_table = layout.add(npy.write_chunks(name, DROPPED_ROW, count, rows))


def _sizes(sides: list[tuple[str, Counts, Packing | None]]) -> list[tuple[int, int]]:
    return [(counts.written, counts.tokens + (packing.padding if packing else 0)) for _, counts, packing in sides]


def _counts(side: Side) -> Counts:
    written, dropped, tokens = side.corpus.documents, side.dropped, len(side.corpus.tokens)
    return Counts(read=written + sum(dropped.values()), written=written, dropped=dropped, tokens=tokens)


def _shares(side: Side, sources: list[Source]) -> list[Source]:
    documents, tokens = np.zeros((2, len(sources)), np.int64)
    for rows in side.corpus.rows():
        documents += np.bincount(rows["source"], minlength=len(sources))
        tokens += np.bincount(rows["source"], rows["length"], len(sources)).astype(np.int64)
    shares = zip(sources, documents.tolist(), tokens.tolist(), strict=True)
    return [dataclasses.replace(source, documents=count, tokens=size) for source, count, size in shares]
