"""The plan of a job's files, made by one task. It writes all but the bulk data, and says where that comes from.

A *backing array* is an array, as a rule of tokens, that any rank can open. A file whose data lies ready in a part file
takes that file over. All other data is cut into *pieces*, each a list of spans of a backing array, for any rank.
"""

import os
import secrets
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats import npy
from lmprep_common.formats.registry import FORMATS
from lmprep_common.run.copy_plan import (
    CHECK,
    FENCE,
    PIECE,
    SPANS_FILE,
    Check,
    CopyPlan,
    DamagedInputError,
    Piece,
    PlannedFile,
    StoredArray,
)
from lmprep_common.run.input_checksums import RangeChecksum
from lmprep_common.run.publisher import is_inside_folder
from lmprep_common.run.work_folder import DRAFT_PREFIX, PLAN
from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.corpus import SPAN, TABLE_ROW, AssembledFile, Corpus, Written, with_columns
from lmprep_common.storage.disk_array import Chunk, DiskArray, OutputFile, close_files
from lmprep_common.storage.files import Writer, as_bytes, crc32, remove_tree
from lmprep_common.storage.manifest import Counts, Manifest, MarkerIds, Source, TokenSetInfo, prefixed
from lmprep_common.storage.spans import merge_adjacent
from lmprep_common.tokens.document_set import DocumentSet

CHECK_BYTES = 32 << 20  # the size of a range that one task checks
_ALIGNMENT = 4 << 20  # NFS clients write whole pages, so two must never share one
_PAGE_BYTES = 64 << 10  # the largest that such a page may be
_MOST_PIECE_BYTES = 32 << 20
_VALUES_AT_ONCE = 8 << 20


class ArrayRange(NamedTuple):
    """A stretch of one of the backing arrays."""

    array: int
    start: int
    stop: int


class _ReadyFile(NamedTuple):
    """A file that holds exactly one `ArrayRange`, so that it can become an output as it is."""

    number: int
    header_bytes: int | None  # the room before a part file's data; None for a finished file, which has its header


class Layout:
    def __init__(self, work: Path, manifest: Manifest, world_size: int) -> None:
        self.manifest = manifest
        self.backing_arrays: list[DiskArray] = []
        self.state = np.empty(0)  # what the job needs to open its backing arrays again
        self._work = work
        self._world_size = world_size
        # The plan is drafted out of the way, and the draft then renamed. The name inside is never used twice.
        self._name = secrets.token_hex(8)
        self._draft = work / f"{DRAFT_PREFIX}{self._name}"
        self.folder = self._draft / self._name  # what a job puts here stays for as long as the plan
        self.committed_folder = f"{PLAN}/{self._name}"  # where that will be, from the work folder
        self.scratch = self._draft / "scratch"
        for folder in (self._draft, self.folder, self.scratch, self.folder / FENCE):
            folder.mkdir()
        (self.folder / FENCE / "fence").write_text("The files of an older output are removed by moving them here.")
        self._files: list[PlannedFile] = []
        self._checks: list[Check] = []
        self._pieces: list[Piece] = []
        self._ready: dict[ArrayRange, _ReadyFile] = {}
        self._writer = Writer()
        self._new_file(name=None)  # the SPANS_FILE

    # What the data is read from.

    def add_part(self, path: Path, ranges: Sequence[RangeChecksum], values: ArrayRange, is_whole: bool) -> None:
        """Adds a part file. It `is_whole` if it holds exactly these values, in order, after room for a header."""
        number = len(self._files)
        if is_whole:
            self._ready[values] = _ReadyFile(number, header_bytes=ranges[0].offset)
        self._checks += [Check(number, each.offset, each.size, each.crc) for each in ranges]
        size = ranges[-1].offset + ranges[-1].size
        self._files.append(
            PlannedFile(path=str(path.relative_to(self._work)), size=size, array=values.array, stop=values.stop)
        )

    def add_finished(self, finished: DocumentSet, ranges: Mapping[Path, ArrayRange] | None = None) -> None:
        """Has finished files checked, or the new checksums would vouch for damaged data.

        What the layout itself reads is checked now. An output of just the values in one of `ranges` links to that file.
        """
        problems = finished.problems_outside_bulk()
        if problems:
            raise DamagedInputError(problems[0])
        for path, output in finished.bulk_checksums().items():
            self.add_input(path, output, ranges.get(path) if ranges else None)

    def add_input(self, path: Path, output: manifests.Output, values: ArrayRange | None = None) -> None:
        number = len(self._files)
        if values:
            self._ready[values] = _ReadyFile(number, header_bytes=None)
        self._checks.append(Check(number, 0, output.size, int(output.crc32, 16)))
        self._files.append(PlannedFile(path=os.path.abspath(path), size=output.size, input_path=str(path)))

    # What is written.

    def add_token_set(
        self,
        name: str,
        stem: str,
        written: Written,
        corpus: Corpus,
        markers: MarkerIds | None,
        counts: Counts,
        sources: list[Source],
        table_bytes: DiskArray | None = None,
    ) -> TokenSetInfo:
        """Adds a set of token files, with its document table and its part of the manifest.

        `table_bytes` stands in for the rows of `written`, where a backing array has them as they are stored.
        """
        files = [self.add(file) for file in written.files]
        self._require_only_tokens(written.format, files, corpus)
        masks = [self.add(file) for file in written.masks]
        table = self.add_table(stem, written.rows, corpus.documents, table_bytes)
        for file in written.side_files:
            self.add(file)
        info = TokenSetInfo(
            name=name,
            format=written.format,
            files=files,
            table=table,
            dtype=corpus.tokens.dtype.name,
            markers=markers,
            counts=counts,
            sources=sources,
        )
        if corpus.mask is not None:
            info.masks = masks or files  # without files of its own, it lies in those of the tokens
        self.manifest.streams.append(info)
        return info

    def add_table(self, stem: str, rows: Iterable[np.ndarray], documents: int, stored: DiskArray | None) -> str:
        """Adds a document table, and returns its name. `stored` stands in for `rows`, if a backing array has them."""
        chunks = _table_rows(rows, documents) if stored is None else [stored]
        return self.add(npy.write_chunks(prefixed(stem, manifests.TABLE), TABLE_ROW, documents, chunks))

    def add_tokenizer(self, prefix: str, content: bytes) -> None:
        assert self.manifest.tokenizer
        self.manifest.tokenizer.file = self.add(OutputFile(prefixed(prefix, manifests.TOKENIZER), [content]))

    def add(self, file: OutputFile) -> str:
        """Adds a file to the output, and returns its name."""
        if not is_inside_folder(file.name):
            raise UserError(f"The script names a file {file.name}, which is outside output_dir.")
        # Chunks that are made as they are asked for cannot be looked at first.
        if isinstance(file.chunks, list) and self._take_over(file.name, file.chunks):
            return file.name
        number = self._new_file(file.name)
        if isinstance(file, AssembledFile) and any(self._backing_of(each) is not None for each in file.arrays.values()):
            self._files[number].made_from = {name: self._store(values) for name, values in file.arrays.items()}
            return file.name
        for chunk in file.chunks:
            if isinstance(chunk, DiskArray):
                self._append_array(number, chunk)
            else:
                self._append(number, chunk)
        return file.name

    # The end.

    def commit(self) -> None:
        """Of two tasks that lay out at once, the second fails to rename, and goes on with the first one's plan."""
        for name, count in Counter(file.name for file in self._files if file.name).items():
            if count > 1:
                raise UserError(
                    f"format={self.manifest.streams[0].format} gives two files the name {name}. "
                    "Start its names with corpus.folder, so that each split has its own."
                )
        self._writer.sync()
        plan = CopyPlan(
            folder=self.folder,
            manifest=self.manifest,
            files=self._files,
            checks=np.array(self._checks, CHECK),
            pieces=np.array(self._pieces, PIECE),
            state=self.state,
            world_size=self._world_size,
        )
        plan.save()
        close_files()
        shutil.rmtree(self.scratch)
        try:
            self._draft.rename(self._work / PLAN)
        except OSError:
            if not self._draft.exists():
                raise

    def discard(self) -> None:
        self._writer.close()
        remove_tree(self._draft)

    def _require_only_tokens(self, format: str, names: list[str], corpus: Corpus) -> None:
        """Refuses files that readers would take for tokens, where those with another ending hold all the tokens."""
        if format not in FORMATS:  # a script's own, which nothing here reads
            return
        sizes = {file.name: file.size for file in self._files}
        paths = FORMATS[format].token_files([Path(name) for name in names])
        bytes_by_ending: Counter[str] = Counter()
        for path in paths:
            bytes_by_ending[path.suffix] += sizes.get(str(path), 0)
        for ending, size in bytes_by_ending.items():
            if len(bytes_by_ending) > 1 and size == len(corpus.tokens) * corpus.tokens.dtype.itemsize:
                other = next(path for path in paths if path.suffix != ending)
                raise UserError(f"format={format}: {other} holds no tokens, so it belongs in side_files, not files.")

    def _draft_path(self, number: int) -> Path:
        return self.folder / f"{number}.staged"  # not a name that a trainer's recursive glob would take

    def _committed_path(self, number: int) -> str:
        return f"{self.committed_folder}/{self._draft_path(number).name}"

    def _new_file(self, name: str | None) -> int:
        number = len(self._files)
        self._writer.write(self._draft_path(number), 0, b"")
        self._files.append(PlannedFile(path=self._committed_path(number), name=name))
        return number

    def _append(self, number: int, chunk: bytes | np.ndarray) -> None:
        file = self._files[number]
        data = as_bytes(chunk)
        self._writer.write(self._draft_path(number), file.size, data)
        last = self._checks[-1] if self._checks else None
        if last and last.file == number and last.offset + last.size == file.size and last.size < CHECK_BYTES:
            self._checks[-1] = last._replace(size=last.size + len(data), crc=crc32(data, last.crc))
        else:
            self._checks.append(Check(number, file.size, len(data), crc32(data)))
        file.size += len(data)

    def _append_array(self, number: int, values: DiskArray) -> None:
        backing = self._backing_of(values)
        size = self._files[number].size
        if backing is None or size % values.dtype.itemsize:  # no other rank could write these
            for block in values.blocks():
                self._append(number, block)
            return
        start = 0
        if self._pieces and self._pieces[-1].file == number:  # the page in which that piece ends must get no second
            start = min(len(values), -size % _PAGE_BYTES // values.dtype.itemsize)
            self._append(number, values.read(0, start))
        self._cut_into_pieces(number, values, start, backing)

    def _store(self, values: DiskArray) -> StoredArray:
        """Keeps an array with the plan, for any rank to open."""
        number = self._new_file(name=None)
        backing = self._backing_of(values)
        if backing is None:
            for block in values.blocks():
                self._append(number, block)
            return StoredArray(file=number, count=len(values), dtype=values.dtype.str, backing_array=None)
        for start in range(0, len(values), _VALUES_AT_ONCE):
            self._append(number, _spans_of(values, start, min(len(values), start + _VALUES_AT_ONCE)))
        count = self._files[number].size // SPAN.itemsize
        return StoredArray(file=number, count=count, dtype=values.dtype.str, backing_array=backing)

    def _backing_of(self, values: DiskArray) -> int | None:
        for number, array in enumerate(self.backing_arrays):
            if array is values.backing_array:
                return number
        return None

    def _range_of(self, values: Chunk) -> ArrayRange | None:
        """Returns the one stretch of a backing array that these values are, if they are one."""
        if not isinstance(values, DiskArray) or values.dtype != values.backing_array.dtype:
            return None
        backing = self._backing_of(values)
        if backing is None or not values.has_few_spans:
            return None
        starts, lengths = merge_adjacent(values.spans(0, len(values)))
        if len(starts) != 1:
            return None
        return ArrayRange(backing, int(starts[0]), int(starts[0] + lengths[0]))

    def _take_over(self, name: str, chunks: list[Chunk]) -> bool:
        """Makes a ready file the output `name`, if the chunks are a header and then just that file's data."""
        if not chunks or not self._ready or any(isinstance(chunk, DiskArray) for chunk in chunks[:-1]):
            return False
        values = self._range_of(chunks[-1])
        if values is None or values not in self._ready:
            return False
        ready = self._ready.pop(values)
        file = self._files[ready.number]
        header = b"".join(as_bytes(chunk) for chunk in chunks[:-1])
        if ready.header_bytes is None:
            try:
                os.link(file.path, self._draft_path(ready.number))
            except OSError:  # this file system has no hard links
                return False
            file.path = self._committed_path(ready.number)
        elif ready.header_bytes != len(header):
            return False
        elif header:
            self._writer.write(self._work / file.path, 0, header, create=False)
            self._checks.append(Check(ready.number, 0, len(header), crc32(header)))
        file.name = name
        file.array = None
        return True

    def _cut_into_pieces(self, number: int, values: DiskArray, start: int, backing: int) -> None:
        file = self._files[number]
        width = values.dtype.itemsize
        # A shuffle reads less if its pieces are large; ranks share better, and parts go sooner, if they are small.
        alignments = len(values.backing_array) * width // (16 * self._world_size * _ALIGNMENT)
        piece_bytes = min(_MOST_PIECE_BYTES, max(1, alignments) * _ALIGNMENT)
        while start < len(values):
            stop = min(len(values), start + (piece_bytes - file.size % piece_bytes) // width)
            spans = _spans_of(values, start, stop)
            piece = Piece(
                file=number,
                offset=file.size,
                size=(stop - start) * width,
                array=backing,
                dtype=values.dtype.str,
                first_span=self._files[SPANS_FILE].size // SPAN.itemsize,
                span_count=len(spans),
                lowest_start=int(spans["start"].min()),
            )
            self._pieces.append(piece)
            self._append(SPANS_FILE, spans)
            file.size += piece.size
            start = stop


def _spans_of(values: DiskArray, start: int, stop: int) -> np.ndarray:
    starts, lengths = merge_adjacent(values.spans(start, stop))
    spans = np.empty(len(starts), SPAN)
    spans["start"] = starts
    spans["length"] = lengths
    return spans


def _table_rows(blocks: Iterable[np.ndarray], documents: int) -> Iterator[np.ndarray]:
    count = 0
    for block in blocks:
        count += len(block)
        yield with_columns(block, TABLE_ROW)
    if count != documents:
        raise UserError("The script's writer must give one row for each document. Drop documents before it.")
