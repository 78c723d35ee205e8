"""The plan of a job's files, made by one task. It writes all but the tokens, and says where those come from.

A *root* is an array of tokens that any rank can open. A file whose tokens lie ready in a part file takes that file
over. All other tokens are cut into *pieces*, each a list of spans of a root, for any rank to copy.
"""

import io
import json
import os
import secrets
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats import npy
from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.corpus import SPAN, TABLE_ROW, Corpus, Written, with_columns
from lmprep_common.storage.disk_array import Chunk, DiskArray, OutputFile, close_files, joined
from lmprep_common.storage.files import CorruptDataError, Writer, as_bytes, crc32, save
from lmprep_common.storage.manifest import Counts, Manifest, MarkerIds, Source, TokenSetInfo, prefixed

_RANGE = [("file", "<i8"), ("offset", "<i8"), ("size", "<i8")]
_CHECK = np.dtype([*_RANGE, ("crc", "<u4")])
_PIECE = np.dtype([*_RANGE, ("root", "<i8"), ("dtype", "<U3"), ("first_span", "<i8"), ("spans", "<i8"), ("low", "<i8")])
_ALIGNMENT = 4 << 20  # NFS clients write whole pages, so two must never share one
_MOST_PIECE_BYTES = _CHECK_BYTES = 32 << 20
_SPANS_FILE = 0


@dataclass
class File:
    path: str  # from the work folder
    name: str | None = None  # in the output, if it is to be published
    size: int = 0
    is_input: bool = False  # so damage to it cannot be mended here
    root: int = -1  # of a part file: it may be removed once all pieces still to copy lie past `stop` in this root
    stop: int = 0


@dataclass
class CopyPlan:
    folder: Path
    manifest: Manifest
    files: list[File]
    checks: np.ndarray  # ranges whose checksum is known
    pieces: np.ndarray
    state: np.ndarray
    world_size: int  # for which the tasks are cut

    @classmethod
    def load(cls, folder: Path) -> "CopyPlan":
        try:
            with np.load(io.BytesIO((folder / "plan.npz").read_bytes())) as stored:  # a zip has checksums of its own
                if stored.zip.testzip():
                    raise ValueError
                files, world_size = json.loads(stored["files"].tobytes())
                manifest = manifests.decode(stored["manifest"].tobytes(), folder)
                checks, pieces, state = (stored[name] for name in ("checks", "pieces", "state"))
        except (ValueError, KeyError, EOFError, OSError, RuntimeError, zipfile.BadZipFile):
            raise CorruptDataError(f"The plan in {folder} is damaged.") from None
        return cls(folder, manifest, [File(**file) for file in files], checks, pieces, state, world_size)


class Layout:
    def __init__(self, work: Path, manifest: Manifest, world_size: int) -> None:
        self.manifest, self._work, self._world_size = manifest, work, world_size
        self.roots: list[DiskArray] = []
        self.state = np.empty(0)  # what the job needs to open its roots again
        # Drafted out of the way, then renamed to plan/. The name inside is never used twice.
        self._name = secrets.token_hex(8)
        self.draft = work / f"draft-{self._name}"
        self.folder, self.scratch = self.draft / self._name, self.draft / "scratch"
        for folder in (self.draft, self.folder, self.scratch, self.folder / "old"):
            folder.mkdir()
        (self.folder / "old" / "fence").write_text("The files of an older output are removed by moving them here.")
        self._files: list[File] = []
        self._checks: list[list[int]] = []
        self._pieces: list[tuple[int | str, ...]] = []
        self._ready: dict[tuple[int, int, int], tuple[int, int | None]] = {}  # by root and span: file and offset
        self._writer = Writer()
        self._new_file(None)

    @property
    def backing_arrays(self) -> list[DiskArray]:
        return self.roots

    @backing_arrays.setter
    def backing_arrays(self, arrays: list[DiskArray]) -> None:
        self.roots = arrays

    def add_part(self, path: Path, ranges: Sequence[tuple[int, int, int]], *span: int | bool) -> None:
        """`span` is its root, start and stop, and whether it holds exactly that, in order, with room for a header."""
        root, start, stop, is_whole = span
        if is_whole:
            self._ready[root, start, stop] = len(self._files), ranges[0][0]
        self._checks += [[len(self._files), *each] for each in ranges]
        self._files.append(File(str(path.relative_to(self._work)), None, sum(ranges[-1][:2]), root=root, stop=stop))

    def add_input(self, path: Path, output: manifests.Output, span: tuple[int, int, int] | None = None) -> None:
        """A finished file that is read from. With a root's `span`, an output of just those tokens links to it."""
        if span:
            self._ready[span] = len(self._files), None
        self._checks.append([len(self._files), 0, output.size, int(output.crc32, 16)])
        self._files.append(File(os.path.abspath(path), None, output.size, is_input=True))

    def add_stream(
        self,
        name: str,
        stem: str,
        written: Written,
        corpus: Corpus,
        markers: MarkerIds | None,
        counts: Counts,
        sources: list[Source],
    ) -> TokenSetInfo:
        """A set of token files, with its document table and its part of the manifest."""
        files, masks = (list(map(self.add, some)) for some in (written.files, written.masks))
        rows = _exactly(corpus.documents, (with_columns(block, TABLE_ROW) for block in written.rows))
        table = self.add(npy.write_chunks(prefixed(stem, manifests.TABLE), TABLE_ROW, corpus.documents, rows))
        for file in written.side_files:
            self.add(file)
        stream = TokenSetInfo(name, written.format, files, table, corpus.tokens.dtype.name, markers, counts, sources)
        if corpus.mask is not None:
            stream.masks = masks or files  # without files of its own, it lies in those of the tokens
        self.manifest.streams.append(stream)
        return stream

    add_token_set = add_stream

    def add_tokenizer(self, prefix: str, content: bytes) -> None:
        assert self.manifest.tokenizer
        self.manifest.tokenizer.file = self.add(OutputFile(prefixed(prefix, manifests.TOKENIZER), [content]))

    def add(self, file: OutputFile) -> str:
        if os.path.isabs(file.name) or ".." in Path(file.name).parts:
            raise UserError(f"The script names a file {file.name}, which is outside output_dir.")
        if not (isinstance(file.chunks, list) and self._take_over(file.name, file.chunks)):
            number = self._new_file(file.name)
            for chunk in file.chunks:
                if not isinstance(chunk, DiskArray):
                    self._append(number, chunk)
                elif (root := self._root_of(chunk)) is not None and not self._files[number].size % chunk.dtype.itemsize:
                    self._cut_into_pieces(number, chunk, root)
                else:
                    for block in chunk.blocks():
                        self._append(number, block)
        return file.name

    def commit(self) -> None:
        """Of two tasks that lay out at once, the second fails to rename, and goes on with the first one's plan."""
        names = [file.name for file in self._files if file.name]
        if len(set(names)) < len(names):
            raise UserError("The script gives two of its files the same name.")
        self.manifest.lmprep_format = max(stream.format_version for stream in self.manifest.streams)
        texts = json.dumps([self._files, self._world_size], default=vars).encode(), manifests.encode(self.manifest)
        files, manifest = (np.frombuffer(text, np.uint8) for text in texts)
        checks, pieces = np.array(list(map(tuple, self._checks)), _CHECK), np.array(self._pieces, _PIECE)
        np.savez(buffer := io.BytesIO(), files=files, manifest=manifest, checks=checks, pieces=pieces, state=self.state)
        self._writer.sync()
        save(self.folder / "plan.npz", buffer.getvalue())
        close_files()
        shutil.rmtree(self.scratch)
        try:
            self.draft.rename(self._work / "plan")
        except OSError:
            if not self.draft.exists():
                raise

    def discard(self) -> None:
        self._writer.close()
        shutil.rmtree(self.draft, ignore_errors=True)

    def _path(self, number: int) -> Path:
        return self.folder / f"{number}.staged"  # not a name that a trainer's recursive glob would take

    def _new_file(self, name: str | None) -> int:
        self._writer.write(self._path(number := len(self._files)), 0, b"")
        self._files.append(File(f"plan/{self._name}/{number}.staged", name))
        return number

    def _append(self, number: int, chunk: bytes | np.ndarray) -> None:
        file, data = self._files[number], as_bytes(chunk)
        self._writer.write(self._path(number), file.size, data)
        last = self._checks[-1] if self._checks else [-1]
        if last[0] == number and last[1] + last[2] == file.size and last[2] < _CHECK_BYTES:
            last[2:] = last[2] + len(data), crc32(data, last[3])
        else:
            self._checks.append([number, file.size, len(data), crc32(data)])
        file.size += len(data)

    def _root_of(self, array: DiskArray) -> int | None:
        return next((number for number, root in enumerate(self.roots) if root is array.root), None)

    def _take_over(self, name: str, chunks: list[Chunk]) -> bool:
        *headers, tokens = chunks or [b""]
        if not isinstance(tokens, DiskArray) or (root := self._root_of(tokens)) is None or not self._ready:
            return False
        if not getattr(tokens, "is_plain", True) or tokens.dtype != tokens.root.dtype:
            return False
        starts, lengths = joined(tokens.spans(0, len(tokens)))
        span = root, int(starts.sum()), int(starts.sum() + lengths.sum())
        if len(starts) != 1 or span not in self._ready or any(isinstance(chunk, DiskArray) for chunk in headers):
            return False
        (number, offset), header = self._ready.pop(span), b"".join(map(as_bytes, headers))
        file = self._files[number]
        if offset is None:
            try:
                os.link(file.path, self._path(number))
            except OSError:  # this file system has no hard links
                return False
            file.path = f"plan/{self._name}/{number}.staged"
        elif offset != len(header):
            return False
        elif header:
            self._writer.write(self._work / file.path, 0, header, create=False)
            self._checks.append([number, 0, len(header), crc32(header)])
        file.name, file.root = name, -1
        return True

    def _cut_into_pieces(self, number: int, array: DiskArray, root: int) -> None:
        file, spans_file, width = self._files[number], self._files[_SPANS_FILE], array.dtype.itemsize
        # A shuffle reads less if its pieces are large; ranks share better, and parts go sooner, if they are small.
        share = len(array.root) * width // (16 * self._world_size * _ALIGNMENT)
        step, start = min(_MOST_PIECE_BYTES, max(1, share) * _ALIGNMENT), 0
        while start < len(array):
            stop = min(len(array), start + (step - file.size % step) // width)
            starts, lengths = joined(array.spans(start, stop))
            spans = np.empty(len(starts), SPAN)
            spans["start"], spans["length"] = starts, lengths
            source = root, array.dtype.str, spans_file.size // SPAN.itemsize, len(spans), int(starts.min())
            self._pieces.append((number, file.size, (stop - start) * width, *source))
            self._append(_SPANS_FILE, spans)
            file.size, start = file.size + (stop - start) * width, stop


def _exactly(count: int, blocks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    for block in blocks:
        count -= len(block)
        yield block
    if count:
        raise UserError("The script's writer must give one row for each document. Drop documents before it.")
