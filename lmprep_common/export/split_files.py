"""Adds one split's files to the layout: its tokens in the format, and its tables."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from lmprep_common.export.drops import DROP
from lmprep_common.export.merge import Backing
from lmprep_common.export.pack import PackingRequest, pack
from lmprep_common.export.rows import sorted_by_start
from lmprep_common.export.splits import Split
from lmprep_common.formats import npy
from lmprep_common.formats.format import Format
from lmprep_common.run.layout import Layout
from lmprep_common.storage import kept_table
from lmprep_common.storage.corpus import DROPPED_ROW, Corpus, WatchedRows, Written, with_columns
from lmprep_common.storage.disk_array import OutputFile, concatenate, spill
from lmprep_common.storage.manifest import DROPPED, MarkerIds, TokenSetInfo, prefixed

_LISTED_DROP = np.dtype([*DROPPED_ROW.descr, ("kept", kept_table.KEPT_ROW)])
_REASONS_WITH_A_KEPT_COPY = (kept_table.DUPLICATE, kept_table.NEAR_DUPLICATE, kept_table.COPY_OF_VALIDATION)


@dataclass(kw_only=True)
class SplitWriter:
    """Holds what is the same for all splits."""

    layout: Layout
    format: Format
    dtype: np.dtype
    markers: MarkerIds | None
    merged: Corpus  # from which the splits' documents were chosen
    packing: PackingRequest | None
    padding: Backing | None  # a row of it, if the format pads its rows

    def add(self, split: Split) -> None:
        stem = prefixed(self.format.prefix, split.name.replace("/", ".") if split.corpus.split else "")
        packed = None
        corpus = split.corpus
        if self.packing and split.fit:
            packed = pack(split.fit, self.merged, self.packing.seed, self.padding)
            corpus = replace(packed.corpus, split=split.corpus.split)
        rows = WatchedRows(corpus)
        corpus = replace(corpus, tokens=concatenate([corpus.tokens], self.dtype), rows=rows)
        written = self.format.write(corpus)
        if "/" in split.name:
            written = _moved(written, corpus.folder, f"{split.name}/")
        if packed:  # the document table lists documents, not rows
            written = replace(written, rows=split.corpus.rows())
            corpus = replace(corpus, documents=split.corpus.documents)
        info = self.layout.add_token_set(
            name=split.name,
            stem=stem,
            written=written,
            corpus=corpus,
            markers=self.markers,
            counts=split.counts,
            sources=split.sources,
            table_bytes=split.table_bytes if written.rows is rows.latest else None,
        )
        if packed and split.fit:
            table = self.layout.add(OutputFile(prefixed(stem, packed.by_row.name), packed.by_row.chunks))
            places = self.layout.add(OutputFile(prefixed(stem, packed.by_start.name), packed.by_start.chunks))
            info.packing = replace(split.fit.facts, table=table, places=places)
        if split.drops:
            self._add_drops(split, stem, info)

    def _add_drops(self, split: Split, stem: str, info: TokenSetInfo) -> None:
        def listed() -> Iterator[np.ndarray]:
            for cause, drops in enumerate(split.drops):
                for block in sorted_by_start(drops.blocks(), drops.size, self.merged, DROP):
                    rows = with_columns(block, _LISTED_DROP)
                    rows["cause"] = cause
                    yield rows

        table = spill(listed(), _LISTED_DROP, self.merged.scratch)
        info.causes = [(drops.reason, "") for drops in split.drops]
        dropped = (with_columns(block, DROPPED_ROW) for block in table.blocks())
        info.dropped_table = self.layout.add(
            npy.write_chunks(prefixed(stem, DROPPED), DROPPED_ROW, len(table), dropped)
        )
        if any(drops.reason in _REASONS_WITH_A_KEPT_COPY for drops in split.drops):
            kept = (block["kept"] for block in table.blocks())
            name = prefixed(stem, kept_table.KEPT_TABLE)
            info.kept_table = self.layout.add(npy.write_chunks(name, kept_table.KEPT_ROW, len(table), kept))


def _moved(written: Written, old_folder: str, new_folder: str) -> Written:
    """The same files in another folder, also if the format had put them in none."""

    def moved(file: OutputFile) -> OutputFile:
        return replace(file, name=new_folder + file.name.removeprefix(old_folder))

    return replace(
        written,
        files=map(moved, written.files),
        side_files=[moved(file) for file in written.side_files],
        masks=[moved(file) for file in written.masks],
    )
