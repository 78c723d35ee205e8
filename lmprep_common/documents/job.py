"""The job that `lm.job` makes of a corpus and `lm.Documents`."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from lmprep_common import UserError
from lmprep_common.documents.format import Documents
from lmprep_common.documents.frames import FileContent, cut_into_files
from lmprep_common.documents.old_records import OldRecords
from lmprep_common.documents.read_only import read_only
from lmprep_common.reading.docs import Docs
from lmprep_common.run.corpus_job import CorpusJob
from lmprep_common.run.layout import Layout
from lmprep_common.run.ledger_results import LedgerResults
from lmprep_common.run.results import SetToWrite
from lmprep_common.steps.encoded_batch import DocumentRows, KeyData
from lmprep_common.steps.guard import note_place
from lmprep_common.steps.pipeline import Pipeline
from lmprep_common.steps.source import Reading
from lmprep_common.steps.step import EncodeStep, Step
from lmprep_common.storage.manifest import JobKind, Manifest, TokenSetInfo


class RecordPipeline(Pipeline):
    """No step encodes, and the kept records of a batch are stored as one frame."""

    def __init__(self, reading: Reading, steps: Sequence[Callable[[Docs], Docs]], format: Documents) -> None:
        super().__init__(reading, steps)
        if any(isinstance(step, EncodeStep) for step in self.steps):
            raise UserError("lm.Documents holds no tokens. Take the step that encodes out of the job.")
        self.steps = [_with_read_only_fields(step) if step.is_user_code else step for step in self.steps]
        self._format = format

    def _data_of(self, docs: Docs, dtype: np.dtype, place: Callable[[int], str]) -> KeyData:
        try:
            frame = self._format.frame_of(docs) if len(docs) else b""
        except Exception as error:
            note_place(error, self._format.frame_of, docs, place)
            raise
        lengths = [len(text if isinstance(text, bytes) or text.isascii() else text.encode()) for text in docs.raw_texts]
        rows = DocumentRows(lengths=np.array(lengths, np.int64), hashes=docs.hashes, lines=docs.lines)
        return KeyData(values=np.frombuffer(frame, dtype), mask=None, rows=rows)


def _with_read_only_fields(step: Step) -> Step:
    def apply(docs: Docs) -> Docs:
        docs.guard = read_only
        result = step(docs)
        if isinstance(result, Docs):  # the pipeline refuses anything else
            result.guard = None
        return result

    return dataclasses.replace(step, apply=apply)


class FilterJob(CorpusJob):
    """Writes the records that the steps keep. It reads one key, and stores one array: the bytes of the frames."""

    kind = JobKind.FILTER
    dtype = np.dtype(np.uint8)
    format: Documents

    def __init__(self, source: Any, steps: Sequence[Callable[[Docs], Docs]], format: Documents) -> None:
        if not isinstance(source, Reading):
            raise UserError("lm.Documents writes records, which finished tokens no longer have. Use lm.read.")
        if len(source.options.keys) > 1:
            keys = ", ".join(source.options.keys)
            raise UserError(f"lm.Documents has one set of files, but the job reads the keys {keys}. Choose one.")
        self.inputs = source.inputs
        self.pipeline = RecordPipeline(source, steps, format)
        self.format = format

    def describe(self, manifest: Manifest, folder: Path) -> None:
        super().describe(manifest, folder)
        manifest.versions |= self.format.frame_versions()

    def open_old(self, manifest_path: Path, places: list[int]) -> OldRecords:
        return OldRecords(manifest_path, places)

    def _add_set(self, layout: Layout, read: LedgerResults, to_write: SetToWrite) -> TokenSetInfo:
        old = self._old
        contents: list[FileContent] = []
        rows: list[Iterator[np.ndarray]] = []
        for input in range(len(to_write.sources)):
            if isinstance(old, OldRecords) and input in old.numbers:
                contents += old.files_of(input, layout)
                rows.append(old.rows_of(input))
                continue
            batches = read.batches_of(input)
            entries = read.entries[batches.start : batches.stop]
            frames = read.values(0, batches)
            contents += cut_into_files(
                frames, entries["sizes"][:, 0], entries["documents"][:, 0], self.format.bytes_per_file
            )
            rows.append(read.rows(0, batches))

        files = [layout.add(file) for file in self.format.files_of(contents)]
        stored_table = None if old else read.table_bytes(0)
        info = TokenSetInfo(
            name=to_write.name,
            format=self.format.name,
            files=files,
            table=layout.add_table(to_write.stem, chain.from_iterable(rows), to_write.counts.written, stored_table),
            dtype="",
            markers=None,
            counts=to_write.counts,
            sources=to_write.sources,
            documents_by_file=[content.records for content in contents],
        )
        layout.manifest.streams.append(info)
        return info
